"""Where the archive is, and what is old enough for it."""

from pydantic import Field

from onceward.settings.section import Section


class ArchiveSettings(Section):
    bigquery_dataset: str | None = Field(default=None, pattern=r"^[a-z][a-z0-9.:-]*\.\w+$")
    """As `project.dataset`. Without it, embedded mode archives to a file."""
    bigquery_emulator_host: str | None = Field(default=None, pattern=r"^[^/\s]+:\d+$")
    """The host and port of a local server, which is called without credentials."""
    retention_days: float = Field(default=30, ge=0, le=36_500)

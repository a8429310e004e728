"""The `checkpoint_archive` table, wherever it is kept."""

import json
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import IO, Protocol

from onceward.archive.settings import ArchiveSettings
from onceward.errors import Refused
from onceward.settings import Settings

NAME = "checkpoint_archive"


class Table(Protocol):
    """Thread ids and bounds on `archived_at` (Unix seconds) spare a query the rest of the table."""

    place: str

    def load(self, batch_id: str, lines: IO[bytes]) -> None:
        """Add all of these JSON lines or none. Does nothing if the id is taken."""

    def settle(self, batch_id: str) -> int:
        """How many lines the batch added. The answer is final: one that has not begun never will."""

    def pieces(self, thread_id: str, copy_ids: Sequence[str], since: int, until: int) -> Iterator[bytes]:
        """The `data` of these copies, in order."""

    def drop(self, thread_ids: Sequence[str], copy_ids: Sequence[str], since: int, until: int) -> None: ...

    def erase(self, thread_id: str, copy_prefix: str) -> None: ...


def schema() -> list[dict[str, str]]:
    return list(json.loads(files(__package__).joinpath("schema.json").read_bytes()))


def find_table(settings: Settings) -> Table | None:
    """None on Spanner without a dataset: a file on one machine would be lost to all the others."""
    own = ArchiveSettings.load()
    if own.bigquery_dataset:
        from onceward.backends.google.bigquery import BigQueryTable

        return BigQueryTable(own.bigquery_dataset, NAME, schema(), own.bigquery_emulator_host)
    if settings.spanner_database:
        return None
    from onceward.backends.sqlite.archive import FileTable

    return FileTable(settings.home / "archive.db", NAME, schema())


def required(table: Table | None) -> Table:
    if table is None:
        raise Refused("the archive cannot be reached: set ONCEWARD_BIGQUERY_DATASET")
    return table

"""Where metrics, spans and logs go."""

from typing import Literal

from pydantic import Field

from onceward.settings.section import PositiveSeconds, Section

GOOGLE_OTLP = "https://telemetry.googleapis.com"


class TelemetrySettings(Section):
    otlp_endpoint: str | None = Field(default=None, pattern=r"^https?://[^/\s]+$")
    """Where to send metrics and spans, over gRPC."""
    export_seconds: PositiveSeconds = 15
    trace_ratio: float = Field(default=1, ge=0, le=1)
    """The share of runs that are traced. A run is traced whole or not at all."""
    log_format: Literal["text", "json"] = "text"

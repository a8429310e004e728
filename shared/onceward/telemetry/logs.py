"""Logs as the JSON lines that Cloud Logging reads, tied to the trace of their run."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

from opentelemetry import trace

from onceward.util.redaction import redact

_GOOGLE = "logging.googleapis.com/"
_SEVERITIES = ("DEFAULT", "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_LONGEST = 16_000  # even at 12 bytes for each escaped character, under an entry's 256 KiB


class CloudFormatter(logging.Formatter):
    def __init__(self, project: str | None) -> None:
        super().__init__()
        self._traces = f"projects/{project}/traces/" if project else ""

    def format(self, record: logging.LogRecord) -> str:
        message = redact(super().format(record))  # the graph's own logs and its libraries' pass here too
        if len(message) > _LONGEST:  # a traceback's end says the most
            message = f"{message[: _LONGEST // 2]} [...] {message[-_LONGEST // 2 :]}"
        entry: dict[str, Any] = {
            "severity": _SEVERITIES[min(record.levelno // 10, 5)],
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "message": message,
            "logger": record.name,
            _GOOGLE + "sourceLocation": {
                "file": record.pathname,
                "line": str(record.lineno),
                "function": record.funcName,
            },
        }
        if (span := trace.get_current_span().get_span_context()).is_valid:
            entry[_GOOGLE + "trace"] = self._traces + trace.format_trace_id(span.trace_id)
            entry[_GOOGLE + "spanId"] = trace.format_span_id(span.span_id)
            entry[_GOOGLE + "trace_sampled"] = span.trace_flags.sampled
        return json.dumps(entry)


def log_as_json(project: str | None) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(CloudFormatter(project))
    logging.basicConfig(handlers=[handler], level=logging.INFO, force=True)
    # At INFO it logs each URL, and a webhook's URL is a secret.
    logging.getLogger("httpx").setLevel(logging.WARNING)

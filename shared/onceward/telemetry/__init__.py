"""Metrics and spans. Labels and attributes carry names and ids, never state.

Every step passes through here, so until something asks for a recording nothing is imported or kept.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from onceward.util.redaction.logs import filter_logs

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

    from onceward.telemetry.recorder import Recorder

_NO_SPAN = nullcontext()
_recorder: "Recorder | None" = None

filter_logs()  # whatever runs a step or reads a run imports this module


def count(name: str, amount: int = 1, /, **labels: str) -> None:
    if _recorder:
        _recorder.count(name, amount, labels)


def observe(name: str, value: float, /, **labels: str) -> None:
    if _recorder:
        _recorder.observe(name, value, labels)


def gauge(name: str, value: float, /, **labels: str) -> None:
    if _recorder:
        _recorder.gauge(name, value, labels)


def span(name: str, /, *, run_id: str | None = None, **attributes: str | int) -> AbstractContextManager[None]:
    """With `run_id` (32 hex digits), the span joins that run's one trace."""
    return _recorder.span(name, run_id, attributes) if _recorder else _NO_SPAN


def record(
    meters: "MeterProvider | None" = None, tracers: "TracerProvider | None" = None, *, trace_ratio: float = 1
) -> "Recorder":
    """Record from now on, to these OpenTelemetry providers or else to the global ones."""
    from onceward.telemetry.recorder import Recorder

    global _recorder
    _recorder = Recorder(meters, tracers, trace_ratio)
    return _recorder

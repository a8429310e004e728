"""Sends metrics and spans over OTLP from a process that may have CPU only while it serves a request.

Once an interval, one request exports before it answers; the others send nothing. A thread sends what is
left when requests stop. Nothing rests on that thread: if it stalls, its spans are kept, metrics are
cumulative, and the next request or the exit sends both.
"""

import logging
import math
import threading
import time
from collections import deque
from functools import cached_property

# Not lazily: the first export may be at exit, when these can no longer be imported.
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics.export import InMemoryMetricReader, MetricExporter, MetricExportResult
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from onceward.settings.telemetry import GOOGLE_OTLP
from onceward.telemetry.recorder import Recorder

_TIMEOUT_SECONDS = 2
_KEPT_SPANS = 10_000
_SPANS_A_REQUEST = 512
# Cloud Monitoring takes 200 series a request, and one point in 5 seconds for each.
_POINTS_A_REQUEST = 200
_SPACING_SECONDS = 5

log = logging.getLogger("onceward")


class Spans(SpanProcessor):
    """Ended spans, until they are sent. When it is full, the oldest go."""

    def __init__(self) -> None:
        self.ended: deque[ReadableSpan] = deque(maxlen=_KEPT_SPANS)

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and span.context.trace_flags.sampled:
            self.ended.append(span)


class Exporter:
    def __init__(
        self, endpoint: str, interval: float, recorder: Recorder, points: InMemoryMetricReader, spans: Spans
    ) -> None:
        self._endpoint, self._interval = endpoint, interval
        self._recorder, self._points, self._spans = recorder, points, spans
        self._unsent: list[ReadableSpan] = []
        self._due = self._sent_at = -math.inf
        self._choosing, self._sending = threading.Lock(), threading.Lock()
        # Not a daemon, so that the exit waits for its last export.
        threading.Thread(target=self._keep_up, name="onceward-telemetry", daemon=False).start()

    def export_if_due(self) -> None:
        with self._choosing:
            if time.monotonic() < self._due or not self._has_news():
                return
            self._due = time.monotonic() + self._interval
        self._export()

    def _keep_up(self) -> None:
        main = threading.main_thread()
        while main.is_alive():
            main.join(self._interval)
            if time.monotonic() >= self._due:
                self._export()  # a failure leaves it due, for a request to make with its CPU
        self._export(last=True)

    def _has_news(self) -> bool:
        return bool(self._recorder.fresh or self._spans.ended or self._unsent)

    def _export(self, *, last: bool = False) -> None:
        """Never raises: no step fails for the sake of its metrics."""
        with self._sending:
            if not self._has_news() or (time.monotonic() < self._sent_at + self._interval and not last):
                return
            if self._endpoint == GOOGLE_OTLP:
                time.sleep(max(0, self._sent_at + _SPACING_SECONDS - time.monotonic()))
            self._recorder.fresh = False
            try:
                sent = all([self._send_points(), self._send_spans()])
            except Exception as error:
                log.warning("telemetry was not exported: %s: %s", type(error).__name__, error)
                sent = False
            if sent:
                self._sent_at = time.monotonic()
                self._due = self._sent_at + self._interval
            else:
                self._recorder.fresh = True

    def _send_points(self) -> bool:
        points = self._points.get_metrics_data()
        return not points or self._exporters[0].export(points) == MetricExportResult.SUCCESS

    def _send_spans(self) -> bool:
        """A batch that fails is tried once more, so one that is always refused holds up no other."""
        ended, exporter = self._spans.ended, self._exporters[1]
        again, self._unsent = self._unsent, []
        if again and exporter.export(again) != SpanExportResult.SUCCESS:
            return False
        for left in range(len(ended), 0, -_SPANS_A_REQUEST):
            batch = [ended.popleft() for _ in range(min(left, _SPANS_A_REQUEST))]
            if exporter.export(batch) != SpanExportResult.SUCCESS:
                self._unsent = batch
                return False
        return True

    @cached_property
    def _exporters(self) -> tuple[MetricExporter, SpanExporter]:
        """Made at the first export, so that a cold start runs its step first."""
        credentials = None
        if self._endpoint == GOOGLE_OTLP:  # no other receiver is shown the account's token
            from onceward.backends.google.otlp import channel_credentials

            credentials = channel_credentials()
        return (
            OTLPMetricExporter(
                self._endpoint,
                credentials=credentials,
                timeout=_TIMEOUT_SECONDS,
                max_export_batch_size=_POINTS_A_REQUEST,
            ),
            OTLPSpanExporter(self._endpoint, credentials=credentials, timeout=_TIMEOUT_SECONDS),
        )

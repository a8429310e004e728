"""Turns on what the settings ask for, in a function, a job or a command."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from onceward import telemetry
from onceward.errors import Refused
from onceward.settings import Settings
from onceward.settings.telemetry import GOOGLE_OTLP
from onceward.telemetry import catalog
from onceward.util.extras import require
from onceward.util.per_process import PerProcess

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics.export import MetricReader
    from opentelemetry.sdk.resources import Resource

    from onceward.telemetry.export import Exporter


_roles: dict[str, None] = {}  # in the order seen: a process that plays several is named for the first
_exporter = PerProcess(lambda: start(next(iter(_roles))))


@contextmanager
def reporting(role: str) -> Iterator[None]:
    """Wrap a request or a job in this. It starts the recording, and exports at the end if that is due."""
    _roles[role] = None
    exporter = _exporter()
    try:
        yield
    finally:
        if exporter:
            exporter.export_if_due()


def start(role: str, metrics_port: int | None = None, tree: Settings | None = None) -> "Exporter | None":
    """Call once in a process. With `metrics_port`, Prometheus can scrape it on loopback."""
    settings = (tree or Settings.load()).telemetry
    if settings.log_format == "json":
        from onceward.telemetry.logs import log_as_json

        log_as_json(os.environ.get("GOOGLE_CLOUD_PROJECT"))
    if not settings.otlp_endpoint and metrics_port is None:
        return None
    if settings.otlp_endpoint:
        require("otlp", "ONCEWARD_OTLP_ENDPOINT")
    if settings.otlp_endpoint == GOOGLE_OTLP:
        require("google", "Google's OTLP endpoint")
    if metrics_port is not None:
        require("prometheus", "--metrics-port")

    from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.metrics.view import View
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import NoOpTracerProvider

    resource, points = _resource(role), InMemoryMetricReader()
    readers = [] if metrics_port is None else [_scraped(metrics_port)]
    # On Google `job` is a label of the resource, which a point may not repeat.
    views = [View(instrument_name=catalog.JOB_SUCCESS, attribute_keys=set())]
    meters = MeterProvider(
        [*readers, points] if settings.otlp_endpoint else readers,
        resource,
        exemplar_filter=AlwaysOffExemplarFilter(),
        shutdown_on_exit=False,
        views=views if settings.otlp_endpoint == GOOGLE_OTLP else (),
    )
    if not settings.otlp_endpoint:
        telemetry.record(meters, NoOpTracerProvider())
        return None

    from onceward.telemetry.export import Exporter, Spans

    spans = Spans()
    tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
    tracers.add_span_processor(spans)
    recorder = telemetry.record(meters, tracers, trace_ratio=settings.trace_ratio)
    return Exporter(settings.otlp_endpoint, settings.export_seconds, recorder, points, spans)


def _resource(role: str) -> "Resource":
    """OTEL_RESOURCE_ATTRIBUTES adds to this. Google needs `gcp.project_id` and `cloud.region` there."""
    from opentelemetry.sdk.resources import Resource

    # Each execution of a job goes on with the same series. Functions run side by side, so each has its own.
    instance = os.environ.get("CLOUD_RUN_TASK_INDEX") or uuid.uuid4().hex
    return Resource.create({"service.name": f"onceward-{role}", "service.instance.id": instance, "job": role})


def _scraped(port: int) -> "MetricReader":
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from prometheus_client import CollectorRegistry, start_http_server

    registry = CollectorRegistry()
    try:
        start_http_server(port, "127.0.0.1", registry)
    except OSError as error:
        raise Refused(f"cannot serve metrics on port {port}: {error.strerror}") from None
    return PrometheusMetricReader(disable_target_info=True, scope_info_enabled=False, registry=registry)

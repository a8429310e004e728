"""OTLP export from real processes to a real gRPC receiver."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from onceward.emulators import servers
from tests.support.commands import COMMAND, until
from tests.telemetry.receiver import attributes, receiving

ROOT = Path(__file__).parents[2]
PRELUDE = """
import os, sys
from onceward import telemetry
from onceward.telemetry.process import reporting

def request(**labels):
    with reporting("step"), telemetry.span("step", run_id="1" * 32):
        telemetry.count("calls_total", **labels)
"""


@pytest.fixture
def receiver(monkeypatch):
    with receiving() as receiver:
        monkeypatch.setenv("ONCEWARD_OTLP_ENDPOINT", receiver.url)
        monkeypatch.setenv("ONCEWARD_EXPORT_SECONDS", "3600")
        yield receiver


def script(text, **options):
    return subprocess.Popen([sys.executable, "-c", PRELUDE + text], text=True, **options)


def totals(receiver):
    return [point.as_double for _, point in receiver.points("calls_total")]


def test_one_request_an_interval_exports_and_the_exit_sends_the_rest(receiver):
    assert script("for _ in range(400): request()").wait() == 0
    assert totals(receiver) == [1, 400]
    assert (len(receiver.traces.requests), len(receiver.spans())) == (2, 400)


def test_requests_alone_export_when_no_other_thread_gets_cpu(receiver, monkeypatch):
    monkeypatch.setenv("ONCEWARD_EXPORT_SECONDS", "0.05")
    throttled = """
import time
from onceward.telemetry.export import Exporter
Exporter._keep_up = lambda self: None
for _ in range(3):
    time.sleep(0.1)
    request()
os._exit(0)
"""
    assert script(throttled).wait() == 0
    assert totals(receiver) == [1, 2, 3]


def test_an_outage_fails_no_request_and_what_it_held_back_follows(receiver):
    receiver.down.set()
    text = "request(); request(); print('served', flush=True); input()"
    with script(text, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == "served\n"
        receiver.down.clear()
        process.communicate("\n")
    assert (totals(receiver), len(receiver.spans())) == ([2], 2)


def test_an_idle_process_sends_what_is_left(receiver, monkeypatch):
    monkeypatch.setenv("ONCEWARD_EXPORT_SECONDS", "0.3")
    with script("request(); request(); input()", stdin=subprocess.PIPE) as process:
        try:
            until(lambda: totals(receiver)[-1:] == [2])
        finally:
            process.kill()


def test_googles_limits_are_kept(receiver, monkeypatch):
    """The receiver stands in for Google's endpoint."""
    monkeypatch.setenv("CLOUD_RUN_TASK_INDEX", "0")
    text = """
from onceward.backends.google import otlp
from onceward.telemetry import export
from onceward.telemetry import process
export.GOOGLE_OTLP = process.GOOGLE_OTLP = os.environ["ONCEWARD_OTLP_ENDPOINT"]
export._SPACING_SECONDS = 1
otlp.channel_credentials = lambda: None
with reporting("sweep"):
    telemetry.gauge("onceward_job_last_success_seconds", 7, job="sweep")
for tool in range(450):
    request(tool=str(tool))
"""
    assert script(text).wait() == 0
    assert [len(receiver.points(requests=[each])) for each in receiver.metrics.requests] == [1, 200, 200, 51]
    (resource, first), (_, second) = receiver.points("onceward_job_last_success_seconds")
    assert (resource["job"], resource["service.instance.id"], attributes(first)) == ("sweep", "0", {})
    assert second.time_unix_nano - first.time_unix_nano >= 1e9


def test_a_run_over_two_function_processes_is_one_trace(receiver, tmp_path):
    from examples.orders.sandbox import Sandbox
    from onceward import App
    from onceward.graphs.registry import Graphs

    app = App(Graphs.from_file(ROOT / "langgraph.json"))
    run = app.submit("orders", {"order_id": "A-1", "amount": 20, "email": "ada@example.com"}, thread_id="A-1")
    with Sandbox(tmp_path) as sandbox:
        sandbox.fault("main", "dates")
        env = {**sandbox.exports, "ONCEWARD_GRAPHS": str(ROOT / "langgraph.json")}
        with servers.function("step", env) as one, servers.function("step", env) as other:
            for function in [one, other] * 10:
                url = f"http://{function.address}/"
                httpx.post(url, json={"thread_id": "A-1"}, timeout=60, trust_env=False).raise_for_status()
            assert app.get("A-1").status == "done"
            one.terminate(), other.terminate()  # all but the first steps are sent on the way out
            until(lambda: not (one.running or other.running))

    resources, spans = zip(*receiver.spans(), strict=True)
    assert len({resource["service.instance.id"] for resource in resources}) == 2
    assert {span.trace_id.hex() for span in spans} == {run.run_id}
    steps = {span.span_id for span in spans if span.name == "step"}
    inner = [span for span in spans if span.name != "step"]
    assert len(steps) >= 6
    assert {span.name for span in inner} == {"effect", "worker", "validator", "critic"}
    assert {span.parent_span_id for span in inner} <= steps
    assert not any(b"ada@" in each.SerializeToString() for each in receiver.traces.requests)
    assert {attributes(point)["node"] for _, point in receiver.points("onceward_step_seconds")} >= {
        "charge",
        "notify",
    }


def test_a_job_reports_its_success_and_logs_json(receiver, tmp_path):
    env = {**os.environ, "ONCEWARD_LOG_FORMAT": "json"}
    done = subprocess.run(
        [sys.executable, ROOT / "jobs/sweep/main.py"], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    [(_, point)] = receiver.points("onceward_job_last_success_seconds")
    assert attributes(point) == {"job": "sweep"}
    assert point.as_double == pytest.approx(point.time_unix_nano / 1e9, abs=60)
    assert [json.loads(text)["severity"] for text in done.stderr.splitlines()] == ["INFO"]


def test_a_short_command_exports_as_it_ends(receiver):
    order = """run orders --input '{"order_id": "A-1", "amount": 20}'"""
    done = subprocess.run([*COMMAND, *shlex.split(order)], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert {span.trace_id.hex() for _, span in receiver.spans()} == {json.loads(done.stdout)["run_id"]}

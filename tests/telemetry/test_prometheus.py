"""A real Prometheus, with the shipped configuration, watches the orders example through a bad day."""

import json
import math
import shutil
import socket

import httpx
import pytest

from examples.orders.sandbox import CARRIERS, Sandbox
from onceward import App
from onceward.emulators.process import Server, free_port
from onceward.graphs.registry import Graphs
from tests.infra.tools import ROOT, tool
from tests.support.commands import refusal, spawn, until  # noqa: F401

PANELS = json.loads((ROOT / "infra/monitoring/grafana.json").read_text())["panels"]
# The example has no critic model, so it is given a scripted one.
GRAPH = """
import json
import onceward
from langchain_core.language_models import FakeListChatModel
from examples.orders import providers
from examples.orders.graph import graph

advice = {"root_cause": "drift", "strategy": "B", "tool_name": "backup_carrier", "reasoning": "it is up"}
providers.track = onceward.healing(
    providers.main_carrier,
    schema=providers.Tracking,
    match={"tracking_number": "number"},
    fallbacks=[providers.backup_carrier, providers.local_carrier],
    critic=FakeListChatModel(responses=[json.dumps(advice)]),
)
"""


@pytest.fixture
def watched(tmp_path):
    """The port that is scraped, and a function from a query to its values."""
    folder = shutil.copytree(ROOT / "infra/monitoring", tmp_path / "monitoring")
    config, scraped, port = folder / "prometheus.yml", free_port(), free_port()
    text = config.read_text().replace(":9464", f":{scraped}").replace("15s", "250ms")
    config.write_text(text.replace("5s", "500ms"))
    options = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path / 'data'}"]
    with (
        Server("Prometheus", [tool("prometheus"), *options, f"--web.listen-address=127.0.0.1:{port}"], port),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):

        def query(text):
            found = client.get("/api/v1/query", params={"query": text}).raise_for_status().json()
            values = [float(each["value"][1]) for each in found["data"]["result"]]
            return [value for value in values if not math.isnan(value)]

        until(lambda: client.get("/-/ready").is_success)
        yield scraped, query


def test_every_dashboard_query_returns_data_during_a_carrier_outage(watched, spawn, tmp_path, monkeypatch):  # noqa: F811
    port, query = watched
    (tmp_path / "criticised.py").write_text(GRAPH)
    config = {"dependencies": [str(ROOT)], "graphs": {"orders": "criticised.py:graph"}}
    (tmp_path / "langgraph.json").write_text(json.dumps(config))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONCEWARD_LEASE_SECONDS", "2")
    app, numbers = App(Graphs.from_file(ROOT / "langgraph.json")), iter(range(1000))

    def order():
        return app.submit("orders", {"order_id": str(next(numbers)), "amount": 20}).thread_id

    def ends(count):
        return {app.wait(thread, 90).status for thread in [order() for _ in range(count)]}

    with Sandbox(tmp_path) as sandbox:
        monkeypatch.setenv("ORDERS_SANDBOX", sandbox.url)
        sandbox.hold("email")  # a worker dies just after the provider has sent it
        unsure, doomed = order(), spawn("work")
        assert sandbox.holding.wait(90)
        doomed.kill()
        spawn(f"work --metrics-port {port}", stderr=None)
        assert app.wait(unsure, 90).status == "dead"
        sandbox.fault("main", "dates")
        assert ends(2) == {"done"}
        until(lambda: query("agent_tool_calls_total"))  # so that what follows is an increase

        for carrier in CARRIERS:
            sandbox.fault(carrier, "garbage")
        assert ends(1) == {"dead"}
        sandbox.fault("backup", None)
        sandbox.fault("main", "down")
        assert ends(7) == {"done"}

        until(lambda: query('circuit_breaker_state{tool="main_carrier"}') == [2])
        until(lambda: query("dead_letter_queue_size") == [2])
        for panel in PANELS:
            for target in panel["targets"]:
                until(lambda: query(target["expr"]), 20)  # noqa: B023
        assert query('onceward_recoveries_total{node="notify"}') == [1]
        assert query('onceward_effects_in_doubt_total{node="notify"}') == [1]
        assert 0 < query('agent_self_healing_success_rate{tool="main_carrier"}')[0] < 1
        until(lambda: query('ALERTS{alertname="OncewardBreakerOpen"}'))
        until(lambda: not query('ALERTS{alertname="OncewardSweepStopped"}'))


def test_a_port_that_is_taken_is_named(monkeypatch):
    monkeypatch.chdir(ROOT)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot serve metrics on port {port}" in refusal(f"work --until-idle --metrics-port {port}")

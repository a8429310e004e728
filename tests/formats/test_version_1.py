"""What release 0.1.0 stored must open whole in every later release. Never regenerate `version_1.jsonl`."""

import base64
import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path

from langchain_core.messages import AIMessage
from langgraph.graph import MessagesState
from langgraph.types import interrupt

import onceward
from onceward.storage.ports import Insert, Row
from tests.support.graphs import Tally
from tests.support.world import World

ROWS = Path(__file__).with_name("version_1.jsonl")


@dataclass
class Line:
    sku: tuple
    price: Decimal
    due: date


class Order(MessagesState):
    line: Line


LINE = Line(("A", 2**80), Decimal("1.10"), date(2027, 1, 4))


def orders(t):
    @onceward.effect(idempotent=True, key=lambda sku: sku, name="charge")
    def charge(sku):
        t["sent"] += 1
        return "receipt " * 40

    def confirm(state):
        return {"messages": [AIMessage(f"{charge(state['line'].sku)[:7]} {interrupt('Ship?')}")]}

    inner = t.line(("note", lambda state: {"messages": ["noted"]}), ("confirm", confirm), schema=Order)
    builder = t.line(("price", lambda state: {"line": LINE}), ("inner", inner.compile()), schema=Order)
    return {"orders": builder.compile()}


def test_a_paused_run_goes_on_with_its_state_effects_keys_and_queue(store):
    rows = [json.loads(line) for line in ROWS.read_text().splitlines()]
    store.commit([Insert(Row(part, key, base64.b64decode(value), *rest)) for part, key, value, *rest in rows])
    world = World(store, orders(t := Tally()))
    app = world.app()
    first = app.submit("orders", {"messages": ["one " * 200]}, request_id="first")
    assert (first.thread_id, first.status, first.values["line"]) == ("t", "waiting", LINE)
    for answer in ("yes", "again"):
        app.resume("t", {app.get("t").interrupts[0].id: answer})
        world.drain()
    said = [message.content for message in app.get("t").values["messages"]]
    assert said == ["one " * 200, "noted", "receipt yes", "two", "noted", "receipt again"]
    assert (t["sent"], t["note"]) == (0, 1)

"""Whole runs that hold arrays, repeat a document, or outlive their classes. Each step is in a new process."""

import base64
import operator
import random
import sys
from typing import Annotated, Any, TypedDict

import numpy as np
import pandas as pd
import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Overwrite, Send, interrupt

import onceward
from onceward.errors import Refused
from onceward.storage.ports import KeyRange
from tests.state.deploys import deploy
from tests.support.world import World


class State(TypedDict, total=False):
    value: Any
    values: Annotated[list, operator.add]
    seen: Annotated[list, operator.add]


def line(*nodes):
    return StateGraph(State).add_sequence(nodes).add_edge(START, nodes[0].__name__).compile()


def started(store, graph, given):
    world = World(store, {"g": graph})
    world.app().submit("g", given, thread_id="t")
    world.drain()
    return world


def answered(world):
    world.app().resume("t", answers={each.id: "yes" for each in world.app().get("t").interrupts})
    world.drain()
    return world.app().get("t")


class Money:
    def __init__(self, cents):
        self.cents = cents


onceward.storable(Money, dump=lambda money: money.cents, load=Money)


def test_arrays_frames_and_declared_classes_are_state_arguments_and_results(store):
    sent = []

    @onceward.effect
    def upload(vector, table, price):
        sent.append(price.cents)
        return table.assign(score=vector)

    def make(state):
        table = pd.DataFrame({"kind": pd.Categorical(["a", None])})
        return {"value": {"vector": np.arange(4, dtype="f4")[::2], "table": table, "price": Money(5)}}

    def send(state):
        scored = upload(**state["value"])
        interrupt("go on?")
        scored.loc[0, "score"] += 1
        return {"value": scored}

    run = answered(started(store, line(make, send), {}))
    assert (run.status, sent) == ("done", [5])
    expected = pd.DataFrame({"kind": pd.Categorical(["a", None]), "score": np.array([1, 2], "f4")})
    pd.testing.assert_frame_equal(run.values["value"], expected)


@pytest.mark.parametrize("beside_a_pause", [False, True])
def test_a_document_in_many_sends_is_stored_a_few_times(store, beside_a_pause):
    document = base64.b64encode(
        random.Random(0).randbytes(1_500_000)
    ).decode()  # 40 of them are over the limit
    graph = StateGraph(State).add_node("split", lambda state: {}).add_edge(START, "split")
    graph.add_node("work", lambda state: {"seen": [state["value"] == document]})
    graph.add_conditional_edges("split", lambda state: [Send("work", {**state, "i": i}) for i in range(40)])
    if beside_a_pause:  # the Sends are then stored as a finished task's writes
        graph.add_node("ask", lambda state: interrupt("go on?") and {}).add_edge(START, "ask")
    world = started(store, graph.compile(), {"value": document})
    run = answered(world) if beside_a_pause else world.app().get("t")
    assert (run.error, run.values["seen"]) == (None, [True] * 40)
    rows = store.read([KeyRange.under(world.app().thread("t").part)])
    assert len(document) / 2 < sum(len(row.value) for row in rows) < 5 * len(document)


def review(state):
    interrupt("approve?")
    return {"seen": [order.amount for order in [state["value"], *state["values"]]]}


@pytest.fixture
def waiting(store):
    """A run that waits with two orders, each with the field `cents`."""
    order = deploy("class Order(BaseModel): cents: int = 0").Order
    yield started(store, line(review), {"value": order(cents=1250), "values": [order(cents=7)]})
    del sys.modules["deployed"]


def redeploy(world, source):
    order = deploy(source).Order
    world.graphs = {"g": line(review)}
    return order


def test_a_waiting_run_reads_a_renamed_field_through_its_alias(waiting):
    redeploy(waiting, "class Order(BaseModel): amount: int = Field(0, validation_alias='cents')")
    assert answered(waiting).values["seen"] == [1250, 7]


def test_a_refused_value_stops_the_run_until_an_update_replaces_it(waiting):
    order = redeploy(waiting, "class Order(BaseModel): amount: int = 0")
    run = answered(waiting)
    assert run.status == "dead"
    assert "deployed.Order no longer has the field 'cents'" in run.error

    with pytest.raises(Refused, match="must also replace 'values'"):
        waiting.app().update_state("t", {"value": order(amount=1250)})
    waiting.app().update_state("t", {"value": order(amount=1250), "values": Overwrite([order(amount=7)])})
    waiting.app().retry("t")
    waiting.drain()
    run = waiting.app().get("t")  # a correction keeps the answer that was given
    assert (run.status, run.values["seen"]) == ("done", [1250, 7])


def test_or_until_a_deploy_accepts_it(waiting):
    redeploy(waiting, "class Order(BaseModel): amount: int = 0")
    assert answered(waiting).status == "dead"
    redeploy(waiting, "class Order(BaseModel): amount: int = Field(0, validation_alias='cents')")
    waiting.app().retry("t")
    waiting.drain()
    assert waiting.app().get("t").values["seen"] == [1250, 7]

"""A request id names one request."""

import pytest
from msgspec.structs import replace

from onceward import App
from onceward.errors import Refused
from onceward.runs.model import Request
from onceward.storage.envelope import pack, unpack
from onceward.storage.layout import REQUEST, request_part
from onceward.storage.ports import KeyRange, Put
from tests.support.graphs import Tally
from tests.support.world import World

ANN = {"config": {"configurable": {"user": "ann", "plan": "gold"}}, "context": {"tenant": "a"}}


@pytest.fixture
def world(store):
    return World(store, {"g": Tally().line("a").compile()})


@pytest.mark.parametrize(
    "other",
    [
        {"config": {"configurable": {"user": "bob", "plan": "gold"}}},
        {"config": ANN["config"] | {"recursion_limit": 3}},
        {"config": None},
        {"context": {"tenant": "b"}},
        {"context": None},
    ],
)
def test_another_config_or_context_is_refused(world, other):
    first = world.app().submit("g", {}, request_id="r", **ANN)
    for add in (world.app().submit, world.app().start):
        with pytest.raises(Refused, match="another config or context") as refusal:
            add("g", {}, request_id="r", **ANN | other)
        assert first.thread_id not in str(refusal.value)


def test_the_same_request_spelled_otherwise_or_with_other_live_objects_is_a_repeat(world):
    first = world.app().submit("g", {}, request_id="r", thread_id="t", **ANN)
    elsewhere = App(world.graphs, context={"pool": object()}, backend=world.app().backend)
    config = {"configurable": {"thread_id": "t", "plan": "gold", "user": "ann"}}
    assert elsewhere.submit("g", {}, request_id="r", **ANN | {"config": config}).run_id == first.run_id
    bare = world.app().submit("g", {}, request_id="s")
    assert world.app().submit("g", {}, request_id="s", config={"configurable": {}}).run_id == bare.run_id


def test_a_receipt_that_has_no_options_matches_any(world, store):
    first = world.app().submit("g", {}, request_id="r", **ANN)
    (row,) = store.read([KeyRange(request_part("r"), REQUEST)])
    store.commit([Put(row._replace(value=pack(replace(unpack(row.value, Request), options=b""))))])
    assert world.app().submit("g", {}, request_id="r").run_id == first.run_id

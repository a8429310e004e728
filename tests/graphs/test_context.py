import threading
from dataclasses import dataclass, field
from typing import Any, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel

from onceward.graphs.context import _report_unknown
from tests.support.graphs import Tally
from tests.support.world import World


@dataclass(frozen=True, slots=True)
class Plain:
    tier: str = "basic"
    lock: Any = None
    sent: list = field(default_factory=list)


class Model(BaseModel):
    tier: str = "basic"
    lock: Any = None
    sent: list = []


class Typed(TypedDict, total=False):
    tier: str
    lock: Any
    sent: list


class Strict(BaseModel):
    pin: int


def seen_by_a_node(store, schema, live=None, **options):
    seen = []

    def look(state, config, runtime):
        seen.extend([runtime, config])

    world = World(store, {"g": Tally().line(("look", look), context_schema=schema)})
    app = world.app()
    app.graphs.context = live
    app.submit("g", {}, thread_id="t", **options)
    world.drain(app)
    return (*seen, app.get("t"))


def read(context, name):
    return context[name] if isinstance(context, dict) else getattr(context, name)


@pytest.mark.parametrize(
    ("schema", "expected"), [(Plain, Plain()), (Model, Model()), (Typed, {}), (Strict, None), (None, None)]
)
def test_a_context_that_is_left_out_takes_its_defaults(store, schema, expected):
    assert seen_by_a_node(store, schema)[0].context == expected


@pytest.mark.parametrize("schema", [Plain, Model, Typed])
def test_configurable_stands_in_for_a_context(store, schema):
    runtime, _, _ = seen_by_a_node(store, schema, config={"configurable": {"tier": "gold", "other": 1}})
    assert runtime.context == schema(tier="gold")


def test_a_context_stands_in_for_configurable_but_cannot_move_the_run(store, caplog):
    _report_unknown.cache_clear()  # it is said once in a process
    context = {"tier": "gold", "thread_id": "other", "checkpoint_id": "x", "__pregel_resuming": True}
    runtime, config, run = seen_by_a_node(store, Plain, context=context)
    assert (runtime.context, run.status) == (Plain("gold"), "done")
    given = config["configurable"]
    assert (given["tier"], given["thread_id"], given["checkpoint_id"]) == ("gold", "t", None)
    assert "has the key 'thread_id', but Plain has no such field" in caplog.text


def test_a_node_is_told_its_run_and_graph(store):
    runtime, config, run = seen_by_a_node(store, None)
    assert (config["configurable"]["run_id"], config["configurable"]["graph_id"]) == (run.run_id, "g")
    assert runtime.server_info.assistant_id == config["configurable"]["assistant_id"]


def test_a_graph_with_its_own_thread_takes_each_input_that_a_node_gives_it(store):
    inner = Tally().line("inner").compile(InMemorySaver())

    def twice(state):
        return [inner.invoke({"log": [n]}, {"configurable": {"thread_id": "own"}}) for n in (1, 2)][-1]

    world = World(store, {"g": Tally().line(("twice", twice))})
    assert world.app().start("g", {}).values["log"] == [1, "inner", 2, "inner"]


@pytest.mark.parametrize("schema", [Plain, Model, Typed, None])
@pytest.mark.parametrize("given", ["nothing", "a dict", "an instance"])
@pytest.mark.parametrize("live_as", ["a dict", "an instance"])
def test_live_objects_lie_under_the_runs_context(store, schema, given, live_as):
    lock, kind = threading.Lock(), schema or Plain  # a lock cannot be stored
    live = (dict if live_as == "a dict" else kind)(tier="tin", lock=lock, sent=[])
    context = {"nothing": None, "a dict": {"tier": "gold"}, "an instance": kind(tier="gold")}[given]
    runtime, _, run = seen_by_a_node(store, schema, live, context=context)
    assert run.status == "done"
    assert read(runtime.context, "tier") == ("tin" if given == "nothing" else "gold")
    assert read(runtime.context, "lock") is lock and read(runtime.context, "sent") is read(live, "sent")
    assert read(live, "tier") == "tin"


def test_a_graph_takes_only_the_live_objects_that_it_names(store, caplog):
    assert seen_by_a_node(store, Plain, {"tier": "tin", "pool": object()})[0].context == Plain("tin")
    assert not caplog.messages


def test_a_context_that_does_not_fit_is_named_without_its_values(store):
    [run] = seen_by_a_node(store, Strict, context={"pin": "hunter2"})
    assert run.status == "dead" and "the context does not fit Strict: pin: " in str(run.error)
    assert "hunter2" not in str(run.error)


def test_a_process_without_the_live_objects_can_update_state(store):
    @dataclass
    class Needs:
        tier: str
        lock: Any

    world = World(store, {"g": Tally().line("a", context_schema=Needs)})
    app = world.app()
    app.graphs.context = {"lock": threading.Lock()}
    app.start("g", {}, thread_id="t", context={"tier": "gold"})
    assert world.app().update_state("t", {"log": ["edited"]}).values["log"] == ["a", "edited"]

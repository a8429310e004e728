"""A step that has lost its lease writes nothing to long-term memory, however it reaches the store."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import pytest
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.config import get_config, get_store
from langgraph.graph import StateGraph
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore
from langgraph.store.sqlite import SqliteStore as TheirStore
from langgraph.types import interrupt

from onceward.errors import Refused
from onceward.state.memory.store import open_store
from onceward.storage.ports import Insert
from tests.memory.helpers import State, durable, graph_of
from tests.support.world import World

HOME = ("user",)


def in_a_bare_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def their_store():
    theirs = TheirStore(sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None))
    theirs.setup()
    return theirs


WAYS = {
    "put": lambda store, value: get_store().put(HOME, "k", value),
    "aput": lambda store, value: asyncio.run(get_store().aput(HOME, "k", value)),
    "batch": lambda store, value: get_store().batch(iter([PutOp(HOME, "k", value)])),
    "bare thread": lambda store, value: in_a_bare_thread(get_store().put, HOME, "k", value),
    "the object itself": lambda store, value: store.put(HOME, "k", value),
}


def interfere(world, how):
    """Another worker finishes the thread, while the first is still in its node."""
    app = world.app()
    if how == "cancelled":
        app.cancel("t")
        app.submit("g", {}, thread_id="t")
    else:
        world.clock.time += 2 * app.settings.lease_seconds
        app.sweep(0)
    world.drain(app)


@pytest.mark.parametrize(
    ("how", "kind", "way"),
    [
        *(("cancelled", "own", way) for way in WAYS),
        ("taken over", "own", "put"),
        ("cancelled", "none", "put"),
        ("cancelled", "subgraph", "put"),
        ("cancelled", "file", "bare thread"),
        ("cancelled", "theirs", "put"),
        ("taken over", "theirs", "bare thread"),
    ],
)
def test_a_late_write_never_lands_on_the_next(store, tmp_path, how, kind, way):
    def node(state):
        calls.append(len(calls) + 1)
        number = calls[-1]
        if number == 1:
            elsewhere = threading.Thread(target=interfere, args=(world, how))
            elsewhere.start()
            elsewhere.join()
        WAYS[way](given, {"by": number})
        went_on.append(number)

    makers = {"own": InMemoryStore, "theirs": their_store, "file": lambda: open_store(tmp_path / "m.db")}
    given, calls, went_on = makers.get(kind, lambda: None)(), [], []
    world = World(store, {"g": graph_of(graph_of(node) if kind == "subgraph" else node, store=given)})
    app = world.app()
    app.submit("g", {}, thread_id="t")
    world.drain(app)
    assert (calls, went_on, app.get("t").status) == ([1, 2], [2], "done")
    assert app.store_for("g").get(HOME, "k").value == {"by": 2}


def test_the_check_and_the_write_are_one_commit(store):
    def cancel_first(commit, mutations):
        if any(isinstance(each, Insert) and each.row.part == "memory/" for each in mutations):
            world.store.on_commit = None
            world.app().cancel("t")
        commit(mutations)

    def node(state):
        world.store.on_commit = cancel_first
        get_store().put(HOME, "k", {})

    world = World(store, {"g": graph_of(node)})
    world.app().submit("g", {}, thread_id="t")
    world.drain()
    assert (world.app().get("t").status, durable(store).get(HOME, "k")) == ("cancelled", None)


def test_a_race_for_an_item_costs_the_step_nothing(store):
    def node(state):
        rival = lambda: Context().run(durable(store).put, HOME, "k", {"by": "rival"})
        world.store.at_commit(1, lambda commit: (rival(), commit()))
        get_store().put(HOME, "k", {"by": "node"})
        calls.append(1)

    world, calls = World(store, {"g": graph_of(node)}), []
    world.app().submit("g", {}, thread_id="t")
    world.drain()
    assert (calls, durable(store).get(HOME, "k").value) == ([1], {"by": "node"})


def test_background_work_outlives_its_run_but_not_a_cancel(store):
    """As with langmem's executor, the store is that of the first run, and the config that of each."""

    def node(state):
        stores.append(get_store())
        configs[state["given"]] = get_config()
        if state["given"] == "cancelled in its node":
            in_a_bare_thread(world.app().cancel, state["given"])
        if state["given"] == "cancelled later":
            interrupt("Go on?")
        if state["given"] == "failed":
            raise ConnectionError

    def reflect(thread):
        var_child_runnable_config.set(configs[thread])
        stores[0].put(HOME, thread, {})

    world, stores, configs = World(store, {"g": graph_of(node)}), [], {}
    for thread in ("cancelled in its node", "done", "cancelled later", "failed"):
        world.queue.items.clear()
        world.app().submit("g", {"given": thread}, thread_id=thread)
        world.app().invoke(world.take())
    world.app().cancel("cancelled later")
    in_a_bare_thread(reflect, "done")
    for thread in ("cancelled in its node", "cancelled later", "failed"):
        with pytest.raises(Refused, match="cancelled or taken over"):
            in_a_bare_thread(reflect, thread)
    assert [item.key for item in durable(store).search(HOME)] == ["done"]


@pytest.mark.parametrize("starts", ["before its node ends", "after its run ends"])
def test_a_graph_that_a_node_leaves_running_goes_on_and_remembers(store, starts):
    """Langmem's executor extracts memories with a graph of its own, under the config of the node."""

    def extract(state):
        began.set()
        assert run_ended.wait(60)
        get_store().put(HOME, "first", {})

    def reflect(config):
        assert starts == "before its node ends" or run_ended.wait(60)
        var_child_runnable_config.set(config)
        steps = [extract, ("save", lambda state: get_store().put(HOME, "second", {}))]
        StateGraph(State).add_sequence(steps).set_entry_point("extract").compile().invoke({})

    def node(state):
        left.append(pool.submit(reflect, get_config()))
        assert starts == "after its run ends" or began.wait(60)

    world, left, began, run_ended = (
        World(store, {"g": graph_of(node)}),
        [],
        threading.Event(),
        threading.Event(),
    )
    with ThreadPoolExecutor(1) as pool:
        world.app().submit("g", {}, thread_id="t")
        world.drain()
        run_ended.set()
        left[0].result()
    assert world.app().get("t").status == "done"
    assert [item.key for item in durable(store).search(HOME)] == ["first", "second"]

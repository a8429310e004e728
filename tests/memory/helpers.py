from typing import Any, TypedDict

from langgraph.graph import StateGraph

from onceward.state.memory.index import SemanticIndex
from onceward.state.memory.items import Items
from onceward.state.memory.store import DurableStore
from onceward.storage.layout import memory_part
from onceward.storage.ports import Clock
from tests.support.world import World

WORDS = ["tea", "van", "cat"]


class Embedder:
    """Counts each of the words in a text."""

    def __init__(self):
        self.texts = []

    def __call__(self, texts):
        self.texts += texts
        return [[float(text.count(word)) for word in WORDS] for text in texts]


class State(TypedDict, total=False):
    given: Any
    got: Any


def durable(store, clock=None, *, name="", index=None, ttl=None):
    items = Items(store, clock or Clock(), memory_part(name))
    return DurableStore(lambda: items, SemanticIndex(index) if index else None, ttl)


def keys_of(found):
    return [item.key for item in found]


def graph_of(node=lambda state: {}, policy=None, **options):
    return (
        StateGraph(State)
        .add_node("node", node, cache_policy=policy)
        .set_entry_point("node")
        .compile(**options)
    )


def app_of(store, **graphs):
    """A process that has just started."""
    return World(store, graphs).app()


def run(store, graphs, name, given=None):
    world = World(store, graphs)
    app = world.app()
    thread = app.submit(name, {"given": given}).thread_id
    world.drain(app)
    ended = app.get(thread)
    assert ended.status == "done", ended.error
    return ended.values.get("got")

"""A graph, made ready to be stepped."""

from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.cache.memory import InMemoryCache
from langgraph.pregel import Pregel
from langgraph.runtime import RunControl, Runtime
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore

from onceward.state.langgraph_store import DurableCache, DurableStore
from onceward.stepping import patches
from onceward.stepping.loops import needs_async
from onceward.stepping.task_tracking import OURS
from onceward.storage.ports import Backend
from onceward.upstream import CONF, CONFIG_KEY_RUNTIME, coerce_context, ensure_config

Graph = Pregel[Any, Any, Any, Any]


class PreparedGraph:
    def __init__(self, graph: Graph, backend: Backend) -> None:
        patches.install()
        self.graph = graph
        self.is_async = needs_async(graph)
        self.store = _shared_store(graph.store, backend)
        in_memory = isinstance(graph.cache, InMemoryCache)
        self.cache = DurableCache(backend.store, backend.clock) if in_memory else graph.cache

    def configure(self, thread_id: str, config: Mapping[str, Any] | None, context: Any) -> RunnableConfig:
        """What `Pregel.stream` sets up before its loop."""
        given: Any = dict(config or {})
        given[CONF] = {**given.get(CONF, {}), "thread_id": thread_id, OURS: True}
        merged = ensure_config(self.graph.config, given)
        merged[CONF][CONFIG_KEY_RUNTIME] = Runtime(
            context=coerce_context(self.graph.context_schema, context),
            store=self.store,
            control=RunControl(),
        )
        return merged


def _shared_store(given: BaseStore | None, backend: Backend) -> BaseStore:
    """An in-memory store would be empty in the next process, so a durable one takes over its items."""
    if isinstance(given, InMemoryStore):
        return DurableStore.replacing(given, backend.store, backend.clock)
    return given or DurableStore(backend.store, backend.clock)

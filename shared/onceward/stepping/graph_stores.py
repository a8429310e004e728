"""Chooses the long-term memory and the node cache that each graph runs with."""

from typing import Any

from langgraph.cache.base import BaseCache
from langgraph.cache.memory import InMemoryCache
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore

from onceward.graphs.registry import Graphs
from onceward.state.memory.store import DurableCache, DurableStore
from onceward.storage.ports import Backend


class GraphStores:
    def __init__(self, graphs: Graphs, backend: Backend) -> None:
        self._graphs, self._backend = graphs, backend

    def shared(self) -> BaseStore:
        return DurableStore(self._backend.store, self._backend.clock)

    def store_for(self, name: str, graph: Pregel[Any, Any, Any, Any]) -> BaseStore:
        """An in-memory store would be empty in the next process, so a durable one takes over its items."""
        if isinstance(graph.store, InMemoryStore):
            return DurableStore.replacing(graph.store, self._backend.store, self._backend.clock)
        return graph.store or self.shared()

    def cache_for(self, name: str, graph: Pregel[Any, Any, Any, Any]) -> BaseCache[Any] | None:
        in_memory = isinstance(graph.cache, InMemoryCache)
        return DurableCache(self._backend.store, self._backend.clock) if in_memory else graph.cache

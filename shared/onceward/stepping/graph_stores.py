"""Chooses the long-term memory and the node cache that each graph runs with.

An `InMemoryStore` or `InMemoryCache` would be empty in the next process, so a durable one stands in for it.
"""

import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from langgraph.cache.base import BaseCache
from langgraph.cache.memory import InMemoryCache
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore, Op, Result
from langgraph.store.memory import InMemoryStore

from onceward.errors import OncewardError
from onceward.graphs.registry import Graphs
from onceward.state.code_version import code_version
from onceward.state.memory import owners, writer
from onceward.state.memory.index import SemanticIndex
from onceward.state.memory.items import SHARED, Items
from onceward.state.memory.search import SemanticSearch
from onceward.state.memory.seeds import plant, seeds_of
from onceward.state.memory.store import DurableStore
from onceward.state.node_cache import DurableCache
from onceward.stepping.store_config import StoreConfig, read_store_config
from onceward.storage.ports import Backend

Graph = Pregel[Any, Any, Any, Any]


@dataclass
class _Replaced:
    """What this process has done with one `InMemoryStore`, in any of its apps."""

    memories: set[str] = field(default_factory=set)
    stand_ins: WeakValueDictionary[int, DurableStore] = field(default_factory=WeakValueDictionary)
    """By the id of the database."""


_replaced: WeakKeyDictionary[InMemoryStore, _Replaced] = WeakKeyDictionary()


class GraphStores:
    """Safe for threads."""

    def __init__(self, graphs: Graphs, backend: Backend) -> None:
        self._graphs, self._backend = graphs, backend
        self._lock = threading.RLock()
        self._stand_ins: WeakKeyDictionary[InMemoryStore, dict[str, DurableStore]] = WeakKeyDictionary()
        # A factory may build a new store for each run. These spare it the work that was done for the last.
        self._assigned: set[str] = set()
        self._planted: dict[str, dict[str, bytes]] = {}
        self._searches: dict[str, tuple[tuple[str, str], SemanticSearch]] = {}

    def shared(self) -> BaseStore:
        """The memory of the graphs that have no store."""
        return self._shared

    def of(self, name: str) -> BaseStore:
        return self.store_for(name, self._graphs[name])

    def default(self) -> BaseStore:
        """The store that every graph has, if they have the same one, and otherwise the shared memory."""
        stores = {}
        for name in self._graphs:
            try:
                stores[name] = self._graphs[name].store
            except OncewardError:  # it may be a factory that needs a run's config
                return self.shared()
        if len({id(store) for store in stores.values()}) == 1:
            return self.of(next(iter(stores)))
        return self.shared()

    def store_for(self, name: str, graph: Graph) -> BaseStore:
        store = graph.store
        if store is None:
            return self.shared()
        if not isinstance(store, InMemoryStore):
            return store
        # Both import the user's code, which must not be done with the lock held.
        config, loaded = self._config, self._loaded
        with self._lock:
            known = self._stand_ins.setdefault(store, {})
            if name not in known:
                known[name] = self._stand_in(name, store, config, loaded, set(known))
            return known[name]

    def cache_for(self, name: str, graph: Graph) -> BaseCache[Any] | None:
        if not isinstance(graph.cache, InMemoryCache):
            return graph.cache
        sharing = {other: each for other, each in self._loaded.items() if each.cache is graph.cache}
        if sharing.get(name) is not graph:
            # A factory can build other nodes for each run, so only it can say which runs share results.
            return graph.cache
        # A cached result holds its node's writes, which include where its edges led, so all the code counts.
        version = code_version([sharing[other] for other in sorted(sharing)], whole_files=True)
        return DurableCache(
            self._backend.store, self._backend.clock, name=f"of {min(sharing)}", version=version
        )

    @cached_property
    def _config(self) -> StoreConfig:
        return read_store_config(self._graphs)

    @cached_property
    def _shared(self) -> BaseStore:
        config, items = self._config, Items(self._backend.store, self._backend.clock, SHARED)
        if config.custom is not None and not isinstance(config.custom, InMemoryStore):
            return config.custom
        index = _index_of(config.custom) or config.semantic_index
        store = DurableStore(lambda: items, index, config.ttl)
        if config.custom is not None:
            plant(store.locate, seeds_of(config.custom), index, complete=False)
            self._redirect(config.custom, store)
        return store

    @cached_property
    def _loaded(self) -> dict[str, Graph]:
        """Every graph that is not made by a factory. Who shares with whom must not depend on load order."""
        loaded = {}
        for name in self._graphs:
            with suppress(OncewardError):  # said when that graph is needed; the others still run
                if isinstance(graph := self._graphs.load(name), Pregel):
                    loaded[name] = graph
        return loaded

    def _stand_in(
        self, name: str, store: InMemoryStore, config: StoreConfig, loaded: dict[str, Graph], met: set[str]
    ) -> DurableStore:
        holders = {other for other, graph in loaded.items() if graph.store is store}
        replaced = _replaced.setdefault(store, _Replaced())
        # A factory that returns another graph's store is lent that graph's memory, for this run only.
        owner = name if name in holders or not holders else min(holders)
        locate = partial(owners.locate, self._backend, owner)
        if owner not in self._assigned:
            others = {other for other, graph in loaded.items() if isinstance(graph.store, InMemoryStore)}
            owners.assign(self._backend, holders or {name, *met}, others - holders, replaced.memories)
            replaced.memories.add(locate().part)
            self._assigned.add(owner)
        index = _index_of(store) or config.semantic_index
        search = self._search(min(holders or {name}), index) if index else None
        durable = DurableStore(locate, index, config.ttl, search)
        seeds = seeds_of(store)
        fingerprints = {key: seed.fingerprint for key, seed in seeds.items()}
        # An empty store says nothing about seeds, since another program may do the seeding. Nor does a
        # factory's store list them all, since it may seed each run with its own.
        if seeds and self._planted.get(owner) != fingerprints:
            plant(locate, seeds, index, complete=bool(holders))
            self._planted[owner] = fingerprints
        self._redirect(store, durable)
        return durable

    def _search(self, owner: str, index: SemanticIndex) -> SemanticSearch:
        if self._searches.get(owner, [None])[0] != (index.model, index.fields):
            self._searches[owner] = (index.model, index.fields), SemanticSearch(index)
        return self._searches[owner][1]

    def _redirect(self, original: InMemoryStore, durable: DurableStore) -> None:
        _install_redirect()
        _replaced.setdefault(original, _Replaced()).stand_ins[id(self._backend.store)] = durable


def _index_of(store: BaseStore | None) -> SemanticIndex | None:
    if isinstance(store, InMemoryStore) and store.index_config:
        return SemanticIndex(store.index_config, store.embeddings)
    return None


@cache
def _install_redirect() -> None:
    """Nodes and tools often use the store object itself. Inside a run, it then acts as its stand-in."""
    batch, abatch = InMemoryStore.batch, InMemoryStore.abatch

    def stand_in(store: InMemoryStore) -> DurableStore | None:
        task = writer.current()
        replaced = task and _replaced.get(store)
        return replaced.stand_ins.get(id(task.database)) if task and replaced else None

    def redirected(self: InMemoryStore, ops: Iterable[Op]) -> list[Result]:
        durable = stand_in(self)
        return durable.batch(ops) if durable else batch(self, ops)

    async def aredirected(self: InMemoryStore, ops: Iterable[Op]) -> list[Result]:
        durable = stand_in(self)
        return await (durable.abatch(ops) if durable else abatch(self, ops))

    InMemoryStore.batch, InMemoryStore.abatch = redirected, aredirected  # type: ignore[method-assign]

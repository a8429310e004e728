"""Long-term memory as a LangGraph `BaseStore`."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from langgraph.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchOp,
    TTLConfig,
    validate_op_namespace,
)

from onceward.errors import Refused
from onceward.state.memory.index import SemanticIndex
from onceward.state.memory.items import (
    Items,
    ItemWrite,
    StoredItem,
    item_key,
    remove_expired_items,
    write_items,
)
from onceward.state.memory.search import SemanticSearch, in_order
from onceward.storage.envelope import pack
from onceward.storage.layout import memory_part
from onceward.storage.ports import Clock
from onceward.upstream import namespace_matches
from onceward.util.bridge import AWAITED, INLINE, Bridge, finish

_MAX_TTL_MINUTES = 1000 * 365 * 24 * 60


def open_store(
    path: str | os.PathLike[str],
    *,
    name: str = "",
    index: IndexConfig | None = None,
    ttl: TTLConfig | None = None,
) -> "DurableStore":
    """A LangGraph store in a SQLite file of its own. Stores with different `name`s share nothing."""
    from onceward.backends.sqlite.store import SqliteStore

    items = Items(SqliteStore(Path(path)), Clock(), memory_part(name))
    return DurableStore(lambda: items, SemanticIndex(index) if index else None, ttl)


class DurableStore(BaseStore):
    """Answers as `InMemoryStore` does, and also lets items expire. Safe for threads."""

    supports_ttl = True

    def __init__(
        self,
        locate: Callable[[], Items],
        index: SemanticIndex | None = None,
        ttl: TTLConfig | None = None,
        search: SemanticSearch | None = None,
    ) -> None:
        """`locate` is asked for each batch, since a deploy can move a graph's memory while this one runs."""
        self.locate, self.index, self.ttl_config = locate, index, ttl
        self.semantic_search = search or (SemanticSearch(index) if index else None)
        _check_ttl((ttl or {}).get("default_ttl"))

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return finish(self._batch(INLINE, list(ops)))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await self._batch(AWAITED, list(ops))

    def sweep_ttl(self) -> int:
        """Delete the database's expired items, and count them. An app's sweep does this for its own."""
        items, total = self.locate(), 0
        while removed := remove_expired_items(items.database, items.clock.now()):
            total += removed
        return total

    async def _batch(self, bridge: Bridge, ops: list[Op]) -> list[Result]:
        """Reads see the store as it was before the batch's writes."""
        for op in ops:
            validate_op_namespace(op)
        items = await bridge.blocking(self.locate)
        wanted = [item_key(op.namespace, op.key) for op in ops if isinstance(op, GetOp)]
        found = await bridge.blocking(items.get, wanted) if wanted else {}
        results: list[Result] = []
        read: dict[str, StoredItem] = {}
        for op in ops:
            if isinstance(op, GetOp):
                stored = found.get(key := item_key(op.namespace, op.key))
                results.append(Item(**stored.fields()) if stored else None)
                read |= {key: stored} if stored and op.refresh_ttl else {}
            elif isinstance(op, SearchOp):
                if op.query and self.index and self.semantic_search:
                    hits = await self.semantic_search.search(bridge, self.index, items, op)
                else:
                    hits = await bridge.blocking(in_order, items, op)
                results.append([hit.item for hit in hits])
                read |= {hit.key: hit.stored for hit in hits if op.refresh_ttl}
            elif isinstance(op, ListNamespacesOp):
                results.append(await bridge.blocking(_namespaces, items, op))
            elif isinstance(op, PutOp):
                results.append(None)
            else:
                raise Refused(f"a store cannot carry out a {type(op).__name__}")
        if any(stored.ttl for stored in read.values()):
            await bridge.blocking(items.refresh, read)
        if puts := {item_key(op.namespace, op.key): op for op in ops if isinstance(op, PutOp)}:
            # Encoding and embedding come first, so a batch in which either fails writes nothing.
            writes = await self._prepare(bridge, list(puts.values()), items.clock.now())
            await bridge.blocking(write_items, items, self.locate, writes)
        return results

    async def _prepare(self, bridge: Bridge, puts: list[PutOp], now: float) -> list[ItemWrite]:
        writes = [
            ItemWrite.of(op.namespace, op.key, op.value, now, op.index, _check_ttl(op.ttl)) for op in puts
        ]
        if not self.index:
            return writes
        values: list[tuple[StoredItem, Mapping[str, Any]]] = [
            (write.item, op.value or {}) for write, op in zip(writes, puts, strict=True) if write.item
        ]
        vectors = iter(await self.index.embed(bridge, values))
        return [write._replace(vectors=pack(next(vectors))) if write.item else write for write in writes]


def _check_ttl(minutes: Any) -> float | None:
    if minutes is None:
        return None
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not minutes > 0:
        raise Refused(f"a ttl must be a number of minutes above 0, or None, and not {minutes!r}")
    return float(min(minutes, _MAX_TTL_MINUTES))


def _namespaces(items: Items, op: ListNamespacesOp) -> list[tuple[str, ...]]:
    conditions = op.match_conditions or ()
    prefix = next((c.path for c in conditions if c.match_type == "prefix"), ())
    matching = {
        labels[: op.max_depth]
        for labels in items.namespaces(prefix[: prefix.index("*")] if "*" in prefix else prefix)
        if all(namespace_matches(c, labels) for c in conditions)
    }
    return sorted(matching)[op.offset : op.offset + op.limit]

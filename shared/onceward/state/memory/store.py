"""LangGraph's long-term memory, on the same database as the runs.

Rows of the part `memory/<name>`:

    n/<labels>/          a namespace, and its stamp
    i/<digest>           an item, and its stamp
    o/<stamp>/<stamp>    an item's place in search results: by namespace, then by first write
    s/<digest>           this item was once copied from the store that the graph was compiled with
"""

import asyncio
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice
from typing import Self, TypeVar

from langgraph.store.base import (
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    validate_op_namespace,
)
from langgraph.store.memory import InMemoryStore
from msgspec import Struct

from onceward.errors import Fatal, Unstorable
from onceward.state import codec
from onceward.state.node_cache import DurableCache
from onceward.storage.envelope import pack, unpack
from onceward.storage.keys import digest, escape, path, unescape
from onceward.storage.ports import (
    MAX_COMMIT_BYTES,
    Check,
    Clock,
    Conflict,
    Delete,
    Insert,
    KeyRange,
    Mutation,
    Put,
    Row,
    Store,
    Swap,
    new_version,
)
from onceward.storage.transactions import BATCH_BYTES
from onceward.upstream import compare_values, namespace_matches

__all__ = ["DurableCache", "DurableStore", "Unsupported"]

_PAGE = 200
_I = TypeVar("_I", bound=Item)


class Unsupported(Fatal, NotImplementedError):
    """The graph asks its store for something that this one does not do."""

    kind = "unstorable"


class _Stored(Struct, array_like=True):
    place: str
    created: float
    updated: float
    address: bytes
    value: bytes


class DurableStore(BaseStore):
    """Answers as `InMemoryStore` does. Stores with different `name`s share nothing."""

    def __init__(self, store: Store, clock: Clock | None = None, *, name: str = "") -> None:
        self._store = store
        self._clock = clock or Clock()
        self._part = f"memory/{escape(name)}"
        self._ignores_queries = False
        self._lock = threading.Lock()
        self._last_stamp = 0

    @classmethod
    def replacing(
        cls, original: InMemoryStore, store: Store, clock: Clock | None = None, *, name: str = ""
    ) -> Self:
        """Stand in for the store that a graph was compiled with.

        Each item that it holds is copied once ever, so a restart undoes no later write or delete.
        """
        if original.index_config:
            raise Unsupported(
                "vector search is not supported: give the graph a database's store, or no index"
            )
        durable = cls(store, clock, name=name)
        durable._ignores_queries = True  # as an InMemoryStore with no index does
        items = [item for items in original._data.values() for item in items.values()]
        durable._write([PutOp(item.namespace, item.key, item.value) for item in items], seeding=True)
        return durable

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Reads see the store as it was before the batch's writes."""
        ops = list(ops)
        for op in ops:
            validate_op_namespace(op)
            if isinstance(op, SearchOp) and op.query and not self._ignores_queries:
                raise Unsupported("vector search (query=) is not supported: search by namespace and filter")
            if isinstance(op, PutOp) and op.ttl is not None:
                raise Unsupported("ttl is not supported: items stay until they are deleted")
        rows = self._rows(_item_key(op.namespace, op.key) for op in ops if isinstance(op, GetOp))
        results: list[Result] = []
        for op in ops:
            if isinstance(op, GetOp):
                row = rows.get(_item_key(op.namespace, op.key))
                results.append(_item(row, Item) if row else None)
            elif isinstance(op, SearchOp):
                results.append(self._search(op))
            elif isinstance(op, ListNamespacesOp):
                results.append(self._list_namespaces(op))
            else:
                results.append(None)
        self._write([op for op in ops if isinstance(op, PutOp)])
        return results

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await asyncio.to_thread(self.batch, list(ops))

    def _rows(self, keys: Iterable[str]) -> dict[str, Row]:
        spans = [KeyRange(self._part, key) for key in keys]
        return {row.key: row for row in self._store.read(spans)} if spans else {}

    def _namespaces(self, prefix: Sequence[str]) -> list[Row]:
        return self._store.read([KeyRange.under(self._part, "n/" + path(prefix))])

    def _list_namespaces(self, op: ListNamespacesOp) -> list[tuple[str, ...]]:
        conditions = op.match_conditions or ()
        prefix = next((c.path for c in conditions if c.match_type == "prefix"), ())
        rows = self._namespaces(prefix[: prefix.index("*")] if "*" in prefix else prefix)
        found = [tuple(map(unescape, row.key.split("/")[1:-1])) for row in rows]
        matching = {
            labels[: op.max_depth]
            for labels in found
            if all(namespace_matches(c, labels) for c in conditions)
        }
        return sorted(matching)[op.offset : op.offset + op.limit]

    def _search(self, op: SearchOp) -> list[SearchItem]:
        bounded = min(op.offset, op.limit) >= 0
        skipped = op.offset if bounded and not op.filter else 0  # their values need not be read
        page = min(op.limit, _PAGE) if bounded and not op.filter else _PAGE
        keys = islice(
            self._keys_in_order(op.namespace_prefix, min(skipped + page, 10 * _PAGE)), skipped, None
        )
        found: list[SearchItem] = []
        start, stop = op.offset - skipped, op.offset - skipped + op.limit
        while not (bounded and len(found) >= stop) and (some := list(islice(keys, page))):
            rows = self._rows(some)
            for item in (_item(rows[key], SearchItem) for key in some if key in rows):
                if all(
                    compare_values(item.value.get(name), test) for name, test in (op.filter or {}).items()
                ):
                    found.append(item)
        return found[start:stop]

    def _keys_in_order(self, prefix: Sequence[str], page: int) -> Iterator[str]:
        stamps = sorted(unpack(row.value, str) for row in self._namespaces(prefix))
        for at in range(0, len(stamps), _PAGE):
            spans = [KeyRange.under(self._part, f"o/{stamp}/") for stamp in stamps[at : at + _PAGE]]
            while spans:
                rows = self._store.read(spans, limit=page)
                yield from (unpack(row.value, str) for row in rows)
                if len(rows) < page:
                    break
                after = rows[-1].key + " "
                spans = [s._replace(start=max(s.start, after)) for s in spans if after < str(s.stop)]

    def _stamp(self) -> str:
        """Orders results and nothing else, so a wrong clock does no other harm."""
        with self._lock:
            self._last_stamp = max(self._last_stamp + 1, int(self._clock.now() * 1e6))
            return f"{self._last_stamp:014x}{os.urandom(5).hex()}"

    def _write(self, ops: list[PutOp], *, seeding: bool = False) -> None:
        # Encoding comes first, so a batch with a value that is refused writes nothing.
        last = {_item_key(op.namespace, op.key): op for op in ops}
        groups: list[dict[str, tuple[PutOp, bytes | None]]] = []
        size = 0
        for key, op in last.items():
            data = (
                None if op.value is None else codec.encode(dict(op.value), name=_name(op.namespace, op.key))
            )
            if data and len(data) > MAX_COMMIT_BYTES - BATCH_BYTES:
                limit = (MAX_COMMIT_BYTES - BATCH_BYTES) // 2**20
                raise Unstorable(f"{_name(op.namespace, op.key)!r} cannot be stored: it is over {limit} MiB")
            if not groups or len(groups[-1]) >= _PAGE or size > BATCH_BYTES:
                groups.append({})
                size = 0
            groups[-1][key] = op, data
            size += len(data or b"")
        for group in groups:
            while True:
                try:
                    if mutations := self._mutations(group, seeding):
                        self._store.commit(mutations)
                    break
                except Conflict:  # another writer got on, so the loop as a whole does
                    continue

    def _mutations(self, group: dict[str, tuple[PutOp, bytes | None]], seeding: bool) -> list[Mutation]:
        part, now = self._part, self._clock.now()
        homes = {key: "n/" + path(op.namespace) for key, (op, _) in group.items()}
        marks = {key: "s" + key[1:] for key in group} if seeding else {}
        rows = self._rows({*group, *homes.values(), *marks.values()})
        mutations: list[Mutation] = []
        for key, (op, data) in group.items():
            row = rows.get(key)
            if seeding:
                if marks[key] in rows:
                    continue
                mutations.append(Insert(Row(part, marks[key], pack(None), new_version())))
                if row:
                    continue
            if row:
                old = unpack(row.value, _Stored)
                if data is None:
                    mutations += [Check(part, key, row.version), Delete(KeyRange(part, key))]
                    mutations.append(Delete(KeyRange(part, old.place)))
                else:
                    stored = _Stored(old.place, old.created, now, old.address, data)
                    mutations.append(Swap(Row(part, key, pack(stored), new_version()), row.version))
            elif data is not None:
                if homes[key] not in rows:
                    rows[homes[key]] = Row(part, homes[key], pack(self._stamp()), new_version())
                    mutations.append(Insert(rows[homes[key]]))
                place = f"o/{unpack(rows[homes[key]].value, str)}/{self._stamp()}"
                address = codec.encode([*op.namespace, op.key], name="key")
                mutations.append(
                    Insert(Row(part, key, pack(_Stored(place, now, now, address, data)), new_version()))
                )
                mutations.append(Put(Row(part, place, pack(key))))
        return mutations


def _item_key(namespace: Sequence[str], key: str) -> str:
    return "i/" + digest(*namespace, key)


def _name(namespace: Sequence[str], key: str) -> str:
    return ".".join([*namespace, key])


def _item(row: Row, shape: type[_I]) -> _I:
    stored = unpack(row.value, _Stored)
    *namespace, key = codec.decode(stored.address, name="key")
    return shape(
        namespace=tuple(namespace),
        key=key,
        value=codec.decode(stored.value, name=_name(namespace, key)),
        created_at=datetime.fromtimestamp(stored.created, UTC),
        updated_at=datetime.fromtimestamp(stored.updated, UTC),
    )

"""Copies seeds, the items that a graph's `InMemoryStore` was built with, into its durable memory.

Beside each item is a record of the seed that it was last given. So a seed is written when it is new or has
changed, and otherwise whatever has been written over it, or its deletion, stands.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from langgraph.store.base import Item
from langgraph.store.memory import InMemoryStore
from msgspec import Struct

from onceward.state import codec
from onceward.state.memory.index import SemanticIndex
from onceward.state.memory.items import Draft, Items, ItemWrite, StoredItem, commit_groups, item_key, pages
from onceward.storage.envelope import pack, unpack
from onceward.storage.ports import KeyRange, Mutation, Row
from onceward.storage.transactions import rows_in, transact

_COARSE_TICK_SECONDS = 1 / 64


class _SeedRecord(Struct, array_like=True):
    fingerprint: bytes
    revision: bytes | None
    """That of the item that was written for it. None if the item was left as a user had made it."""


class Seed(NamedTuple):
    item: Item
    fingerprint: bytes
    vectors: dict[str, list[float]] | None
    """By path. None if its store has no index."""


def seeds_of(store: InMemoryStore) -> dict[str, Seed]:
    """By the key of each one's record."""
    found = {}
    for namespace, items in list(store._data.items()):
        for key, item in list(items.items()):
            vectors = store._vectors.get(namespace, {}).get(key, {}) if store.index_config else None
            fingerprint = codec.fingerprint(item.value, name=".".join([*namespace, key]))
            found["s" + item_key(namespace, key)[1:]] = Seed(item, fingerprint, vectors)
    return found


def plant(locate: Callable[[], Items], seeds: dict[str, Seed], index: SemanticIndex | None) -> None:
    """An item whose seed is no longer among them is deleted, unless it has been written since.

    No seeds at all say nothing, since another program may do the seeding.
    """

    def write(group: list[ItemWrite]) -> list[Mutation]:
        keys = ["s" + each.row_key[1:] for each in group]
        draft = Draft(locate(), group, keys)
        for key, each in zip(keys, group, strict=True):
            record, old = _record(draft.rows.get(key)), draft.stored(each.row_key)
            if record and record.fingerprint == seeds[key].fingerprint:
                continue
            # Version 0.1 recorded that it had seeded an item, but not with what. If the item has been
            # written or deleted since, the seed is taken to be unchanged.
            first_version = key in draft.rows and not record
            wanted = bool(record) or (_written_once(old) if first_version else not old)
            if wanted:
                draft.apply(each)
            revision = each.item.revision() if wanted and each.item else None
            draft.set(key, _SeedRecord(seeds[key].fingerprint, revision))
        return draft.finish()

    def withdraw(keys: list[str]) -> list[Mutation]:
        draft = Draft(locate(), also=[*keys, *("i" + key[1:] for key in keys)])
        for key in keys:
            if record := _record(draft.rows.get(key)):
                draft.remove(key)
                if (item := draft.stored("i" + key[1:])) and item.revision() == record.revision:
                    draft.delete("i" + key[1:])
        return draft.finish()

    if not seeds:
        return
    items = locate()
    given = {row.key: record.fingerprint for row in items.under("s/") if (record := _record(row))}
    now = items.clock.now()
    new = (_write(seed, index, now) for key, seed in seeds.items() if given.get(key) != seed.fingerprint)
    for group in commit_groups(new):
        transact(items.database, partial(write, group), "one memory")
    for keys in pages(given.keys() - seeds.keys()):
        transact(items.database, partial(withdraw, keys), "one memory")


def copy_seed_records(source: Items, target: Items) -> None:
    for rows in pages(rows_in(source.database, [KeyRange.under(source.part, "s/")])):
        draft = Draft(target, also=[row.key for row in rows])
        for row in rows:
            if row.key not in draft.rows:
                draft.set(row.key, _record(row))
        if mutations := draft.finish():
            target.database.commit(mutations)


def _written_once(item: StoredItem | None) -> bool:
    """A clock that moves in coarse ticks can give two writes one time, so its times prove nothing."""
    return item is not None and item.created == item.updated and item.created % _COARSE_TICK_SECONDS != 0


def _record(row: Row | None) -> _SeedRecord | None:
    return unpack(row.value, _SeedRecord | None) if row else None  # type: ignore[arg-type]


def _write(seed: Seed, index: SemanticIndex | None, now: float) -> ItemWrite:
    """The seed's store has embedded it already, and the paths of its vectors show what `index=` was."""
    item, vectors = seed.item, seed.vectors
    if index is None or vectors is None:
        return ItemWrite.of(item.namespace, item.key, item.value, now)
    paths = {re.sub(r"\.\d+$", "", path) for path in vectors}  # a path with several texts numbers them
    usual = {path for path in index.paths if index.texts(item.value, [path])}
    write = ItemWrite.of(item.namespace, item.key, item.value, now, None if paths == usual else sorted(paths))
    assert write.item
    return write._replace(vectors=pack(index.record(write.item, list(vectors.values()))))

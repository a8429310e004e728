"""Which memory each graph with a store of its own has.

A store object has no name that outlasts its process, so the database records each graph's memory. Graphs
that hold the same object are given the same one, and a process that has only some of them finds it there.

    g/<graph>   the graph's memory, and the memories that it has yet to be filled from

When a deploy joins or parts graphs, they get a new memory that is filled from the old. A graph's first
memory is filled with what version 0.1 stored, which kept every graph's items in the shared memory.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial

from msgspec import Struct

from onceward.state.memory.items import SHARED, Draft, Items, ItemWrite, StoredItem, commit_groups, pages
from onceward.state.memory.seeds import copy_seed_records
from onceward.storage.envelope import pack, unpack
from onceward.storage.keys import digest
from onceward.storage.layout import MEMORY_OWNERS, own_memory_part
from onceward.storage.ports import (
    Backend,
    Check,
    Conflict,
    Delete,
    Insert,
    KeyRange,
    Mutation,
    Row,
    Swap,
    new_version,
)
from onceward.storage.transactions import attempts, transact


class _Owned(Struct, array_like=True):
    part: str
    sources: list[str]


def assign(backend: Backend, graphs: Collection[str], others: Collection[str], seen: Collection[str]) -> None:
    """Give `graphs`, which hold one store object, a memory that none of `others` has.

    `seen` are the memories that this process has given the same object before, under any name.
    """

    def plan() -> list[Mutation]:
        rows, owned = _read(backend)
        mine, theirs = set(map(_key, graphs)), set(map(_key, others))
        parts = {each.part for key, each in owned.items() if key in mine or each.part in seen}
        taken = {each.part for key, each in owned.items() if key in theirs}
        kept = [each for each in owned.values() if each.part in parts]
        if len(parts) == 1 and not parts & taken:
            memory, moving = kept[0], mine - owned.keys()
        else:
            sources = {source for each in kept for source in (each.part, *each.sources)} or {SHARED}
            memory = _Owned(own_memory_part(os.urandom(8).hex()), sorted(sources))
            # Graphs that this process lacks go along with those that they shared a memory with.
            moving = mine | {key for key, each in owned.items() if each.part in parts - taken}
        checks = [
            Check(*rows[key][:2], rows[key].version) for key in owned.keys() - moving if owned[key] in kept
        ]
        return [*checks, *(_write(rows, key, memory) for key in moving)] if moving else []

    transact(backend.store, plan, "the owners of memories")


def locate(backend: Backend, graph: str) -> Items:
    """The graph's memory, once it is filled. A write to it conflicts if the graph has been given another."""
    for _ in attempts("the owners of memories"):
        (row,) = backend.store.read([KeyRange(MEMORY_OWNERS, _key(graph))])
        owned = unpack(row.value, _Owned)
        items = Items(backend.store, backend.clock, owned.part, [Check(row.part, row.key, row.version)])
        if not owned.sources:
            break
        # Any process may fill it, and go on after one that died. The first to finish changes the row,
        # so a slower one cannot bring back an item that has been deleted since.
        with suppress(Conflict):
            for source in owned.sources:
                _fill(items, items._replace(part=source, guards=()))
            _mark_filled(backend, owned)
    return items


def _fill(target: Items, source: Items) -> None:
    for group in commit_groups(_contents(source)):
        draft = Draft(target, group)
        for write in group:
            present = draft.stored(write.row_key)
            if write.item and not (present and present.updated >= write.item.updated):
                draft.apply(write)
        if mutations := draft.finish():
            target.database.commit(mutations)
    copy_seed_records(source, target)


def _contents(source: Items) -> Iterator[ItemWrite]:
    for keys in pages(source.keys_in_order((), 1000)):
        found = source.get(keys)
        if source.part == SHARED:
            # What has been written there since the upgrade belongs to the graphs with no store.
            earlier = source.rows("p" + key[1:] for key, item in found.items() if not item.from_first_version)
            found = {key: item for key, item in found.items() if item.from_first_version}
            found |= {"i" + key[1:]: unpack(row.value, StoredItem) for key, row in earlier.items()}
        vectors = {} if source.part == SHARED else source.rows("v/" + item.order for item in found.values())
        for item in (found[key] for key in keys if key in found):
            row = vectors.get("v/" + item.order)
            yield ItemWrite(*item.namespace_and_key(), item, row.value if row else None)


def _mark_filled(backend: Backend, memory: _Owned) -> None:
    rows, owned = _read(backend)
    if filled := [key for key, each in owned.items() if each == memory]:
        needed = {part for each in owned.values() if each != memory for part in (each.part, *each.sources)}
        unused = set(memory.sources) - needed - {SHARED}
        backend.store.commit(
            [*map(partial(_write, rows, memory=_Owned(memory.part, [])), filled)]
            + [Delete(KeyRange.under(part)) for part in unused]
        )


def _read(backend: Backend) -> tuple[dict[str, Row], dict[str, _Owned]]:
    rows = {row.key: row for row in backend.store.read([KeyRange.under(MEMORY_OWNERS, "g/")])}
    return rows, {key: unpack(row.value, _Owned) for key, row in rows.items()}


def _write(rows: dict[str, Row], key: str, memory: _Owned) -> Mutation:
    row = Row(MEMORY_OWNERS, key, pack(memory), new_version())
    return Swap(row, rows[key].version) if key in rows else Insert(row)


def _key(graph: str) -> str:
    return "g/" + digest(graph)

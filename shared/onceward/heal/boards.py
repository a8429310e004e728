"""A board holds values that expire. On it workers share breakers, learned repairs and cached replies.

It is only advice: losing it loses no guarantee. These two boards need no server of their own.
"""

import threading
from collections.abc import Container, Sequence
from itertools import count

from onceward.storage.layout import BOARD_LANE, board_part
from onceward.storage.ports import (
    Clock,
    Delete,
    Insert,
    KeyRange,
    Mutation,
    Row,
    Store,
    Swap,
    new_version,
)
from onceward.storage.services import Write
from onceward.storage.transactions import transact
from onceward.util.sized_cache import SizedCache

_PURGE_EVERY = 100
_IN_MEMORY_BYTES = 16 * 2**20


class StoreBoard:
    """On the runtime's own store. A row's rank is the millisecond at which it expires."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store, self._clock = store, clock
        self._commits = count()

    def get(self, keys: Sequence[str]) -> list[bytes]:
        rows = self._rows(keys)
        return [self._live(rows.get(key)) for key in keys]

    def write(self, writes: Sequence[Write]) -> list[bytes]:
        found: list[bytes] = []

        def plan() -> list[Mutation]:
            rows = self._rows([write.key for write in writes])
            found[:] = [self._live(rows.get(write.key)) for write in writes]
            mutations = [
                self._mutation(write, rows.get(write.key))
                for write, value in zip(writes, found, strict=True)
                if write.was in (None, value) and (write.value or value)
            ]
            return mutations and [*mutations, *self._expired(rows)]

        transact(self._store, plan, "one key of the board")
        return found

    def items(self, prefix: str) -> dict[str, bytes]:
        # Keys of one kind share a part, so that they can be listed.
        rows = self._store.read([KeyRange.under(board_part(prefix), prefix)])
        return {row.key: value for row in rows if (value := self._live(row))}

    def _rows(self, keys: Sequence[str]) -> dict[str, Row]:
        return {row.key: row for row in self._store.read([KeyRange(board_part(key), key) for key in keys])}

    def _live(self, row: Row | None) -> bytes:
        return row.value if row and row.rank > self._clock.now() * 1000 else b""

    def _mutation(self, write: Write, old: Row | None) -> Mutation:
        expires = int((self._clock.now() + write.seconds) * 1000)
        row = Row(board_part(write.key), write.key, write.value, new_version(), BOARD_LANE, expires)
        return Swap(row, old.version) if old else Insert(row)

    def _expired(self, spared: Container[str]) -> list[Mutation]:
        """Deleting a row that was just renewed only loses advice."""
        if next(self._commits) % _PURGE_EVERY:
            return []
        entries = self._store.scan([BOARD_LANE], limit=4 * _PURGE_EVERY, up_to=int(self._clock.now() * 1000))
        return [Delete(KeyRange(entry.part, entry.key)) for entry in entries if entry.key not in spared]


class MemoryBoard:
    """One process's own, for while the shared one is away."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.RLock()
        self._values = SizedCache[str, tuple[bytes, float]](_IN_MEMORY_BYTES)

    def get(self, keys: Sequence[str]) -> list[bytes]:
        now = self._clock.now()
        with self._lock:
            entries = [self._values.get(key) or (b"", 0) for key in keys]
        return [value if expires > now else b"" for value, expires in entries]

    def write(self, writes: Sequence[Write]) -> list[bytes]:
        with self._lock:
            found = self.get([write.key for write in writes])
            for (key, value, seconds, was), before in zip(writes, found, strict=True):
                if was not in (None, before):
                    continue
                if value:
                    self._values.put(key, (value, self._clock.now() + seconds), len(key) + len(value))
                else:
                    self._values.pop(key)
        return found

    def items(self, prefix: str) -> dict[str, bytes]:
        now, entries = self._clock.now(), sorted(self._values.items())
        return {key: value for key, (value, expires) in entries if key.startswith(prefix) and expires > now}

"""The board: where workers share advice that expires. Losing it loses no guarantee."""

import threading
from collections.abc import Container, Sequence
from itertools import count
from typing import NamedTuple, Protocol

from onceward.storage.ports import (
    Clock,
    Conflict,
    Delete,
    Insert,
    KeyRange,
    Mutation,
    Row,
    Store,
    Swap,
    Unavailable,
    new_version,
)

_PART = "h/"
_LANE = "healing"
_PURGE_EVERY = 100
_TRIES = 50
_IN_MEMORY_BYTES = 16 * 2**20


class Write(NamedTuple):
    """Empty bytes stand for "no value". With `was`, the write applies only if that is the value now."""

    key: str
    value: bytes = b""
    seconds: float = 0
    was: bytes | None = None


class Board(Protocol):
    """Each call is one round trip, or raises `Unavailable`."""

    def get(self, keys: Sequence[str]) -> list[bytes]: ...

    def write(self, writes: Sequence[Write]) -> list[bytes]:
        """Apply each whose condition holds. Returns what each conditional one found."""

    def items(self, prefix: str) -> dict[str, bytes]:
        """The prefix holds the key's first slash."""


class StoreBoard:
    """On the runtime's own store. A row's rank is the millisecond at which it expires."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store, self._clock = store, clock
        self._commits = count()

    def get(self, keys: Sequence[str]) -> list[bytes]:
        rows = self._rows(keys)
        return [self._live(rows.get(key)) for key in keys]

    def write(self, writes: Sequence[Write]) -> list[bytes]:
        for _ in range(_TRIES):
            rows = self._rows([write.key for write in writes])
            found = [self._live(rows.get(write.key)) for write in writes]
            mutations = [
                self._mutation(write, rows.get(write.key))
                for write, value in zip(writes, found, strict=True)
                if write.was in (None, value) and (write.value or value)
            ]
            try:
                if mutations:
                    self._store.commit([*mutations, *self._expired(rows)])
            except Conflict:
                continue
            return found
        raise Unavailable("too many workers are writing one key")

    def items(self, prefix: str) -> dict[str, bytes]:
        # Keys of one kind share a part, so that they can be listed.
        rows = self._store.read([KeyRange.under(_part(prefix), prefix)])
        return {row.key: value for row in rows if (value := self._live(row))}

    def _rows(self, keys: Sequence[str]) -> dict[str, Row]:
        return {row.key: row for row in self._store.read([KeyRange(_part(key), key) for key in keys])}

    def _live(self, row: Row | None) -> bytes:
        return row.value if row and row.rank > self._clock.now() * 1000 else b""

    def _mutation(self, write: Write, old: Row | None) -> Mutation:
        expires = int((self._clock.now() + write.seconds) * 1000)
        row = Row(_part(write.key), write.key, write.value, new_version(), _LANE, expires)
        return Swap(row, old.version) if old else Insert(row)

    def _expired(self, spared: Container[str]) -> list[Mutation]:
        """Deleting a row that was just renewed only loses advice."""
        if next(self._commits) % _PURGE_EVERY:
            return []
        entries = self._store.scan([_LANE], limit=4 * _PURGE_EVERY, up_to=int(self._clock.now() * 1000))
        return [Delete(KeyRange(entry.part, entry.key)) for entry in entries if entry.key not in spared]


def _part(key: str) -> str:
    return _PART + key.partition("/")[0]


class MemoryBoard:
    """One process's own, for while the shared one is away."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.RLock()
        self._values: dict[str, tuple[bytes, float]] = {}
        self._bytes = 0

    def get(self, keys: Sequence[str]) -> list[bytes]:
        now = self._clock.now()
        with self._lock:
            entries = [self._values.get(key, (b"", 0)) for key in keys]
        return [value if expires > now else b"" for value, expires in entries]

    def write(self, writes: Sequence[Write]) -> list[bytes]:
        with self._lock:
            found = self.get([write.key for write in writes])
            for write, value in zip(writes, found, strict=True):
                if write.was in (None, value):
                    self._drop(write.key)
                    if write.value:
                        self._values[write.key] = write.value, self._clock.now() + write.seconds
                        self._bytes += len(write.key) + len(write.value)
            while self._bytes > _IN_MEMORY_BYTES:
                self._drop(next(iter(self._values)))
        return found

    def items(self, prefix: str) -> dict[str, bytes]:
        with self._lock:
            keys = sorted(key for key in self._values if key.startswith(prefix))
        return {key: value for key, value in zip(keys, self.get(keys), strict=True) if value}

    def _drop(self, key: str) -> None:
        if entry := self._values.pop(key, None):
            self._bytes -= len(key) + len(entry[0])

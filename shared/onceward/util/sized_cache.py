"""A cache that is bounded by the size of what it holds."""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class SizedCache(Generic[K, V]):
    """Drops the least recently used values once their sizes add up to more than `limit`. Safe for threads.

    The newest value is always kept, even if it alone is over the limit: the largest state is the one
    that costs most to read again.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._entries = LRUCache[K, tuple[V, int]](limit, getsizeof=lambda entry: entry[1])

    def get(self, key: K) -> V | None:
        with self._lock:
            entry = self._entries.get(key)
        return entry[0] if entry else None

    def put(self, key: K, value: V, size: int) -> None:
        with self._lock:
            self._entries.pop(key, None)  # or room would be made for both the old value and the new
            self._entries[key] = value, min(size, self._limit)

    def pop(self, key: K) -> V | None:
        with self._lock:
            entry = self._entries.pop(key, None)
        return entry[0] if entry else None

    def items(self) -> list[tuple[K, V]]:
        with self._lock:
            return [(key, self._entries[key][0]) for key in list(self._entries)]

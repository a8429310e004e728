"""A healing call's way to the board, where workers share advice. It never fails the call."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
from zstandard import ZstdError

from onceward.backends.connect import connect, services, settings_of
from onceward.errors import OncewardError
from onceward.heal.boards import MemoryBoard, StoreBoard
from onceward.heal.cache_backup import CacheBackup
from onceward.settings import Settings
from onceward.storage.envelope import pack, unpack
from onceward.storage.ports import Backend, Clock, Store, Unavailable
from onceward.storage.services import Board, Services, Write

T = TypeVar("T")

logger = logging.getLogger("onceward.healing")

_RECHECK_SECONDS = 1.0
_TRIES = 50


def load(value: bytes, shape: type[T]) -> T | None:
    """Advice that cannot be read is as good as none."""
    try:
        return unpack(value, shape) if value else None
    except (OncewardError, msgspec.DecodeError, ZstdError):
        return None


class BoardClient:
    """While the shared board is away, it uses one in this process's memory."""

    def __init__(self, services: Services, store: Store | None, clock: Clock) -> None:
        assert services.settings is not None
        self._tree = services.settings
        self.settings, self.retry_seconds = self._tree.healing, self._tree.retry_seconds
        self.clock = clock
        self.backup = CacheBackup(services.cache_backup) if services.cache_backup else None
        self._store, self._board = store, services.board
        self._on_store = services.board is None
        self._own = MemoryBoard(clock)
        self._away = False
        self._recheck_at = 0.0

    @property
    def direct(self) -> Board:
        """The shared board itself, which raises when it is away. An operator wants to know."""
        if self._board is None:
            self._board = StoreBoard(self._store or connect(self._tree).store, self.clock)
        return self._board

    def get(self, keys: Sequence[str]) -> list[bytes]:
        return self._ask(lambda board: board.get(keys))

    def write(self, writes: Sequence[Write]) -> list[bytes]:
        return self._ask(lambda board: board.write(writes))

    def update(
        self,
        key: str,
        shape: type[T],
        change: Callable[[T | None], tuple[T | None, float]],
        seen: bytes,
        also: Sequence[Write] = (),
    ) -> tuple[T | None, T | None]:
        """Compare and swap, starting from what was `seen`. Returns the record before and after.

        `change` gives the new record and its lifetime. `also` shares the first round trip.
        """
        for attempt in range(_TRIES):
            before = load(seen, shape)
            after, seconds = change(before)
            if attempt and after == before:
                return before, after
            found = self.write([Write(key, b"" if after is None else pack(after), seconds, seen), *also])[0]
            if found == seen:
                return before, after
            seen, also = found, ()
        return before, before

    def _ask(self, question: Callable[[Board], T]) -> T:
        if not self._away:
            try:
                return question(self.direct)
            except (Unavailable, OncewardError) as error:
                if time.monotonic() >= self._recheck_at:
                    logger.warning("healing goes on with this process's own state: %s", error)
                self._away = not self._on_store
                self._recheck_at = time.monotonic() + (_RECHECK_SECONDS if self._away else 60)
        elif time.monotonic() >= self._recheck_at:
            # Off the caller's thread, so that no second call waits for a frozen server.
            self._recheck_at = time.monotonic() + _RECHECK_SECONDS + self.settings.redis_timeout_seconds
            threading.Thread(target=self._recheck, name="onceward-redis", daemon=True).start()
        return question(self._own)

    def _recheck(self) -> None:
        try:
            self.direct.write([Write("ping/", b"1", 1)])  # a full or read-only server still answers reads
        except (Unavailable, OncewardError):
            return
        self._away, self._recheck_at = False, 0
        logger.info("Redis is back")


_VARIABLES = [name for name, path in Settings.variables() if len(path) == 1 or path[0] == "healing"]
_CLOCK = Clock()
_making = threading.Lock()


def board_for(backend: Backend | None = None) -> BoardClient:
    """The client of a run's back end. A call outside any run gets the one that the environment describes.

    Clients are kept, as reading settings and connecting cost more than a call.
    """
    with _making:
        store: Any = backend.store if backend else None  # typed loosely, since a port need not be hashable
        clock = backend.clock if backend else _CLOCK
        if backend and backend.services.settings:
            return _client(backend.services, store, clock)
        return _client(_services_of(tuple(map(os.environ.get, _VARIABLES))), store, clock)


_client = lru_cache(16)(BoardClient)


@lru_cache(16)
def _services_of(environment: object) -> Services:
    """The argument is only the cache's key."""
    return services(settings_of(None))

"""Healing's settings, and its way to the board: one that never fails a call."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
from pydantic import Field, SecretStr
from zstandard import ZstdError

from onceward.backends.connect import connect
from onceward.errors import OncewardError
from onceward.heal.cache_backup import Snapshot
from onceward.heal.shared_state import Board, MemoryBoard, StoreBoard, Write
from onceward.settings import PositiveSeconds, Section, Settings
from onceward.storage.envelope import pack, unpack
from onceward.storage.ports import Backend, Clock, Store, Unavailable

T = TypeVar("T")

logger = logging.getLogger("onceward.healing")

_RECHECK_SECONDS = 1.0
_TRIES = 50


class HealingSettings(Section):
    redis_url: SecretStr | None = None
    """Unset, workers share their advice through the store."""
    redis_password: SecretStr | None = None
    redis_ca: str | None = None
    """The certificates to trust for rediss://, as PEM text or a path."""
    redis_timeout_seconds: PositiveSeconds = 0.25
    cache_bucket: str | None = None
    breaker_failures: int = Field(5, ge=1, le=1000)
    breaker_open_seconds: PositiveSeconds = 60
    breaker_probe_seconds: PositiveSeconds = 10
    breaker_idle_seconds: PositiveSeconds = 300
    breaker_patience_seconds: PositiveSeconds = 3600
    """How long a run waits for a source to come back."""
    learned_seconds: PositiveSeconds = 86400
    critic_timeout_seconds: PositiveSeconds = 10
    critic_calls_per_hour: int = Field(60, ge=0)


def load(value: bytes, shape: type[T]) -> T | None:
    """Advice that cannot be read is as good as none."""
    try:
        return unpack(value, shape) if value else None
    except (OncewardError, msgspec.DecodeError, ZstdError):
        return None


class Shared:
    def __init__(self, store: Store | None, clock: Clock) -> None:
        self.settings = settings = HealingSettings.load()
        self.retry_seconds = Settings.load().retry_seconds
        self.clock = clock
        self.snapshot = Snapshot(settings.cache_bucket) if settings.cache_bucket else None
        self._store = store
        self._board = self._redis()
        self._own = MemoryBoard(clock)
        self._away = False
        self._recheck_at = 0.0

    @property
    def board(self) -> Board:
        """Raises when it is away, as an operator wants."""
        if self._board is None:
            self._board = StoreBoard(self._store or connect(Settings.load()).store, self.clock)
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

    def _redis(self) -> Board | None:
        settings = self.settings
        if settings.redis_url is None:
            return None
        from onceward.backends.redis import RedisBoard

        return RedisBoard(
            settings.redis_url.get_secret_value(),
            password=settings.redis_password.get_secret_value() if settings.redis_password else None,
            ca=settings.redis_ca,
            timeout=settings.redis_timeout_seconds,
        )

    def _ask(self, question: Callable[[Board], T]) -> T:
        if not self._away:
            try:
                return question(self.board)
            except (Unavailable, OncewardError) as error:
                if time.monotonic() >= self._recheck_at:
                    logger.warning("healing goes on with this process's own state: %s", error)
                self._away = self.settings.redis_url is not None
                self._recheck_at = time.monotonic() + (_RECHECK_SECONDS if self._away else 60)
        elif time.monotonic() >= self._recheck_at:
            # Off the caller's thread, so that no second call waits for a frozen server.
            self._recheck_at = time.monotonic() + _RECHECK_SECONDS + self.settings.redis_timeout_seconds
            threading.Thread(target=self._recheck, name="onceward-redis", daemon=True).start()
        return question(self._own)

    def _recheck(self) -> None:
        try:
            self.board.write([Write("ping/", b"1", 1)])  # a full or read-only server still answers reads
        except Unavailable:
            return
        self._away, self._recheck_at = False, 0
        logger.info("Redis is back")


_VARIABLES = [
    f"ONCEWARD_{name.upper()}"
    for name in (*HealingSettings.model_fields, "home", "spanner_database", "retry_seconds")
]
_CLOCK = Clock()
_making = threading.Lock()


def shared(backend: Backend | None = None) -> Shared:
    """One per back end and environment, as reading settings and connecting cost more than a call."""
    environment = tuple(map(os.environ.get, _VARIABLES))
    with _making:
        store: Any = backend.store if backend else None
        return _shared(environment, store, backend.clock if backend else _CLOCK)


@lru_cache(16)
def _shared(environment: object, store: Store | None, clock: Clock) -> Shared:
    return Shared(store, clock)

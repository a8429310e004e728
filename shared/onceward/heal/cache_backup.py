"""The cache's copy in Cloud Storage, for when Redis has lost an entry. No call waits for a write."""

import logging
import threading
import time
from functools import cached_property
from typing import TYPE_CHECKING

from onceward.storage.ports import Unavailable

if TYPE_CHECKING:
    from onceward.backends.google.storage import Bucket

logger = logging.getLogger("onceward.healing")

_WAITING_BYTES = 16 * 2**20
_WAITING_ENTRIES = 200  # an exit waits for these
_REST_SECONDS = 30
_PASS_SECONDS = 1.0  # Cloud Storage takes one write a second to each name


class Snapshot:
    def __init__(self, bucket: str) -> None:
        self._name = bucket
        self._lock = threading.Lock()
        self._waiting: dict[str, bytes] = {}
        self._bytes = 0
        self._writer: threading.Thread | None = None
        self._rest_until = 0.0

    @cached_property
    def _bucket(self) -> "Bucket":
        from onceward.backends.google.storage import Bucket

        return Bucket(self._name)

    def read(self, key: str) -> bytes:
        try:
            return b"" if self._resting() else self._bucket.read(key)
        except Unavailable as error:
            self._rest(error)
            return b""

    def write(self, key: str, value: bytes) -> None:
        with self._lock:
            if self._resting() or self._bytes > _WAITING_BYTES or len(self._waiting) >= _WAITING_ENTRIES:
                return
            self._bytes += len(value) - len(self._waiting.get(key, b""))
            self._waiting[key] = value
            if not (self._writer and self._writer.is_alive()):
                self._writer = threading.Thread(target=self._drain, name="onceward-snapshot", daemon=False)
                self._writer.start()

    def _drain(self) -> None:
        while True:
            with self._lock:
                batch, self._waiting, self._bytes = self._waiting, {}, 0
                if not batch:
                    self._writer = None
                    return
            try:
                for key, value in batch.items():
                    self._bucket.write(key, value)
            except Unavailable as error:
                self._rest(error)
            time.sleep(_PASS_SECONDS)

    def _resting(self) -> bool:
        return time.monotonic() < self._rest_until

    def _rest(self, error: Unavailable) -> None:
        logger.warning("the cache goes without its snapshot for %d s: %s", _REST_SECONDS, error)
        self._rest_until = time.monotonic() + _REST_SECONDS

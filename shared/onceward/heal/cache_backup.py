"""The cache's copy in Cloud Storage, for when Redis has lost an entry. No call waits for a write."""

import logging
import threading
import time

from onceward.storage.ports import Unavailable
from onceward.storage.services import Blobs

logger = logging.getLogger("onceward.healing")

_WAITING_BYTES = 16 * 2**20
_WAITING_ENTRIES = 200  # an exit waits for these
_PAUSE_SECONDS = 30
_PASS_SECONDS = 1.0  # Cloud Storage takes one write a second to each name


class CacheBackup:
    def __init__(self, bucket: Blobs) -> None:
        self._bucket = bucket
        self._lock = threading.Lock()
        self._waiting: dict[str, bytes] = {}
        self._bytes = 0
        self._writer: threading.Thread | None = None
        self._paused_until = 0.0

    def read(self, key: str) -> bytes:
        try:
            return b"" if self._paused() else self._bucket.read(key)
        except Unavailable as error:
            self._pause(error)
            return b""

    def write(self, key: str, value: bytes) -> None:
        with self._lock:
            if self._paused() or self._bytes > _WAITING_BYTES or len(self._waiting) >= _WAITING_ENTRIES:
                return
            self._bytes += len(value) - len(self._waiting.get(key, b""))
            self._waiting[key] = value
            if not (self._writer and self._writer.is_alive()):
                self._writer = threading.Thread(
                    target=self._drain, name="onceward-cache-backup", daemon=False
                )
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
                self._pause(error)
            time.sleep(_PASS_SECONDS)

    def _paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def _pause(self, error: Unavailable) -> None:
        logger.warning("the cache goes without its backup for %d s: %s", _PAUSE_SECONDS, error)
        self._paused_until = time.monotonic() + _PAUSE_SECONDS

"""Small objects in a Cloud Storage bucket, with short timeouts and no retries."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from google.api_core.exceptions import GoogleAPIError, NotFound
from google.auth.exceptions import GoogleAuthError

from onceward.storage.ports import Unavailable

_TIMEOUT = 2.0


class Bucket:
    def __init__(self, name: str) -> None:
        self.name = name
        self._buckets: dict[int, Any] = {}  # by process: a connection must not cross a fork

    def read(self, name: str) -> bytes:
        """Empty if there is no such object."""
        with self._bucket() as bucket:
            try:
                return bytes(bucket.blob(name).download_as_bytes(timeout=_TIMEOUT, retry=None))
            except NotFound:
                return b""

    def write(self, name: str, data: bytes) -> None:
        with self._bucket() as bucket:
            bucket.blob(name).upload_from_string(
                data, "application/octet-stream", timeout=_TIMEOUT, retry=None
            )

    @contextmanager
    def _bucket(self) -> Iterator[Any]:
        storage = import_module("google.cloud.storage")
        try:
            if os.getpid() not in self._buckets:
                emulated = os.environ.get("STORAGE_EMULATOR_HOST")
                client = (
                    storage.Client.create_anonymous_client() if emulated else storage.Client(project=None)
                )
                self._buckets[os.getpid()] = client.bucket(self.name)
            yield self._buckets[os.getpid()]
        except (GoogleAPIError, GoogleAuthError, OSError, storage.exceptions.DataCorruption) as error:
            raise Unavailable(f"bucket {self.name}: {type(error).__name__}") from error

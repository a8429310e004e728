"""Small objects in a Cloud Storage bucket, with short timeouts and no retries."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from onceward.storage.ports import Unavailable
from onceward.util.per_process import PerProcess

_TIMEOUT = 2.0


class Bucket:
    def __init__(self, name: str) -> None:
        self.name = name
        self._client = PerProcess(self._connect)

    def read(self, name: str) -> bytes:
        """Empty if there is no such object."""
        from google.api_core.exceptions import NotFound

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
        from google.api_core.exceptions import GoogleAPIError
        from google.auth.exceptions import GoogleAuthError

        storage = import_module("google.cloud.storage")
        try:
            yield self._client()
        except (GoogleAPIError, GoogleAuthError, OSError, storage.exceptions.DataCorruption) as error:
            raise Unavailable(f"bucket {self.name}: {type(error).__name__}") from error

    def _connect(self) -> Any:
        client = import_module("google.cloud.storage").Client
        emulated = os.environ.get("STORAGE_EMULATOR_HOST")
        return (client.create_anonymous_client() if emulated else client(project=None)).bucket(self.name)

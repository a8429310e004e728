"""One collection in Firestore, written a whole document at a time."""

import os
from collections.abc import Mapping
from typing import Any

from onceward.backends.google.grpc import calling, client_on, open_channel
from onceward.util.per_process import PerProcess

_HOST = "firestore.googleapis.com"
_SECONDS = 15


class Collection:
    def __init__(self, database: str, name: str) -> None:
        """`database` is `projects/P/databases/D`."""
        self.database, self.name = database, f"{database}/documents/{name}"
        self._emulator = os.environ.get("FIRESTORE_EMULATOR_HOST")
        self._client = PerProcess(self._connect)

    def put(self, document_id: str, fields: Mapping[str, Any]) -> None:
        from google.cloud.firestore_v1._helpers import encode_dict

        self._commit({"update": {"name": f"{self.name}/{document_id}", "fields": encode_dict(dict(fields))}})

    def delete(self, document_id: str) -> None:
        self._commit({"delete": f"{self.name}/{document_id}"})

    def _commit(self, write: dict[str, Any]) -> None:
        metadata = [("google-cloud-resource-prefix", self.database)]
        metadata += [("authorization", "Bearer owner")] if self._emulator else []
        with calling(self.name):
            self._client().commit(
                database=self.database, writes=[write], retry=None, timeout=_SECONDS, metadata=metadata
            )

    def _connect(self) -> Any:
        from google.cloud.firestore_v1.services.firestore import FirestoreClient

        return client_on(open_channel(_HOST, self._emulator), FirestoreClient)

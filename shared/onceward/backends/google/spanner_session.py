"""Spanner's three calls, as raw protobufs on one multiplexed session.

The client library would cost several times the CPU, and replays a commit whose reply was lost.
"""

import random
import re
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar
from urllib.parse import urlencode

import grpc
from google.cloud.spanner_v1 import types

from onceward.backends.google.grpc import NotSetUp, failure
from onceward.errors import Refused, Unstorable
from onceward.storage.ports import Conflict, Unavailable

T = TypeVar("T")

CommitRequest: Any = types.CommitRequest.pb()
ReadRequest: Any = types.ReadRequest.pb()
QueryRequest: Any = types.ExecuteSqlRequest.pb()
_CreateSessionRequest: Any = types.CreateSessionRequest.pb()

_Code = grpc.StatusCode
_SECONDS = 30
_SLOWEST_BYTES_A_SECOND = 2**20
_SESSION_SECONDS = 7 * 86400  # Spanner ends a multiplexed session after 28 days
_REQUEST_BYTES = 100 * 2**20 - 1024  # values travel as base64, so this carries 75 MiB of them
_READ_TRIES = 3
_TO_LEADER = ("x-goog-spanner-route-to-leader", "true")
# A missing row is NOT_FOUND too. Its message quotes the key, so only the start of the text is trusted.
_NO_SCHEMA = re.compile(r"(Instance|Database|Table|Column|Index) not found|The table \w* does not have a")


class Session:
    def __init__(self, channel: grpc.Channel, database: str, role: str | None = None) -> None:
        self._database = database
        self._role = role
        self._name = ""
        self._renew_at = 0.0
        self._headers: tuple[tuple[str, str], ...] = ()

        def method(kind: Any, name: str, reply: Any) -> Any:
            path = f"/google.spanner.v1.Spanner/{name}"
            return kind(path, lambda request: request.SerializeToString(), reply.pb().FromString)

        self._create = method(channel.unary_unary, "CreateSession", types.Session)
        self._commit = method(channel.unary_unary, "Commit", types.CommitResponse)
        # Streamed, because a unary reply stops at 10 MiB.
        self._read = method(channel.unary_stream, "StreamingRead", types.PartialResultSet)
        self._query = method(channel.unary_stream, "ExecuteStreamingSql", types.PartialResultSet)

    def commit(self, request: Any) -> None:
        request.single_use_transaction.read_write.SetInParent()
        size = request.ByteSize()
        if size > _REQUEST_BYTES:
            raise Unstorable(f"a commit of {size:,} bytes, as sent, is over Spanner's limit of 100 MiB")
        seconds = _SECONDS + size / _SLOWEST_BYTES_A_SECOND

        def send() -> None:
            reply = self._commit(request, timeout=seconds, metadata=(*self._headers, _TO_LEADER))
            # It asks for the same transaction to be committed again, which a single-use one cannot be.
            if reply.HasField("precommit_token"):
                raise Unavailable(f"{self._database}: a commit was answered, but not confirmed")

        self._call(request, send, writes=True)

    def read(self, request: Any) -> list[str | None]:
        """The cells of all rows, one after another. With no transaction given, a read is strong."""
        return self._stream(self._read, request)

    def query(self, request: Any) -> list[str | None]:
        return self._stream(self._query, request)

    def _stream(self, method: Any, request: Any) -> list[str | None]:
        return self._call(request, lambda: _cells(method(request, timeout=_SECONDS, metadata=self._headers)))

    def _call(self, request: Any, send: Callable[[], T], *, writes: bool = False) -> T:
        """Try again only what is known to have written nothing."""
        give_up = time.monotonic() + _SECONDS
        tries = 0
        while True:
            tries += 1
            try:
                request.session = self._current()
                return send()
            except grpc.RpcError as error:
                code, reason = error.code(), error.details() or ""
                if code is _Code.NOT_FOUND and reason.startswith("Session not found"):
                    self._renew_at = 0
                elif _NO_SCHEMA.match(reason):
                    raise NotSetUp(f"{self._database} is not set up: run `onceward migrate`") from None
                elif writes and code in (_Code.ALREADY_EXISTS, _Code.NOT_FOUND):
                    raise Conflict from None
                elif code is _Code.INVALID_ARGUMENT:
                    raise Refused(str(failure(self._database, code, reason))) from None
                elif code is not _Code.ABORTED and (
                    writes or code not in (_Code.UNAVAILABLE, _Code.INTERNAL) or tries >= _READ_TRIES
                ):
                    raise failure(self._database, code, reason) from None
                if time.monotonic() > give_up:
                    raise failure(self._database, code, reason) from None
            time.sleep(random.uniform(0.002, 0.01) * min(tries, 10))

    def _current(self) -> str:
        # Racing threads may each make a session; any of them serves all.
        if time.monotonic() >= self._renew_at:
            request = _CreateSessionRequest(
                database=self._database, session={"multiplexed": True, "creator_role": self._role}
            )
            headers = (*self._routing(database=self._database), _TO_LEADER)
            self._name = self._create(request, timeout=_SECONDS, metadata=headers).name
            self._headers = self._routing(session=self._name)
            self._renew_at = time.monotonic() + _SESSION_SECONDS
        return self._name

    def _routing(self, **resource: str) -> tuple[tuple[str, str], ...]:
        return (
            ("google-cloud-resource-prefix", self._database),
            ("x-goog-request-params", urlencode(resource, safe="/")),
        )


def _cells(replies: Iterable[Any]) -> list[str | None]:
    """Spanner sends integers and bytes as text too, and may cut a cell across replies."""
    cells: list[str | None] = []
    pieces: list[str] = []
    for reply in replies:
        values = [value.string_value if value.HasField("string_value") else None for value in reply.values]
        cut = values.pop() if reply.chunked_value else None
        if pieces and values:
            values[0] = "".join([*pieces, values[0] or ""])
            pieces = []
        if cut is not None:
            pieces.append(cut)
        cells += values
    return cells

"""MessagePack back to values."""

import threading
from typing import Any, NamedTuple

from ormsgpack import unpackb

from onceward.state.codec import forms
from onceward.state.codec.kinds import ATOMS, BUILDERS

_failed = threading.local()


class _Unbuilt(NamedTuple):
    tag: int
    parts: list[Any]


class Unpacker:
    """`table` gives the range in `body` of each repeated part. See repeats.py."""

    def __init__(self, body: bytes | bytearray | memoryview, table: list[list[int]]) -> None:
        self._body, self._table = body, table
        self._patterns: dict[bytes, Any] = {}

    def value(self) -> Any:
        try:
            return unpackb(self._body, ext_hook=self._lift)
        except ValueError as error:
            raise vars(_failed).pop("error", error) from None

    def _lift(self, tag: int, data: bytes) -> Any:
        """The inverse of `lower`, for one extension."""
        try:
            if build := BUILDERS.get(tag):
                return build(*unpackb(data, ext_hook=self._lift))
            return _copy(self._parse(tag, data))
        except Exception as error:
            vars(_failed).setdefault("error", error)  # the unpacker replaces it with one that says nothing
            raise

    def _parse(self, tag: int, data: bytes) -> Any:
        """An extension as a pattern to make copies from."""
        if tag == forms.TEXT:
            return data.decode(errors="surrogatepass")
        if tag == forms.INTEGER:
            return int.from_bytes(data, signed=True)
        if tag != forms.REPEAT:
            return _Unbuilt(tag, unpackb(data, ext_hook=self._parse))
        if data not in self._patterns:
            self._patterns[data] = _Unbuilt(forms.REPEAT, [])  # has no builder, so a part cannot hold itself
            start, length = self._table[int.from_bytes(data)]
            if not 0 <= start < start + length <= len(self._body):
                raise ValueError("a repeated part lies outside the value")
            self._patterns[data] = unpackb(self._body[start : start + length], ext_hook=self._parse)
        return self._patterns[data]


def _copy(pattern: Any) -> Any:
    """Copies share their strings, bytes and numbers, and nothing that a node could change in place."""
    cls = type(pattern)
    if cls is list:
        return [item if type(item) in ATOMS else _copy(item) for item in pattern]
    if cls is dict:
        return {key: item if type(item) in ATOMS else _copy(item) for key, item in pattern.items()}
    if cls is _Unbuilt:
        return BUILDERS[pattern.tag](*_copy(pattern.parts))
    return pattern

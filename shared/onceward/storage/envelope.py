"""How a record becomes a row's value: a format byte, then MessagePack, compressed when that helps."""

import threading
from functools import cache
from typing import Any, TypeVar

import msgspec
import zstandard

from onceward.errors import OncewardError

T = TypeVar("T")

_PLAIN, _COMPRESSED = b"\x01", b"\x02"  # format version 1; a later version takes new bytes
_WORTH_COMPRESSING = 512


class _Contexts(threading.local):
    """Costly to make, and not safe to share between threads."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_zstd = _Contexts()


def pack(record: Any) -> bytes:
    data = msgspec.msgpack.encode(record)
    if len(data) < _WORTH_COMPRESSING:
        return _PLAIN + data
    return _COMPRESSED + _zstd.compressor.compress(data)


def unpack(value: bytes, shape: type[T]) -> T:
    form, data = value[:1], value[1:]
    if form == _COMPRESSED:
        data = _zstd.decompressor.decompress(data)
    elif form != _PLAIN:
        raise OncewardError(f"stored format {form.hex()} is from a newer Onceward: upgrade this worker")
    record: T = _decoder(shape).decode(data)  # type: ignore[arg-type]
    return record


@cache
def _decoder(shape: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(shape)

"""The stored form, in MessagePack: `[1, value]`, or `[2, table, packed value]` if it has repeats."""

import hashlib
from typing import Any

from ormsgpack import packb, unpackb

from onceward.errors import Unstorable
from onceward.state.codec.fingerprints import canonical
from onceward.state.codec.forms import Refusal
from onceward.state.codec.packing import TOO_DEEP, lower, pack
from onceward.state.codec.repeats import Repeats
from onceward.state.codec.unpacking import Unpacker

_PLAIN = packb([1, None])[:-1]
_WITH_REPEATS = packb([2, None, None])[:-2]


def encode(value: Any, *, name: str) -> bytes:
    """Equal bytes for an unchanged value. `name` is the state key, for the error."""
    repeats = Repeats(pack)
    try:
        lowered = lower(value, 0, repeats)
        if not repeats.found:
            return pack([1, lowered], -1)
        body = pack(lowered, 0)
        return packb([2, repeats.table(body), body])
    except (Refusal, RecursionError) as error:
        raise _unstorable(name, "stored", error) from None


def decode(data: bytes | bytearray | memoryview, *, name: str) -> Any:
    try:
        if data[: len(_PLAIN)] == _PLAIN:
            return Unpacker(data, []).value()[1]
        if data[: len(_WITH_REPEATS)] == _WITH_REPEATS:
            _, table, body = unpackb(data)
            return Unpacker(body, table).value()
        raise Refusal("it is damaged, or in a newer Onceward's format")
    except Exception as error:
        raise _unstorable(name, "loaded", error) from None


def fingerprint(value: Any, *, name: str) -> bytes:
    """Sixteen bytes, the same in every process for equal values of the same types, in any dict order."""
    try:
        return hashlib.blake2b(canonical(value, 0), digest_size=16).digest()
    except (Refusal, RecursionError) as error:
        raise _unstorable(name, "stored", error) from None


def _unstorable(name: str, verb: str, error: BaseException) -> Unstorable:
    if isinstance(error, Refusal):
        why = str(error)
    elif isinstance(error, RecursionError):
        why = TOO_DEEP
    else:  # its text may quote the value
        why = f"it is damaged, or does not fit its class any more ({type(error).__name__})"
    return Unstorable(f"{name!r} cannot be {verb}: {why}", cause=f"{name}: {why}", details={"key": name})

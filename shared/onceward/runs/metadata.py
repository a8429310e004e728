"""Users' metadata: what it may hold, when it matches a filter, and the terms that it is indexed by.

A term is the digest of one scalar and the path to it, so it is small whatever the value's size.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from onceward.errors import Refused
from onceward.storage.keys import digest

MAX_BYTES = 16_384
MAX_KEYS = 64
MAX_DEPTH = 32
# A key that holds more scalars is indexed by its name alone, which bounds the rows of one commit.
_TERMS_A_KEY = 8


def as_text(metadata: Mapping[str, Any] | None) -> str:
    from pydantic_core import to_jsonable_python

    try:
        text = json.dumps(dict(metadata or {}), default=to_jsonable_python, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise Refused(f"metadata must be a mapping of JSON data: {error}") from None
    if len(text) > MAX_BYTES:
        raise Refused(f"metadata is over the limit of {MAX_BYTES} bytes")
    return text


def searchable(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """A thread's metadata, or a filter for it, as plain JSON data."""
    plain: dict[str, Any] = json.loads(as_text(metadata))
    if len(plain) > MAX_KEYS:
        raise Refused(f"a thread's metadata is limited to {MAX_KEYS} keys")
    terms(plain)  # refuses what is nested too deeply
    return plain


def contains(value: Any, wanted: Any) -> bool:
    """A mapping must have the wanted keys, a list the wanted items, and each of those likewise."""
    if isinstance(wanted, dict):
        return isinstance(value, dict) and all(
            key in value and contains(value[key], each) for key, each in wanted.items()
        )
    if isinstance(wanted, list):
        return isinstance(value, list) and all(any(contains(item, each) for item in value) for each in wanted)
    return bool(value == wanted) and isinstance(value, bool) == isinstance(wanted, bool)


def terms(metadata: Mapping[str, Any]) -> set[str]:
    """Those that a thread with this metadata is listed under."""
    found: set[str] = set()
    for key, value in metadata.items():
        own = set(_terms(value, key))
        found |= own if len(own) <= _TERMS_A_KEY else {digest(key)}
    return found


def required_terms(wanted: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Metadata that contains `wanted` is listed under one term of each pair."""
    return [(term, digest(key)) for key, value in wanted.items() for term in _terms(value, key)]


def _terms(value: Any, *path: str) -> Iterator[str]:
    if len(path) > MAX_DEPTH:
        raise Refused(f"a thread's metadata is limited to {MAX_DEPTH} levels of nesting")
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _terms(each, *path, f".{key}")
    elif isinstance(value, list):
        for each in value:
            yield from _terms(each, *path, "[]")
    else:
        whole = isinstance(value, float) and value.is_integer()  # 1.0 equals 1
        yield digest(*path, json.dumps(int(value) if whole else value))

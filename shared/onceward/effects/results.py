"""How an effect's result is stored. An HTTP response holds a connection, so it is stored as its parts."""

import sys
from contextlib import suppress
from typing import Any

from onceward.effects.result_copy import copy_of, is_copy, restore_copy
from onceward.errors import Unstorable
from onceward.state.codec import decode, encode

_RESPONSE = "__onceward_response__"
# The body is stored decoded, and a cookie may be a credential. Nothing of the request is kept.
_DROPPED = {"content-encoding", "content-length", "transfer-encoding", "set-cookie"}


def library_of(value: Any) -> str | None:
    """Which HTTP client made this response, or None if it is none."""
    for name in ("httpx", "requests"):
        if isinstance(value, getattr(sys.modules.get(name), "Response", ())):
            return name
    return None


def status_of(value: Any) -> int | None:
    """The status of an HTTP response, whichever client made it. None for anything else."""
    with suppress(Exception):  # an SDK's object may raise anything for a name that it lacks
        if library_of(value) or ("Response" in type(value).__name__ and hasattr(value, "headers")):
            status = getattr(value, "status_code", None) or value.status
            return status if isinstance(status, int) else None
    return None


def store(value: Any, name: str) -> bytes:
    """Whole if it can be, and otherwise as a copy of its data."""
    try:
        return store_whole(value, name)
    except Unstorable:
        return encode(copy_of(value), name=name)


def store_whole(value: Any, name: str) -> bytes:
    if library := library_of(value):
        headers = {key: text for key, text in value.headers.items() if key.lower() not in _DROPPED}
        body = value.read() if library == "httpx" else value.content
        value = {_RESPONSE: library, "status": value.status_code, "headers": headers, "body": body}
    return encode(value, name=name)


def restore(data: bytes, name: str) -> Any:
    value = decode(data, name=name)
    if is_copy(value):
        return restore_copy(value)
    if type(value) is not dict or _RESPONSE not in value:
        return value
    if value[_RESPONSE] == "httpx":
        import httpx

        request = httpx.Request("POST", "")  # `raise_for_status` needs one
        headers = httpx.Headers(value["headers"], encoding="utf-8")
        return httpx.Response(value["status"], headers=headers, content=value["body"], request=request)
    import requests

    response = requests.Response()
    response.status_code, response._content = value["status"], value["body"]
    response.headers.update(value["headers"])
    response.encoding = requests.utils.get_encoding_from_headers(response.headers)
    return response

"""How an effect's result is stored. An HTTP response holds a connection, so it is stored as its parts."""

import sys
from typing import Any

from onceward.state.codec import decode, encode

_RESPONSE = "__onceward_response__"
# The body is stored decoded, and a cookie may be a credential. Nothing of the request is kept.
_DROPPED = {"content-encoding", "content-length", "transfer-encoding", "set-cookie"}
# A receiver gives these before it looks at the key, or while it still works on the first request.
_BEFORE_THE_KEY = {401, 403, 408, 409, 425, 429}


def library_of(value: Any) -> str | None:
    """Which HTTP client made this response, or None if it is none."""
    for name in ("httpx", "requests"):
        if isinstance(value, getattr(sys.modules.get(name), "Response", ())):
            return name
    return None


def says_nothing(value: Any, *, again: bool) -> bool:
    """Whether this is a response that leaves open what became of the call."""
    if library_of(value) is None:
        return False
    return bool(value.status_code >= 500 or (again and value.status_code in _BEFORE_THE_KEY))


def store(value: Any, name: str) -> bytes:
    if library := library_of(value):
        headers = {key: text for key, text in value.headers.items() if key.lower() not in _DROPPED}
        body = value.read() if library == "httpx" else value.content
        value = {_RESPONSE: library, "status": value.status_code, "headers": headers, "body": body}
    return encode(value, name=name)


def restore(data: bytes, name: str) -> Any:
    value = decode(data, name=name)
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

"""Finds secrets by their value, for an error that repeats one with no name in front of it."""

import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from functools import cache, lru_cache
from itertools import islice
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from onceward.util.redaction.names import HIDDEN, holds_secret, is_secret_name
from onceward.util.redaction.patterns import spans

# These bounds keep the time linear in the text, whatever the data holds.
_MOST_SECRETS, _MOST_VISITED, _LONGEST = 500, 20_000, 8192
_SHORTEST = 3
_DISTINCT = 8  # a shorter secret is hidden only where it stands alone
_SHORTEST_IN_ENVIRONMENT = 12
_EXCERPT = r"[^\s…]{0,200}?(?=…|\.\.\.)"
# What else a group of credentials holds. To hide these wherever they appear would only spoil the text.
_DESCRIPTIVE = re.compile(r"(?i)(?:user|name|login|email|type|host|region|scopes?|id|ur[il]|domain)\Z")

_Source = Callable[[], Iterable[str]]
_sources: ContextVar[deque[_Source] | None] = ContextVar("onceward_secrets", default=None)
_outer: ContextVar[tuple[_Source, ...]] = ContextVar("onceward_lasting_secrets", default=())


@contextmanager
def hiding(find: _Source = tuple) -> Iterator[None]:
    """Inside, all redaction hides these values too. `find` is called only once there is text to redact."""
    outer, sources = _outer.set((*_outer.get(), cache(find))), _sources.set(deque(maxlen=_MOST_SECRETS))
    try:
        yield
    finally:
        _sources.reset(sources)
        _outer.reset(outer)


def learn(value: Any) -> None:
    """Hide the secrets in this value until the enclosing `hiding` ends, in whichever thread that is."""
    if (sources := _sources.get()) is not None and (found := secrets_in(value)):
        sources.append(lambda: found)


def secrets_in(
    value: Any, *, shortest: int = 4, also: Callable[[str], object] = lambda name: False
) -> list[str]:
    """The values under secret names, in a `SecretStr`, and in URLs. The shallowest come first.

    `also` says which other names count as secret.
    """
    found: dict[str, None] = {}
    waiting: deque[tuple[str, Any, bool]] = deque([("", value, False)])
    room = _MOST_VISITED
    while waiting and len(found) < _MOST_SECRETS:
        name, item, inside = waiting.popleft()
        with suppress(Exception):  # users' classes do as they please, and an error must still be reported
            if hasattr(type(item), "get_secret_value"):
                name, item, inside = "", item.get_secret_value(), True
            item = item.decode() if isinstance(item, bytes) and len(item) <= _LONGEST else item
            secret = holds_secret(name, item) or bool(also(name))
            secret = secret or (inside and not _DESCRIPTIVE.search(name))
            if isinstance(item, str) or type(item) is int:
                found |= dict.fromkeys(it for it in _parts(str(item), secret) if len(it) >= shortest)
                continue
            members = [(key, each, secret) for key, each in islice(_members(name, item), room)]
            room -= len(members)
            waiting += members
    return list(found)


def _members(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return (
            ("api_key" if (name, key) == ("params", "key") else str(key), it) for key, it in value.items()
        )
    if isinstance(value, list | tuple | set | frozenset):
        if isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[0], str):
            if name.lower() == "auth":  # a key is sent as the user if there is no password
                return [("password", value[1] or value[0])]
            if name.lower().endswith(("headers", "params")):
                return [(value[0], value[1])]
        return ((name, item) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name, None)) for field in fields(value))
    return vars(value).items() if hasattr(type(value), "__pydantic_fields__") else ()


def _parts(text: str, secret: bool) -> Iterator[str]:
    if len(text) > _LONGEST or HIDDEN in text:
        return
    if secret:
        yield text
        if text.count(" ") == 1 and len(credential := text.partition(" ")[2]) >= _DISTINCT:
            yield credential  # without its "Bearer"
    if "://" in text:
        for start, end in spans(text):
            part = text[start:end]
            part = part.partition(":")[2] or part if text.startswith("@", end) else part
            if secret or len(part) >= _DISTINCT or ":" in text[start:end]:
                yield from (part, unquote(part))


def _in_environment() -> Iterator[str]:
    for name in list(os.environ):
        is_secret = is_secret_name(name) or name.endswith("_KEY")
        if is_secret or name.endswith(("_URL", "_URI", "_DSN")):
            yield from _of_variable(os.environ.get(name, ""), is_secret)


@lru_cache(256)
def _of_variable(value: str, is_secret: bool) -> list[str]:
    parts = _parts(value, is_secret and not os.path.exists(value))  # such as PWD, or a key's file
    return [part for part in parts if len(part) >= _SHORTEST_IN_ENVIRONMENT]


@lru_cache(2 * _MOST_SECRETS)
def _spellings(secret: str) -> tuple[str, ...]:
    """As it is, and as a URL, JSON and `repr` write it."""
    raw = secret.encode(errors="backslashreplace")
    written = quote(raw), quote(raw, safe=""), quote_plus(raw), json.dumps(secret)[1:-1], repr(secret)[1:-1]
    return tuple({secret, *written})


class KnownSecrets:
    """Those given, those of the `hiding` around the caller, and those of the environment."""

    def __init__(self, given: Iterable[str]) -> None:
        sources = [*_outer.get(), *reversed(list(_sources.get() or ()))]
        secrets = dict.fromkeys([*_in_environment(), *given, *(it for find in sources for it in find())])
        spelled = {it for secret in islice(secrets, 2 * _MOST_SECRETS) for it in _spellings(secret)}
        usable = (it for it in spelled if len(it) >= _SHORTEST and it not in HIDDEN)
        self._longest_first = sorted(usable, key=lambda it: (-len(it), it))

    def hide(self, text: str) -> str:
        for secret in self._longest_first:
            if secret[:_DISTINCT] in text:
                text = _without(secret, text)
        return text


def _without(secret: str, text: str) -> str:
    if len(secret) < _DISTINCT:
        return re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", HIDDEN, text)
    text = text.replace(secret, HIDDEN)
    if "…" not in text and "..." not in text:
        return text
    excerpts = re.escape(secret[:_DISTINCT]) + _EXCERPT
    return re.sub(excerpts, lambda found: HIDDEN if secret.startswith(found[0]) else found[0], text)

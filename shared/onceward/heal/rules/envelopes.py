"""Finds the record inside a wrapped reply."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from onceward.heal.rules.words import split

_DEEPEST = 8
# A record under one of these is about something other than the present answer.
_ASIDES = {"previous", "prev", "old", "former", "original", "history", "related", "similar", "suggestions"}
_ASIDES |= {"error", "errors", "warnings", "events", "log", "last"}
_ASIDES |= {"request", "input", "query", "echo", "example", "sample", "default", "defaults", "stale"}
_ASIDES |= {"before", "draft", "template", "invalid", "missing", "unavailable", "alternatives"}
_ASIDES |= {"candidate", "candidates", "suggestion", "fallback", "nearest", "closest", "partial", "mock"}
_HARMLESS_PARTICIPLES = ("embedded", "reported", "returned", "matched", "retrieved", "detailed", "observed")

Trail = tuple[tuple[str, dict[str, Any]], ...]
"""The envelopes around a value, outermost first, each with the key that leads inward."""


def is_aside(key: str, ours: Collection[str] = ()) -> bool:
    """A participle, such as `deleted` or `rejected`, says that something became of the record.

    `ours` are the words of the schema's own fields: to one with an `event_id`, `events` is no aside.
    """
    words = split(key)
    if len(words) > 1 and words[-1] in ("request", "events", "log", "template"):  # a `pullRequest` is a thing
        words.pop()
    return any(
        (word in _ASIDES and not (word == "events" and "event" in ours))
        or (word.endswith("ed") and not word.endswith(("eed", *_HARMLESS_PARTICIPLES)))
        for word in words
    )


def search(
    value: Any, is_wanted: Callable[[Any], bool], trail: Trail = (), depth: int = 0
) -> Iterator[tuple[Any, Trail]]:
    if is_wanted(value):
        yield value, trail
    elif isinstance(value, dict) and depth < _DEEPEST:
        for key, item in value.items():
            yield from search(item, is_wanted, (*trail, (key, value)), depth + 1)
    elif isinstance(value, list) and depth < _DEEPEST:
        for item in value:
            yield from search(item, is_wanted, trail, depth + 1)

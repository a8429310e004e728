"""Finds the record inside a wrapped reply, and the error inside one that claims success."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from onceward.heal.rules.words import fold, split
from onceward.util.reading import Unreadable

_DEEPEST = 8
_FLAGS = {"success", "succeeded", "successful", "issuccess", "ok"}
_ERRORS = {"error", "errors", "err", "errorcode", "errcode", "errno", "errormessage", "errormsg", "errmsg"}
_ERRORS |= {"fault", "haserror", "haserrors", "iserror", "errorresponse"}
_STATUSES = {"status", "statuscode", "httpstatus", "result", "resultcode", "responsecode"}
_FAILED = {"error", "fail", "failed", "failure", "notfound"}
_FINE = {"", "0", "200", "ok", "success", "succeeded", "none", "null", "false", "noerror"}
# A record under one of these is about something other than the present answer.
_ASIDES = {"previous", "prev", "old", "former", "original", "history", "related", "similar", "suggestions"}
_ASIDES |= {"error", "errors", "warnings", "events", "log", "last"}
_ASIDES |= {"request", "input", "query", "echo", "example", "sample", "default", "defaults", "stale"}
_ASIDES |= {"before", "draft", "template", "invalid", "missing", "unavailable", "alternatives"}
_ABOUT = {"meta", "header", "responseheader", "responsestatus"}

Trail = tuple[tuple[str, dict[str, Any]], ...]
"""The envelopes around a value, outermost first, each with the key that leads inward."""


def check_success(record: dict[str, Any], declared: Collection[str], *, outermost: bool) -> None:
    """A key that the schema declares is the caller's data, whatever it is called."""
    for key, value in record.items():
        name = fold(key)
        if name in declared:
            continue
        if name in _FLAGS:
            failed = value is not None and str(value).lower() in ("false", "0", "no", "n")
        elif name in _ERRORS:
            failed = _says_something(value)
        elif outermost and name in _ABOUT and isinstance(value, dict):
            check_success(value, (), outermost=True)
            continue
        elif outermost and (name in _STATUSES or (name == "code" and ("message" in record or not declared))):
            text = fold(str(value)) if type(value) in (str, int) else ""
            failed = text in _FAILED or (len(text) == 3 and text.isdigit() and text[0] in "45")
        else:
            continue
        if failed:
            raise Unreadable("error_body", f"the reply reports a failure in {name!r}")


def _says_something(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_says_something, value.values()))
    return bool(value) and not is_fine(value)


def is_fine(value: Any) -> bool:
    return type(value) in (str, int) and (fold(str(value)) in _FINE or not str(value).strip("0"))


def is_own_status(key: str, value: Any) -> bool:
    return fold(key) in _STATUSES and (value is True or is_fine(value))


def is_aside(key: str) -> bool:
    """A participle, such as `deleted` or `rejected`, says that something became of the record."""
    return any(
        word in _ASIDES or (word.endswith("ed") and not word.endswith(("eed", "embedded")))
        for word in split(key)
    )


def search(
    value: Any, is_record: Callable[[dict[str, Any]], bool], trail: Trail = (), depth: int = 0
) -> Iterator[tuple[dict[str, Any], Trail]]:
    if isinstance(value, dict) and is_record(value):
        yield value, trail
    elif isinstance(value, dict) and depth < _DEEPEST:
        for key, item in value.items():
            yield from search(item, is_record, (*trail, (key, value)), depth + 1)
    elif isinstance(value, list) and depth < _DEEPEST:
        for item in value:
            yield from search(item, is_record, trail, depth + 1)

"""What tells one receiver from another: the object of a method, or what a closure or a partial holds.

Traits are a check that is stored beside a call's key. They are never part of it, so a key cannot move
when they do. Each is a digest under its dotted name, such as `self.email`.
"""

import dataclasses
import dis
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from functools import cache, lru_cache, partial
from itertools import islice, pairwise
from numbers import Number
from pathlib import PurePath
from types import CodeType, SimpleNamespace
from typing import Any
from uuid import UUID

from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from pydantic import BaseModel

from onceward.effects.model import digest
from onceward.util.redaction.names import holds_secret

Traits = dict[str, str]

_DEEPEST, _WIDEST = 4, 200
_TEXT = (str, bytes, UUID, PurePath, Enum)
_NUMBERS = (Number, date, time, timedelta, type(None))
# A secret may be rotated between two attempts.
_SECRET_VALUE = re.compile(r"(sk|rk|whsec|xox[a-z]|gh[pos])[-_]|Bearer |SG\.|-----BEGIN")
_URL_SECRETS = re.compile(r"(?<=://)[^/\s@]*@|[?&][\w-]*(key|token|secret|sig)[\w-]*=[^&]*", re.IGNORECASE)
_CLIENT = re.compile(r"(Client|Session|Connection|Pool|Engine|Transport|Mock)$")
_OF_ONE_RUN = re.compile(r"(thread|run|call|request|checkpoint)_(id|ns)$|langgraph_|__pregel|_steps?$")
_IDENTIFIER = re.compile(r"(^|_)(id|pk|no|number)$")


def traits_of(receiver: Any) -> Traits:
    """`receiver` is a function, a bound method, a partial, a tool or a model."""
    return {name: digest(text)[:12] for name, text in _walk(receiver, "", 0, ())}


def injected_traits(function: Any, injected: Mapping[str, Any]) -> Traits:
    """What the function names in the state, config or context that it is given, such as a user id."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or not injected:
        return {}
    read = _Items()
    for name, value in injected.items():
        if hasattr(value, "context") and hasattr(value, "store"):  # a runtime
            parts = {part: getattr(value, part, None) for part in ("context", "state", "config")}
            read |= {f"{name}.{part}": _named_in(each, code) for part, each in parts.items() if each}
        elif not _OF_ONE_RUN.search(name):
            read[name] = _named_in(value, code)
    return {name: mark for name, mark in traits_of(read).items() if not _OF_ONE_RUN.search(name)}


def _named_in(value: Any, code: CodeType) -> Any:
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return _Items(
            (name, getattr(value, name)) for name in code.co_names if name in getattr(value, "__dict__", ())
        )
    return _as_read(value, code) if type(value) is dict or isinstance(value, _TEXT + _NUMBERS) else _Items()


def unchanged(before: Traits, after: Traits) -> Traits:
    """What a call changes, such as a counter, says nothing about whom it was for."""
    return {name: mark for name, mark in before.items() if after.get(name) == mark}


def differences(recorded: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A trait that one side lacks is no difference: a deploy may add a field, and old records have none."""
    return [name for name, mark in recorded.items() if now.get(name, mark) != mark]


def _walk(value: Any, name: str, depth: int, above: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    if isinstance(value, _TEXT + _NUMBERS):
        text = str(value)
        if not (isinstance(value, _TEXT) and _SECRET_VALUE.match(text)):
            yield name, _URL_SECRETS.sub("", text) if "://" in text else text
        return
    if depth > _DEEPEST or id(value) in above:
        return
    members: dict[str, Any] = {}
    with suppress(Exception):  # a proxy may be bound only during a request
        members = _members(value, is_receiver=name in ("", "self"))
    # A wrapper is no step further from the receiver.
    depth += not (inspect.isroutine(value) or isinstance(value, partial))
    for key, member in islice(members.items(), _WIDEST):
        if not holds_secret(key, member):
            yield from _walk(member, f"{name}.{key}".strip("."), depth, (*above, id(value)))


def _members(value: Any, *, is_receiver: bool) -> dict[str, Any]:
    if isinstance(value, _Items):
        return value
    if isinstance(value, partial):
        return {"": value.func, **{str(n): each for n, each in enumerate(value.args)}}
    if inspect.ismethod(value):
        return {"": value.__func__, "self": value.__self__}
    if inspect.isfunction(value):
        return _closure(value)
    if isinstance(value, frozenset):
        value = tuple(sorted(value, key=repr))
    if isinstance(value, tuple):
        names = getattr(value, "_fields", map(str, range(len(value))))
        return {"len": len(value), **dict(zip(names, value, strict=True))}
    if inspect.isclass(value):
        return {"class": value.__qualname__} if is_receiver else {}
    return _attributes(value, is_receiver=is_receiver)


def _closure(function: Any) -> dict[str, Any]:
    if function.__globals__.get("__name__", "").startswith("onceward."):
        return {"": function.__wrapped__} if hasattr(function, "__wrapped__") else {}
    code, held = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a cell that is not assigned yet
            held[name] = cell.cell_contents
    return {name: _as_read(each, code) for name, each in held.items() if name not in _assigned(code)}


def _as_read(value: Any, code: CodeType) -> Any:
    """Of a dict, such as the node's state, the items that this code names, without flags and counters."""
    if type(value) is not dict:
        return value
    names, counts = _constants(code), _stores_items(code)

    def items(mapping: dict[Any, Any], depth: int) -> _Items:
        return _Items(
            (key, items(item, depth + 1) if type(item) is dict and depth < _DEEPEST else item)
            for key in sorted(names.intersection(mapping))
            if not isinstance(item := mapping[key], bool | None)
            and not (counts and isinstance(item, Number) and not _IDENTIFIER.search(key))
        )

    return items(value, 0)


class _Items(dict[str, Any]):
    pass


@lru_cache(maxsize=1024)
def _constants(code: CodeType) -> frozenset[str]:
    inner = (_constants(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(each for each in code.co_consts if isinstance(each, str)).union(*inner)


@lru_cache(maxsize=1024)
def _stores_items(code: CodeType) -> bool:
    return any(step.opname == "STORE_SUBSCR" for step in dis.get_instructions(code))


def _attributes(value: Any, *, is_receiver: bool) -> dict[str, Any]:
    kind = type(value)
    is_record = isinstance(value, BaseModel | SimpleNamespace) or dataclasses.is_dataclass(kind)
    is_client = _CLIENT.search(kind.__name__) or isinstance(value, Runnable)
    if not is_receiver and (is_client or (_is_installed(kind.__module__) and not is_record)):
        return {}
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    held = {name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)}
    held |= getattr(value, "__dict__", {})
    if isinstance(value, BaseTool):  # a deploy may reword its description
        held = {name: member for name, member in held.items() if name not in BaseTool.model_fields}
        return {name: member for name, member in held.items() if name[:1] != "_"}
    if not (is_receiver or is_record):
        # It may be a client of the user's own, whose numbers count its use.
        held = {k: v for k, v in held.items() if not isinstance(v, _NUMBERS) or _IDENTIFIER.search(k)}
    return {"class": kind.__qualname__, **held}


@cache
def _is_installed(module: str) -> bool:
    top = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return top in sys.stdlib_module_names or top == "onceward" or "-packages" in file


def assigned_by(function: Any) -> frozenset[str]:
    """The traits that this method assigns. A crash can come before a call is seen to change them."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return _assigned(code) if code else frozenset()


@lru_cache(maxsize=1024)
def _assigned(code: CodeType) -> frozenset[str]:
    names = set()
    for before, step in pairwise(dis.get_instructions(code)):
        loaded = before.argval[-1] if isinstance(before.argval, tuple) and before.argval else before.argval
        if step.opname == "STORE_DEREF":
            names.add(step.argval)
        elif step.opname == "STORE_ATTR" and (loaded == "self" or before.opname == "SWAP"):  # SWAP is `+=`
            names.add(f"self.{step.argval}")
    return frozenset(names)

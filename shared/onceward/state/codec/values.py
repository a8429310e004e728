"""The fixed list of value types from the standard library and Pydantic."""

import ipaddress
import pathlib
import re
import sys
from array import array
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, UserString, defaultdict, deque
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from time import struct_time
from types import EllipsisType, MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID, SafeUUID
from zoneinfo import ZoneInfo

import pydantic_core

from onceward.state.codec.forms import Refusal


class Value(NamedTuple):
    cls: type
    split: Callable[[Any], Sequence[Any]]
    build: Callable[..., Any]


BY_NAME: dict[str, Value] = {}
NAMES: dict[type, str] = {}


def _add(cls: type, split: Callable[[Any], Sequence[Any]], build: Callable[..., Any] | None = None) -> None:
    BY_NAME[cls.__name__] = Value(cls, split, build or cls)
    NAMES[cls] = cls.__name__


def _text(value: Any) -> Sequence[Any]:
    return (str(value),)


def _attributes(value: Any) -> tuple[dict[str, Any]]:
    return (vars(value),)


def _with(value: Any, attributes: dict[str, Any]) -> Any:
    vars(value).update(attributes)
    return value


def _zone_key(zone: ZoneInfo) -> Sequence[Any]:
    if zone.key is None:
        raise Refusal("a zoneinfo.ZoneInfo that was read from a file has no key to store")
    return (zone.key,)


def _split_array(value: "array[Any]") -> Sequence[Any]:
    return value.typecode, value.tolist()


_add(bytearray, lambda v: (bytes(v),), lambda data: bytearray(memoryview(data)))
_add(complex, lambda v: (v.real, v.imag))
_add(range, lambda v: (v.start, v.stop, v.step))
_add(slice, lambda v: (v.start, v.stop, v.step))
_add(EllipsisType, lambda v: ())
_add(array, _split_array)
_add(Decimal, _text)
_add(Fraction, lambda v: (v.numerator, v.denominator), lambda top, bottom: Fraction(top, bottom))
_add(UUID, lambda v: (v.bytes, v.is_safe.value), lambda data, safe: UUID(bytes=data, is_safe=SafeUUID(safe)))
_add(re.Pattern, lambda v: (v.pattern, v.flags), lambda text, flags: re.compile(text, flags & ~re.DEBUG))

_add(date, lambda v: (v.year, v.month, v.day))
_add(
    time,
    lambda v: (v.fold, v.hour, v.minute, v.second, v.microsecond, v.tzinfo),
    lambda fold, *parts: time(*parts, fold=fold),
)
_add(
    datetime,
    lambda v: (v.fold, v.year, v.month, v.day, v.hour, v.minute, v.second, v.microsecond, v.tzinfo),
    lambda fold, *parts: datetime(*parts, fold=fold),
)
_add(timedelta, lambda v: (v.days, v.seconds, v.microseconds))
_add(timezone, lambda v: v.__getinitargs__())
_add(ZoneInfo, _zone_key)
_add(struct_time, lambda v: (*v, v.tm_zone, v.tm_gmtoff), lambda *parts: struct_time(parts))

_add(deque, lambda v: (list(v), v.maxlen))
_add(OrderedDict, lambda v: (dict(v.items()), vars(v)), lambda items, own: _with(OrderedDict(items), own))
_add(Counter, lambda v: (dict(v), vars(v)), lambda items, own: _with(Counter(items), own))
_add(defaultdict, lambda v: (v.default_factory, dict(v)))
_add(ChainMap, lambda v: v.maps)
_add(MappingProxyType, lambda v: (v.copy(),))
_add(SimpleNamespace, _attributes, lambda own: _with(SimpleNamespace(), own))
_add(UserDict, _attributes, lambda own: _with(UserDict(), own))
_add(UserList, _attributes, lambda own: _with(UserList(), own))
_add(UserString, _attributes, lambda own: _with(UserString(""), own))

for _cls in (
    pathlib.PurePosixPath,
    pathlib.PureWindowsPath,
    pathlib.WindowsPath if sys.platform == "win32" else pathlib.PosixPath,
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
    ipaddress.IPv4Interface,
    ipaddress.IPv6Interface,
):
    _add(_cls, _text)

# Parsing gives a URL with no path a "/", unless it is told not to. One that has the "/" keeps it.
for _url in (pydantic_core.Url, pydantic_core.MultiHostUrl):
    _add(_url, _text, lambda text, cls=_url: cls(text, preserve_empty_path=True))
_add(pydantic_core.TzInfo, lambda v: (v.utcoffset(None).total_seconds(),))


def build(name: str, *parts: Any) -> Any:
    return BY_NAME[name].build(*parts)

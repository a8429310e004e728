"""The stored form: MessagePack, with an extension that holds the parts of each value that it lacks."""

import hashlib
import threading
from collections.abc import Callable
from typing import Any

from ormsgpack import OPT_PASSTHROUGH_BIG_INT, Ext, Fragment, packb, unpackb
from pydantic import BaseModel

from onceward.errors import Unstorable
from onceward.state.codec import failures, forms, objects, values
from onceward.state.codec.forms import Form, Refusal, per_class, title

MAX_DEPTH = 200
"""Levels of nesting. A model or dataclass counts as two."""

_FORMAT = 1
_HEADER = packb([_FORMAT, None])[:-1]
_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})
_TOO_DEEP = f"it contains itself, or is nested more than {MAX_DEPTH} levels deep"


def encode(value: Any, *, name: str) -> bytes:
    """Equal bytes for an unchanged value. `name` is the state key, for the error."""
    try:
        return _pack([_FORMAT, _lower(value, 0)], -1)
    except (Refusal, RecursionError) as error:
        raise _unstorable(name, "stored", error) from None


def decode(data: bytes | bytearray | memoryview, *, name: str) -> Any:
    if data[: len(_HEADER)] != _HEADER:
        raise _unstorable(name, "loaded", Refusal("it is damaged, or in a newer Onceward's format"))
    try:
        return unpackb(data, ext_hook=_lift)[1]
    except ValueError as error:
        raise _unstorable(name, "loaded", vars(_failed).pop("error", error)) from None


def fingerprint(value: Any, *, name: str) -> bytes:
    """Sixteen bytes, the same in every process for equal values of the same types, in any dict order."""
    try:
        return hashlib.blake2b(_canonical(value, 0), digest_size=16).digest()
    except (Refusal, RecursionError) as error:
        raise _unstorable(name, "stored", error) from None


def _unstorable(name: str, verb: str, error: BaseException) -> Unstorable:
    if isinstance(error, Refusal):
        why = str(error)
    elif isinstance(error, RecursionError):
        why = _TOO_DEEP
    else:  # its text may quote the value
        why = f"it is damaged, or does not fit its class any more ({type(error).__name__})"
    return Unstorable(f"{name!r} cannot be {verb}: {why}", cause=f"{name}: {why}", details={"key": name})


@per_class
def _form(cls: type) -> Form:
    if cls in _COLLECTIONS:
        return Form(_COLLECTIONS[cls], list)
    if cls in values.NAMES:
        name = values.NAMES[cls]
        split = values.BY_NAME[name].split
        return Form(forms.VALUE, lambda value: (name, *split(value)))
    if issubclass(cls, BaseModel):
        return Form(forms.MODEL, objects.model_splitter(cls))
    if issubclass(cls, BaseException):
        return Form(forms.ERROR, lambda error: failures.split(error, _storable))
    if cls is failures.Unkept:
        return Form(forms.UNKEPT, lambda value: (value.unkept,))
    if form := objects.form_of(cls):
        return form
    raise Refusal(f"it holds a {title(cls)}, a type that cannot be carried between processes")


_COLLECTIONS: dict[type, int] = {tuple: forms.TUPLE, set: forms.SET, frozenset: forms.FROZENSET}
_trying = threading.local()


def _storable(value: Any) -> bool:
    """For an exception's parts. One inside another is judged whole, or the work would double with each."""
    if vars(_trying):
        return True
    _trying.active = True
    try:
        _pack(_lower(value, MAX_DEPTH // 2), MAX_DEPTH // 2)
    except (Refusal, RecursionError):
        return False
    finally:
        del _trying.active
    return True


def _lower(value: Any, depth: int) -> Any:
    """The same value in atoms, lists, dicts and extensions.

    The packer cannot be left to walk it: it would turn a bytearray or a memoryview into bytes.
    """
    cls = type(value)
    if cls in _ATOMS:
        return value
    if depth >= MAX_DEPTH:
        raise Refusal(_TOO_DEEP)
    depth += 1
    if cls is dict:
        lowered = value
        for key, item in value.items():
            kind = type(item)
            if kind not in _ATOMS and (not (kind is dict or kind is list) or item):
                if lowered is value:
                    lowered = value.copy()
                lowered[key] = _lower(item, depth)
        return lowered
    if cls is list:
        return [item if type(item) in _ATOMS else _lower(item, depth) for item in value]
    tag, split = _form(cls)
    parts: Any = split(value)
    if tag == forms.MODEL and type(parts[0]) is str and not parts[3] and not parts[4]:
        parts[1] = _lower(parts[1], depth)
    else:
        parts = [part if type(part) in _ATOMS else _lower(part, depth) for part in parts]
        if tag == forms.SET or tag == forms.FROZENSET:
            # A set's own order depends on the process's hash seed.
            parts = [Fragment(data) for data in sorted(_pack(part, depth) for part in parts)]
    return Ext(tag, _pack(parts, depth - 1))


def _integer(value: int) -> Ext:
    return Ext(forms.INTEGER, value.to_bytes(value.bit_length() // 8 + 1, signed=True))


def _pack(lowered: Any, depth: int) -> bytes:
    try:
        return packb(lowered, default=_integer, option=OPT_PASSTHROUGH_BIG_INT)
    except TypeError:
        return packb(_mend(lowered, depth), default=_integer, option=OPT_PASSTHROUGH_BIG_INT)


def _is_text(key: Any) -> bool:
    try:
        return type(key) is str and (key.isascii() or bool(key.encode()))
    except UnicodeEncodeError:
        return False


def _mend(lowered: Any, depth: int) -> Any:
    """Replaces the two things that are too rare to look for first: lone surrogates, and unusual keys."""
    cls = type(lowered)
    if cls is str and not _is_text(lowered):
        return Ext(forms.TEXT, lowered.encode(errors="surrogatepass"))
    if cls is list:
        return [_mend(item, depth + 1) for item in lowered]
    if cls is not dict:
        return lowered
    if all(map(_is_text, lowered)):
        return {key: _mend(item, depth + 1) for key, item in lowered.items()}
    flat = [part for key, item in lowered.items() for part in (_lower(key, depth + 1), item)]
    return Ext(forms.PAIRS, _pack(flat, depth))


_BUILDERS: dict[int, Callable[..., Any]] = {
    forms.MODEL: objects.build_model,
    forms.TUPLE: lambda *items: items,
    forms.SET: lambda *items: set(items),
    forms.FROZENSET: lambda *items: frozenset(items),
    forms.PAIRS: lambda *flat: dict(zip(flat[::2], flat[1::2], strict=True)),
    forms.VALUE: values.build,
    forms.OBJECT: objects.build_object,
    forms.MEMBER: objects.build_member,
    forms.ERROR: failures.build,
    forms.TYPE: objects.build_type,
    forms.UNKEPT: failures.Unkept,
}
_failed = threading.local()


def _lift(tag: int, data: bytes) -> Any:
    """The inverse of `_lower`, for one extension."""
    try:
        if tag == forms.TEXT:
            return data.decode(errors="surrogatepass")
        if tag == forms.INTEGER:
            return int.from_bytes(data, signed=True)
        return _BUILDERS[tag](*unpackb(data, ext_hook=_lift))
    except Exception as error:
        vars(_failed).setdefault("error", error)  # the unpacker replaces it with one that says nothing
        raise


def _canonical(value: Any, depth: int) -> bytes:
    cls = type(value)
    if cls in _ATOMS:
        return _pack(value, depth)
    if depth >= MAX_DEPTH:
        raise Refusal(_TOO_DEEP)
    depth += 1
    if cls is dict:
        tag = forms.PAIRS
        items = sorted(_canonical(key, depth) + _canonical(item, depth) for key, item in value.items())
    elif cls is list:
        tag, items = 0, [_canonical(item, depth) for item in value]
    else:
        tag, split = _form(cls)
        parts = list(split(value))
        if tag == forms.MODEL:
            del parts[2]  # which fields were given, and which left to their defaults
        # A file's module name depends on how the process loaded it.
        if tag in (forms.MODEL, forms.OBJECT, forms.MEMBER, forms.ERROR):
            parts[0] = cls.__qualname__
        elif tag == forms.TYPE and parts[0] == "class":
            parts[1] = value.__qualname__
        items = [_canonical(part, depth) for part in parts]
        if tag in (forms.SET, forms.FROZENSET):
            items.sort()
    return packb(Ext(tag, b"".join(items)))

"""Dataclasses, attrs classes, named tuples and enums, built again without running their constructors."""

import dataclasses
import enum
import sys
import types
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from onceward.state.codec import classes, deploys
from onceward.state.codec.deploys import Stored
from onceward.state.codec.fields import fields_of, signature_of
from onceward.state.codec.forms import MEMBER, OBJECT, Form, Refusal, per_class, title, wrong_kind

_HOLDERS = (str, int, dict, list, tuple)
_LIBRARY_VALUES = {  # plain classes, by a base: all that they hold is in their attributes
    "langchain_core.messages.base.TextAccessor",
    "langchain_core.runnables.utils.AddableDict",
    "langgraph.store.base.Item",
    "langgraph.types.Send",
    "pydantic.networks.NameEmail",
    "pydantic.networks._BaseMultiHostUrl",
    "pydantic.networks._BaseUrl",
    "pydantic.types.ByteSize",
    "pydantic.types._SecretBase",
    "pydantic.v1.main.BaseModel",
}


def form_of(cls: type) -> Form | None:
    if issubclass(cls, enum.Enum):
        return Form(MEMBER, _split_member)
    return Form(OBJECT, _split_object) if holder_of(cls) else None


@per_class
def holder_of(cls: type) -> Any:
    """The built-in class that allocates this one, or None if it is not of a kind that is stored."""
    if hasattr(cls, "__del__") or issubclass(cls, BaseModel | enum.Enum | BaseException):
        return None
    if not (
        dataclasses.is_dataclass(cls)
        or hasattr(cls, "__attrs_attrs__")
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
        or any(title(base) in _LIBRARY_VALUES for base in cls.__mro__)
    ):
        return None
    native = next(base for base in cls.__mro__ if is_native(base))
    return native if native is object or native in _HOLDERS else None


def is_native(cls: type) -> bool:
    """Whether the class is written in C, and so may hold more than its attributes show."""
    return isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


@per_class
def slots_of(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base) and base is not BaseModel
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def attributes(value: Any) -> dict[str, Any]:
    own: dict[str, Any] = vars(value) if type(value).__dictoffset__ else {}
    if slots := slots_of(type(value)):
        own = dict(own)
        for name, slot in slots.items():
            with suppress(AttributeError):
                own[name] = slot.__get__(value)
    return own


def assign(value: Any, own: dict[str, Any]) -> None:
    cls = type(value)
    slots = slots_of(cls)
    for name, item in own.items():
        if name in slots:
            slots[name].__set__(value, item)
        elif cls.__dictoffset__:
            vars(value)[name] = item
        else:
            raise _lost(cls, name)


def _split_object(value: Any) -> Sequence[Any]:
    cls = type(value)
    holder, own = holder_of(cls), attributes(value)
    content: Any = None
    if holder is tuple:
        content = dict(zip(cls._fields, tuple.__iter__(value), strict=True))
    elif holder is not object:
        content = str.__str__(value) if holder is str else holder(value)
    # Telling fields that were never set from fields that the class gains later.
    unset = [] if holder is tuple else [name for name in fields_of(cls) if name not in own]
    parts = classes.name_of(cls), own, unset, content
    return (*parts, signature) if (signature := signature_of(cls)) else parts


def build_object(
    name: str, own: dict[str, Any], unset: list[str], content: Any, signature: bytes | None = None
) -> Any:
    cls = classes.find(name)
    holder = holder_of(cls)
    if holder is None:
        raise wrong_kind(cls, "a class")
    fields = fields_of(cls)
    if holder is tuple:
        content = deploys.adapt(cls, Stored(content, unset, signature)).own
        for key in content.keys() - fields.keys():
            raise _lost(cls, key)
        content = [content[key] for key in fields]
    else:
        own = deploys.adapt(cls, Stored(own, unset, signature)).own
    if holder is object:
        value: Any = object.__new__(cls)
    else:
        value = holder.__new__(cls, content)
        if holder in (dict, list):
            holder.__init__(value, content)
    if name.startswith("langgraph.types:Command") and isinstance(own.get("graph"), str):
        own["graph"] = sys.intern(own["graph"])  # LangGraph tells `Command.PARENT` by identity
    assign(value, own)
    return value


def _lost(cls: type, field: str) -> Refusal:
    return Refusal(f"{title(cls)} no longer has the field {field!r}, which the stored value holds")


def _split_member(member: Any) -> Sequence[Any]:
    cls = type(member)
    if isinstance(member, enum.Flag):
        return classes.name_of(cls), member._value_
    if cls.__members__.get(member._name_) is not member:
        raise Refusal(f"a value of {title(cls)} is not one of its declared members")
    return classes.name_of(cls), member._name_


def build_member(name: str, which: str | int) -> Any:
    cls = classes.find(name)
    if not issubclass(cls, enum.Enum):
        raise wrong_kind(cls, "an enum")
    if issubclass(cls, enum.Flag) and isinstance(which, int):
        return cls(which)
    if which not in cls.__members__:
        raise Refusal(f"{title(cls)} no longer has the stored member")
    return cls.__members__[str(which)]

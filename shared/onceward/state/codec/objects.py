"""Models, dataclasses, named tuples, enums and types, built again without running their constructors."""

import dataclasses
import enum
import operator
import types
import typing
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from onceward.state.codec import classes, values
from onceward.state.codec.forms import MEMBER, OBJECT, TYPE, Form, Refusal, per_class, title

_BUILTINS: dict[str, Any] = {
    **{
        cls.__name__: cls
        for cls in (bool, bytes, dict, float, frozenset, int, list, set, str, tuple, types.NoneType)
    },
    **{name: value.cls for name, value in values.BY_NAME.items()},
    "Any": Any,
    "Literal": typing.Literal,
}
_BUILTIN_NAMES = {id(cls): name for name, cls in _BUILTINS.items()}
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
}


def form_of(cls: type) -> Form | None:
    if issubclass(cls, enum.Enum):
        return Form(MEMBER, _split_member)
    if issubclass(cls, type | types.GenericAlias | types.UnionType) or cls.__module__ == "typing":
        return Form(TYPE, _split_type)
    return Form(OBJECT, _split_object) if _holder(cls) else None


def wrong_kind(cls: type, kind: str) -> Refusal:
    return Refusal(f"{title(cls)} is not {kind} that can be stored")


def _gained(cls: type, field: str) -> Refusal:
    return Refusal(
        f"{title(cls)} now has the field {field!r}, which the stored value lacks; give it a default"
    )


@per_class
def _holder(cls: type) -> Any:
    """The built-in class that allocates this one, or None if it is not of a kind that is stored."""
    if hasattr(cls, "__del__") or issubclass(cls, BaseModel | enum.Enum | BaseException):
        return None
    if not (
        dataclasses.is_dataclass(cls)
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
def _slots(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base) and base is not BaseModel
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def attributes(value: Any) -> dict[str, Any]:
    own: dict[str, Any] = vars(value) if type(value).__dictoffset__ else {}
    if slots := _slots(type(value)):
        own = dict(own)
        for name, slot in slots.items():
            with suppress(AttributeError):
                own[name] = slot.__get__(value)
    return own


def assign(value: Any, own: dict[str, Any]) -> None:
    cls = type(value)
    slots = _slots(cls)
    for name, item in own.items():
        if name in slots:
            slots[name].__set__(value, item)
        elif cls.__dictoffset__:
            vars(value)[name] = item
        else:
            raise Refusal(f"{title(cls)} no longer has the field {name!r}, which the stored value holds")


@per_class
def _fields(cls: type) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}


def _split_object(value: Any) -> Sequence[Any]:
    cls = type(value)
    holder, own = _holder(cls), attributes(value)
    content: Any = None
    if holder is tuple:
        content = dict(zip(cls._fields, tuple.__iter__(value), strict=True))
    elif holder is not object:
        content = str.__str__(value) if holder is str else holder(value)
    # Telling fields that were never set from fields that the class gains later.
    unset = [name for name in _fields(cls) if name not in own]
    return classes.name_of(cls), own, unset, content


def build_object(name: str, own: dict[str, Any], unset: list[str], content: Any) -> Any:
    cls = classes.find(name)
    holder = _holder(cls)
    if holder is None:
        raise wrong_kind(cls, "a class")
    if holder is object:
        value: Any = object.__new__(cls)
    else:
        value = holder.__new__(cls, _in_order(cls, content) if holder is tuple else content)
        if holder in (dict, list):
            holder.__init__(value, content)
    for key, field in _fields(cls).items():
        if key in own or key in unset:
            continue
        if field.default is not dataclasses.MISSING:
            own[key] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            own[key] = field.default_factory()
        else:
            raise _gained(cls, key)
    assign(value, own)
    return value


def _in_order(cls: Any, content: dict[str, Any]) -> list[Any]:
    for key in content.keys() - cls._fields:
        raise Refusal(f"{title(cls)} no longer has the field {key!r}, which the stored value holds")
    content = cls._field_defaults | content
    for key in set(cls._fields) - content.keys():
        raise _gained(cls, key)
    return [content[key] for key in cls._fields]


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


def _is_data_type(cls: type) -> bool:
    return issubclass(cls, BaseModel | enum.Enum) or typing.is_typeddict(cls) or _holder(cls) is not None


def _split_type(form: Any) -> Sequence[Any]:
    """A type is a value too: a defaultdict's factory, or the argument of a generic class."""
    if id(form) in _BUILTIN_NAMES:
        return (_BUILTIN_NAMES[id(form)],)
    generic = getattr(form, "__pydantic_generic_metadata__", None)
    if generic and generic["origin"]:
        return "[]", *_only_types(generic["origin"], *generic["args"])
    origin = typing.get_origin(form)
    if origin in (typing.Union, types.UnionType):
        return "|", *_only_types(*typing.get_args(form))
    if origin is not None:
        return "[]", *_only_types(origin, *typing.get_args(form))
    if isinstance(form, type) and _is_data_type(form):
        return "class", classes.name_of(form)
    raise Refusal(f"the class {title(form if isinstance(form, type) else type(form))} cannot be stored")


def _only_types(*parts: Any) -> Sequence[Any]:
    """Text among a generic's arguments is a forward reference, which typing and Pydantic would evaluate."""
    for part in () if parts[0] is typing.Literal else parts:
        if not (part is None or part is ... or isinstance(part, type) or typing.get_origin(part)):
            raise Refusal(f"a generic class's argument is a {title(type(part))}, which is not a type")
    return parts


def build_type(how: str, *parts: Any) -> Any:
    if how == "class":
        cls = classes.find(*parts)
        if not _is_data_type(cls):
            raise wrong_kind(cls, "a class")
        return cls
    if how not in ("[]", "|"):
        return _BUILTINS[how]
    origin = _only_types(*parts)[0]
    if how == "|":
        return reduce(operator.or_, parts)
    return origin[parts[1] if len(parts) == 2 else parts[1:]]


# Messages are models, and every step stores all of them: these two functions are the codec's hot path.


def model_splitter(cls: type[BaseModel]) -> Callable[[Any], list[Any]]:
    if hasattr(cls, "__del__") or _slots(cls):
        raise wrong_kind(cls, "a model")
    fields = frozenset(cls.__pydantic_fields__)
    generic = cls.__pydantic_generic_metadata__["origin"] is not None
    name_of = classes.name_of

    def split(model: Any) -> list[Any]:
        own = model.__dict__
        return [
            cls if generic else name_of(cls),
            own,
            sorted(model.__pydantic_fields_set__),
            model.__pydantic_extra__,
            model.__pydantic_private__,
            None if own.keys() >= fields else sorted(fields - own.keys()),
        ]

    return split


@per_class
def _model_shape(cls: Any) -> tuple[frozenset[str], bool, bool]:
    if not (isinstance(cls, type) and issubclass(cls, BaseModel)) or hasattr(cls, "__del__"):
        raise wrong_kind(cls, "a model")
    extras = cls.model_config.get("extra") == "allow"
    return frozenset(cls.__pydantic_fields__), extras, bool(cls.__private_attributes__)


_set_fields_set, _set_extra, _set_private = (
    vars(BaseModel)[slot].__set__
    for slot in ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
)
_set_dict = vars(BaseModel)["__dict__"].__set__


def build_model(
    name: Any, own: dict[str, Any], given: list[str], extra: Any, private: Any, unset: list[str] | None
) -> Any:
    cls: Any = classes.find(name) if type(name) is str else name
    fields, has_extras, has_private = _model_shape(cls)
    if not own.keys() >= fields:
        own = _with_new_fields(cls, own, extra, unset or [])
    if has_private:
        private = _with_new_private(cls, private or {})
    model = object.__new__(cls)
    _set_dict(model, own)
    _set_fields_set(model, set(given))
    if not cls.__pydantic_root_model__:
        _set_extra(model, {} if extra is None and has_extras else extra)
        _set_private(model, private)
    elif private is not None:
        object.__setattr__(model, "__pydantic_private__", private)
    return model


def _with_new_fields(cls: Any, own: dict[str, Any], extra: Any, unset: list[str]) -> dict[str, Any]:
    filled: dict[str, Any] = {}
    for key, field in cls.__pydantic_fields__.items():
        if key in own:
            filled[key] = own[key]
        elif extra and key in extra:
            filled[key] = extra.pop(key)
        elif key not in unset:
            if field.is_required():
                raise _gained(cls, key)
            filled[key] = field.get_default(call_default_factory=True, validated_data=filled)
    return filled | own


def _with_new_private(cls: Any, private: dict[str, Any]) -> dict[str, Any]:
    for key, attribute in cls.__private_attributes__.items():
        if key not in private:
            default = attribute.default_factory() if attribute.default_factory else attribute.get_default()
            if default is not PydanticUndefined:
                private[key] = default
    return private

"""Exceptions. LangGraph stores a failed node's for its error handler, so storing one must not fail too."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from onceward.errors import Unstorable
from onceward.state.codec import classes, objects
from onceward.state.codec.forms import Refusal, title, wrong_kind

_NATIVE_FIELDS: dict[type, tuple[str, ...]] = {
    OSError: ("filename", "filename2"),
    ImportError: ("name", "path"),
    AttributeError: ("name",),
    NameError: ("name",),
}


class StoredError(Exception):
    """Stands in for an exception that cannot be built here. `kind` is the name of its class."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Unkept:
    """Stands in for a part of an exception that cannot be stored, such as a connection. Using it raises."""

    def __init__(self, kind: str) -> None:
        self.unkept = kind

    def __repr__(self) -> str:
        return f"<{self.unkept}, not stored>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name == "unkept":
            raise AttributeError(name)
        raise Unstorable(
            f"a stored exception held a {self.unkept}, which cannot be stored", cause=self.unkept
        )


def _native(cls: type) -> Any:
    return next(base for base in cls.__mro__ if objects.is_native(base))


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def split(error: BaseException, storable: Callable[[Any], bool] = lambda _: True) -> Sequence[Any]:
    def kept(value: Any) -> Any:
        return value if storable(value) else Unkept(title(type(value)))

    cls = type(error)
    native = {
        field: kept(value)
        for base, fields in _NATIVE_FIELDS.items()
        if isinstance(error, base)
        for field in fields
        if (value := getattr(error, field)) is not None
    }
    own = {key: kept(value) for key, value in objects.attributes(error).items()}
    return classes.name_of(cls), message_of(error), [kept(arg) for arg in error.args], own, native


def build(name: str, message: str, args: list[Any], own: dict[str, Any], native: dict[str, Any]) -> Any:
    try:
        error = _build(classes.find(name), args, own, native)
        if isinstance(error, StoredError) or message_of(error) == message:
            return error
    except (Refusal, TypeError, ValueError):
        pass
    return StoredError(".".join(name.split(":")[:2]), message)


def _build(cls: type, args: list[Any], own: dict[str, Any], native: dict[str, Any]) -> BaseException:
    if not issubclass(cls, BaseException) or hasattr(cls, "__del__"):
        raise wrong_kind(cls, "an exception")
    base = _native(cls)
    if base.__module__ != "builtins":
        raise wrong_kind(cls, "an exception")
    error: BaseException = base.__new__(cls, *args)
    base.__init__(error, *args)
    error.args = tuple(args)
    for owner, fields in _NATIVE_FIELDS.items():
        for field in fields:
            if field in native and isinstance(error, owner):
                vars(owner)[field].__set__(error, native[field])
    objects.assign(error, own)
    return error

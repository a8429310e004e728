"""Which form each type is stored in, and which function builds each form again."""

from collections.abc import Callable
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, TypeVar

from pydantic import BaseModel

from onceward.errors import Refused
from onceward.state.codec import failures, forms, generics, models, objects, taught, values
from onceward.state.codec.forms import Form, Refusal, cannot_carry, title

T = TypeVar("T")

SCALARS = frozenset({int, float, bool, type(None)})
ATOMS = SCALARS | {str, bytes}
_COLLECTIONS: dict[type, int] = {tuple: forms.TUPLE, set: forms.SET, frozenset: forms.FROZENSET}
# Each of these modules imports its library, which is slow, so it is loaded only when a value needs it.
_LIBRARIES = {"numpy": "arrays", "pandas": "tables", "dateutil": "zones", "pytz": "zones"}


def storable(cls: type[T], *, dump: Callable[[T], Any], load: Callable[[Any], T]) -> None:
    """Let state, effects and memory hold instances of exactly this class.

    `dump` turns one into values that can be stored already, and `load` turns those back. Call this where
    the class is defined, or at the top of the graph's file, so that every process does.
    """
    if not isinstance(cls, type):
        raise Refused(f"storable takes a class, not a {title(type(cls))}")
    if cls in ATOMS or cls in (dict, list) or cls in _COLLECTIONS or cls in values.NAMES:
        raise Refused(f"{title(cls)} is stored exactly already, and its form cannot be changed")
    if not (callable(dump) and callable(load)):
        raise Refused(f"the dump and load of {title(cls)} must be functions")
    taught.CLASSES[cls] = taught.Conversion(dump, load)
    form_of.cache_clear()


@lru_cache(maxsize=4096)
def form_of(cls: type) -> Form:
    return Form(forms.TAUGHT, taught.split) if cls in taught.CLASSES else untaught_form(cls)


def untaught_form(cls: type) -> Form:
    if cls in _COLLECTIONS:
        return Form(_COLLECTIONS[cls], list)
    if cls in values.NAMES:
        name = values.NAMES[cls]
        split = values.BY_NAME[name].split
        return Form(forms.VALUE, lambda value: (name, *split(value)))
    if issubclass(cls, BaseModel):
        return Form(forms.MODEL, models.splitter(cls))
    if issubclass(cls, BaseException):
        return Form(forms.ERROR, failures.split)
    if cls is failures.Unkept:
        return Form(forms.UNKEPT, lambda value: (value.unkept,))
    form = objects.form_of(cls) or generics.form_of(cls)
    if form is None and (module := library_module(cls)):
        form = module.form_of(cls)
    if form is None:
        raise cannot_carry(cls)
    return form


def library_module(cls: type) -> Any:
    """The codec's module for a class from one of `_LIBRARIES`."""
    name = _LIBRARIES.get(str(cls.__module__).partition(".")[0])
    return name and import_module(f"{__package__}.{name}")


def _build_with(module: str, *parts: Any) -> Any:
    try:
        return import_module(f"{__package__}.{module}").build(*parts)
    except ModuleNotFoundError as error:
        raise Refusal(f"it holds a value of {error.name}, which is not installed here") from None


BUILDERS: dict[int, Callable[..., Any]] = {
    forms.MODEL: models.build,
    forms.TUPLE: lambda *items: items,
    forms.SET: lambda *items: set(items),
    forms.FROZENSET: lambda *items: frozenset(items),
    forms.PAIRS: lambda *flat: dict(zip(flat[::2], flat[1::2], strict=True)),
    forms.VALUE: values.build,
    forms.OBJECT: objects.build_object,
    forms.MEMBER: objects.build_member,
    forms.ERROR: failures.build,
    forms.TYPE: generics.build_type,
    forms.UNKEPT: failures.Unkept,
    forms.NUMPY: partial(_build_with, "arrays"),
    forms.PANDAS: partial(_build_with, "tables"),
    forms.ZONE: partial(_build_with, "zones"),
    forms.TAUGHT: taught.build,
}

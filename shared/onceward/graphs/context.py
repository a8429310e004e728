"""Builds the context that a run's nodes see.

From the bottom up: the schema's defaults; the run's `configurable`, if the run gave no context; this
process's live objects; the run's own context.
"""

import copy
import dataclasses
import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ValidationError
from typing_extensions import is_typeddict

from onceward.errors import Fatal

log = logging.getLogger("onceward")


def build_context(schema: Any, given: Any, live: Any, configurable: Mapping[str, Any]) -> Any:
    """`given` is the run's context and `live` is that of `App(context=)`. Either may be None."""
    under = _values(live)
    if given is not None and not isinstance(given, Mapping):
        return _filled(given, under or {})
    if live is not None and not isinstance(live, Mapping):
        if given is None and (under is None or _fields(schema) is None or type(live) is schema):
            return live
        if under and _fields(schema) is None:
            schema = type(live)
    names = _fields(schema)
    if names is None:
        return {**under, **(given or {})} if under else given
    # One App serves many graphs, so each takes only the live objects that it names.
    mirrored = configurable if given is None else {}
    under = {name: value for name, value in {**mirrored, **(under or {})}.items() if name in names}
    values = {**under, **(given or {})}
    if not _is_record(schema):
        return values
    if given is None and live is None and _required(schema) - values.keys():
        return None  # as under `invoke`, for a graph whose nodes do not all need their context
    return _construct(schema, values, under)


def _construct(schema: Any, values: dict[str, Any], live: Mapping[str, Any]) -> Any:
    try:
        if issubclass(schema, BaseModel):
            context = schema.model_validate(values, by_name=True)
            # Validation copies a list or a dict, but a live one is meant to be shared.
            for name, value in live.items():
                if (
                    values[name] is value
                    and type(value) in (list, dict, set)
                    and vars(context)[name] == value
                ):
                    vars(context)[name] = value
            return context
        names = _fields(schema) or ()
        for name in values.keys() - names:
            _report_unknown(schema.__name__, str(name))
        return schema(**{name: value for name, value in values.items() if name in names})
    except ValidationError as error:  # its own message quotes the values, which may be secrets
        reason = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    except TypeError as error:
        reason = str(error)
    raise Fatal(f"the context does not fit {schema.__name__}: {reason}", cause="bad context")


@lru_cache(256)
def _report_unknown(schema: str, name: str) -> None:
    log.warning("a run's context has the key %r, but %s has no such field", name, schema)


def _filled(context: Any, live: Mapping[str, Any]) -> Any:
    """A run's own instance, with live objects in the fields that it left to their defaults."""
    if not live or not _is_record(type(context)):
        return context
    filled = copy.copy(context)
    for name in live.keys() & (_fields(type(context)) or ()):
        if _is_default(context, name):
            object.__setattr__(filled, name, live[name])
    return filled


def _is_default(context: Any, name: str) -> bool:
    if (value := getattr(context, name)) is None:
        return True
    if isinstance(context, BaseModel):
        return name not in context.model_fields_set
    field = context.__dataclass_fields__[name]
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return type(value) is type(default) and (value == default) is True


def _is_record(schema: Any) -> bool:
    return isinstance(schema, type) and (dataclasses.is_dataclass(schema) or issubclass(schema, BaseModel))


def _fields(schema: Any) -> set[str] | None:
    """The names that a schema can be given. None if it is not of a kind that lists them."""
    if is_typeddict(schema):
        return set(schema.__annotations__)
    if not _is_record(schema):
        return None
    if issubclass(schema, BaseModel):
        return set(schema.model_fields)
    return {field.name for field in dataclasses.fields(schema) if field.init}


def _required(schema: Any) -> set[str]:
    if issubclass(schema, BaseModel):
        return {name for name, field in schema.model_fields.items() if field.is_required()}
    fields = (field for field in dataclasses.fields(schema) if field.init)
    return {field.name for field in fields if field.default is field.default_factory is dataclasses.MISSING}


def _values(live: Any) -> Mapping[str, Any] | None:
    if isinstance(live, Mapping):
        return live
    return {name: getattr(live, name) for name in names} if (names := _fields(type(live))) else None

"""Gives a CSV cell the type that the graph's input schema declares. Nothing is inferred from the cell."""

import dataclasses
import datetime
import math
import re
import types
from collections.abc import Callable
from decimal import Decimal
from enum import Enum
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    Required,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from langchain_core.messages import BaseMessage
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from onceward.util.reading import Unreadable, dates, numbers
from onceward.util.typed_json import strict_json

ABSENT: Any = object()
"""What an empty cell becomes where the field takes neither text nor None."""

Reader = Callable[[str, str], Any]
"""Takes a cell and its file's delimiter. Raises ValueError."""

_DATES = (datetime.date, datetime.datetime, datetime.time)


class Schema:
    """A graph's input. `fields` is empty where the graph declares none, and then every cell stays text."""

    def __init__(self, graph: Any) -> None:
        """With None for a graph, nothing is declared."""
        channels = None if graph is None else graph.input_channels
        self._type: Any = graph.channels[channels].ValueType if isinstance(channels, str) else None
        self._model = BaseModel in getattr(self._type, "__mro__", ())
        self._defaults: set[str] = set()
        self.fields: dict[str, Any] = {}
        if self._model:
            declared = cast(type[BaseModel], self._type).model_fields
            self.fields = {name: field.annotation for name, field in declared.items()}
            self._defaults = {name for name, field in declared.items() if not field.is_required()}
        elif dataclasses.is_dataclass(self._type) or hasattr(self._type, "__total__"):
            self.fields = get_type_hints(self._type)
        self._readers: dict[str, Reader] = {}

    def read(self, name: str, cell: str, delimiter: str) -> Any:
        if not cell and name in self._defaults:
            return ABSENT
        if name not in self._readers:
            self._readers[name] = reader(self.fields.get(name, str))
        return self._readers[name](cell, delimiter)

    def check(self, data: Any) -> None:
        """Refuse what the graph would refuse in its first step, or would silently take as no input."""
        if not self.fields:
            return
        if not isinstance(data, dict):
            raise ValueError(f"expected an object with the fields {', '.join(self.fields)}")
        if data and self.fields.keys().isdisjoint(data):
            raise ValueError(f"none of its keys is an input of the graph ({', '.join(self.fields)})")
        if self._model:
            try:
                self._type.model_validate(data, by_name=True)
            except ValidationError as error:
                # A reducer may turn a value into the field's type, so only the graph can judge it.
                fields = self._type.model_fields
                reduced = {name for name in fields if any(map(callable, fields[name].metadata))}
                for problem in error.errors():
                    if not problem["loc"] or problem["loc"][0] not in reduced:
                        path = ".".join(map(str, problem["loc"])) or "input"
                        raise ValueError(f"{path}: {problem['msg']}") from None


def _choices(hint: Any) -> list[Any]:
    if get_origin(hint) in (Annotated, Required, NotRequired):
        return _choices(get_args(hint)[0])
    if get_origin(hint) in (Union, types.UnionType):
        return [choice for part in get_args(hint) for choice in _choices(part)]
    return [hint]


def reader(hint: Any) -> Reader:
    choices = _choices(hint)
    empty = None if type(None) in choices else ABSENT
    if str in choices or Any in choices or object in choices:
        return lambda cell, _: cell if cell or empty is ABSENT else None
    readers = [_reader(choice) for choice in choices if choice is not type(None)]

    def read(cell: str, delimiter: str) -> Any:
        if not cell.strip():
            return empty
        problem = "must be empty"
        for one in readers:
            try:
                return one(cell.strip(), delimiter)
            except ValidationError as error:
                problem = error.errors()[0]["msg"]
            except (ValueError, Unreadable, RecursionError) as error:
                problem = str(error)
        raise ValueError(f"{cell[:40]!r}: {problem}")

    return read


def _reader(hint: Any) -> Reader:
    items = [choice for item in get_args(hint) for choice in _choices(item)]
    if any(isinstance(item, type) and issubclass(item, BaseMessage) for item in items):
        return lambda cell, _: strict_json.decode(cell) if cell.startswith("[{") else [("user", cell)]
    if get_origin(hint) is Literal:
        return _one_of({str(value): value for value in get_args(hint)})
    if isinstance(hint, type) and issubclass(hint, Enum):
        return _one_of({str(member.value): member for member in hint})
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(hint)
    except PydanticUserError:
        return lambda cell, _: strict_json.decode(cell)
    if hint in (int, float, Decimal):
        return lambda cell, delimiter: adapter.validate_python(_number(cell, delimiter, whole=hint is int))

    def read(cell: str, _: str) -> Any:
        if hint in _DATES:
            return adapter.validate_python(_date_or_time(cell, hint))
        if cell[0] in "[{":
            return adapter.validate_python(strict_json.decode(cell))
        return adapter.validate_python(cell)

    return read


def _one_of(values: dict[str, Any]) -> Reader:
    def read(cell: str, _: str) -> Any:
        if cell not in values:
            raise ValueError(f"expected one of {', '.join(values)}")
        return values[cell]

    return read


def _number(cell: str, delimiter: str, *, whole: bool) -> str:
    found = numbers.readings(cell)
    # A spreadsheet that puts commas between cells writes a decimal point, so there "1.234" is no thousand.
    if cell in found and delimiter == "," and not whole:
        found = {cell}
    number = numbers.only_reading(found)
    if math.isinf(float(number)):
        raise ValueError("too large")
    return number


def _date_or_time(cell: str, hint: type) -> str:
    """In ISO 8601, by the rules that read an API's replies."""
    if hint is datetime.time:
        if not re.match(r"\d\d:", cell):
            raise ValueError("write a time as in 14:30 or 14:30:00")
        return cell
    if dates.ISO_DATE.fullmatch(cell) or dates.ISO_MOMENT.fullmatch(cell):
        return cell  # Pydantic refuses to drop a time of day, which the author of a file meant to give
    return dates.read_date(cell) if hint is datetime.date else dates.read_moment(cell)

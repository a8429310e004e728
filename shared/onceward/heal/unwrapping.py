"""Finds what the schema describes inside a reply's envelopes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from onceward.heal.rules import envelopes, reports, signs, units
from onceward.heal.rules.envelopes import Trail
from onceward.heal.rules.facts import GENERAL, Fact, Harmless
from onceward.heal.rules.words import fold, terms, vocabulary
from onceward.heal.shapes import Field, Shape
from onceward.util.reading import Unreadable

_ITS_OWN = vocabulary("id type object kind created timestamp version")
_BESIDE_THE_DATA = signs.NOTES | vocabulary("link meta metadata included error")


class Found(NamedTuple):
    value: Any
    trail: Trail
    records: set[int]
    """The `id()` of the value, and of the other records of its batch."""
    listed: int | None
    """How many items came, if it is a list or one of a list."""


def is_record(shape: Shape, record: Any) -> bool:
    """Whether it holds most of the required fields or, with none required, any field."""
    if not isinstance(record, dict):
        return False
    names = {fold(key) for key in record}
    required = [field for field in shape.fields if field.required]
    present = sum(
        any(fold(key) in names for key in (*field.keys, *field.roots))
        or (bool(field.unit) and any(units.in_name(key)[0] == field.stem for key in record))
        for field in required
    )
    if required and present * 2 <= len(required):
        return False
    # An envelope's own "status": "ok" is no sign of the record.
    return present > 1 or any(
        (fold(key) in shape.folded or units.in_name(key)[0] in shape.stems)
        and not reports.is_own_status(key, entry)
        for key, entry in record.items()
    )


def find_record(shape: Shape, value: Any, is_another: Callable[[dict[str, Any]], bool]) -> Found | None:
    found = list(envelopes.search(value, lambda record: is_record(shape, record)))
    found = [(record, trail) for record, trail in found if not trail or trail[0][0] not in shape.keys]
    if not found:
        return None
    records = {id(record) for record, _ in found}
    if len(found) > 1:
        found = [(record, trail) for record, trail in found if not is_another(record)]
    if len(found) != 1:
        raise Unreadable("shape", "several records could be meant" if found else "the record is not there")
    record, trail = found[0]
    if any(envelopes.is_aside(key, shape.words) for key, _ in trail):
        raise Unreadable("shape", "the record that is there may not be the answer")
    lists = [held for key, envelope in trail if isinstance(held := envelope[key], list)]
    return Found(record, trail, records, len(lists[0]) if lists else None)


def inner_records(shape: Shape, facts: list[Fact]) -> Iterator[Fact]:
    """An event may have an `id` and a `status` like those of the record in its `data`."""
    for fact in facts:
        if (
            fact.holder.near
            and fact.words in (("data",), ("result",), ("payload",))
            and is_record(shape, fact.value)
        ):
            outer = fact.holder.content
            if any(outer.get(key, value) != value for key, value in fact.value.items() if key in shape.keys):
                yield fact


def find_list(item: Shape, value: dict[str, Any]) -> Found:
    """The one list that the envelopes hold. A single record inside them is a list of one."""
    found = [
        (held, trail)
        for held, trail in envelopes.search(
            value, lambda it: isinstance(it, list) or (item.kind == "record" and is_record(item, it))
        )
        if not any(_BESIDE_THE_DATA.intersection(terms(key)) and len(around) > 1 for key, around in trail)
    ]
    if len(found) != 1 or any(envelopes.is_aside(key, item.words) for key, _ in found[0][1]):
        raise Unreadable("shape", "expected a list")
    held, trail = found[0]
    if not (held and item.kind == "record"):  # nothing in the list shows that it is the one that was meant
        for key, envelope in trail:
            rest = (k for k, entry in envelope.items() if k != key and not reports.is_own_status(k, entry))
            if not GENERAL.issuperset(terms(key)) and any(rest):
                raise Unreadable("shape", "expected a list")
    items = held if isinstance(held, list) else [held]
    return Found(items, trail, {id(held)}, len(items))


def outside(shape: Shape, found: Found, matched: Sequence[Field], harmless: Harmless) -> dict[str, Any]:
    """The record's fields that stand on its envelopes. Raises for one that may not belong to it."""
    inner = {fold(key): entry for key, entry in found.value.items()}
    taken = {}
    for inward, envelope in found.trail:
        for key, entry in envelope.items():
            name = fold(key)
            if key == inward or name not in shape.folded or reports.is_own_status(key, entry):
                continue
            is_matched = any(field.is_named(key) for field in matched)
            if name in inner:
                # An event has an id and a type of its own.
                if inner[name] == entry or _ITS_OWN.issuperset(terms(key)):
                    continue
                says = "has another value than the field of that name inside it"
            elif is_matched or any(name == fold(label) for label in shape.labels):
                taken[key] = entry
                continue
            else:
                says = "stands outside the record, and may not belong to it"
            if not harmless.covers(envelope, key):
                raise harmless.doubt("shape", envelope, key, says)
    return taken

"""Quantities. pint takes a third of a second to load, so only a unit that is spelled otherwise loads it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Context, Decimal
from functools import cache, lru_cache
from typing import Any, NamedTuple

from onceward.heal.rules.words import fold, split
from onceward.util.reading import Unreadable, narrow
from onceward.util.reading.numbers import read_number

METADATA = "onceward_unit"
_AS_IT_IS = (Decimal(1), Decimal(0))

# What is surely a unit at the end of a name. "min", "in" and "m" are not.
_IN_NAMES = re.compile(
    r"kgs?|m?g|lbs?|oz|[kcm]m|ft|ml|ms|(kilo|milli)?grams|pounds|ounces|tonnes|inches|feet|miles"
    r"|(kilo|centi|milli)?met(er|re)s|lit(er|re)s|(milli)?seconds|minutes|hours|days|celsius|fahrenheit"
)
# pint has one meaning for each of these; the world has several.
_DISPUTED = re.compile(
    r"ton|.*hundredweight|grain|gallon|pint|quart|cup|fluid_ounce|barrel|month|year|calorie"
    r"|parsec|carat|dalton|unified_atomic_mass_unit|thou|mil"
)
_ANY_CASE = re.compile(r"[A-Z]{3}|[a-z]{4,}|kgs?|g|lbs?|oz|[kc]m|ft")  # but "Mg" is not "mg"
_PREFIXES = ("", "micro", "milli", "centi", "deci", "kilo", "mega", "giga", "kibi", "mebi", "gibi")
_WITH_UNIT = re.compile(r"(.*\d) ?((?:[^\W\d]|°)[^\d]*[23]?)")
_CURRENCY_FIRST = re.compile(r"^([A-Z]{3}) ?([-\d].*)")
_ROUNDED = Context(prec=24)  # a factor such as 1/60 is itself rounded, at 28 digits
_UNIT_KEYS = ("unit", "units", "uom", "unittext", "unitcode", "unitofmeasure", "unitofmeasurement")
_ABOUT_KEYS = ("unit", "units", "uom", "meta", "metadata")
_CURRENCY_KEYS = ("currency", "currencycode")
_AMOUNT_KEYS = ("value", "amount", "magnitude")


@dataclass(frozen=True)
class Unit:
    """Declares a number's unit: `Annotated[float, Unit("kg")]`."""

    name: str

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        schema = handler(source)
        return {**schema, "metadata": {**schema.get("metadata", {}), METADATA: self.name}}


class Reading(NamedTuple):
    amount: Decimal
    slack: Decimal
    """How far rounding to the digits given may have moved it."""
    converted: bool


def _refuse(message: str) -> Unreadable:
    return Unreadable("unit_mismatch", message)


def in_name(name: str) -> tuple[str, str | None]:
    """`weight_in_grams` is ("weight", "grams")."""
    return _in_name(name[:100])


@lru_cache(4096)
def _in_name(name: str) -> tuple[str, str | None]:
    *stem, last = split(name) or [""]
    if not stem or not _IN_NAMES.fullmatch(last) or "per" in stem:
        return fold(name), None
    return "".join(stem[:-1] if stem[-1] == "in" else stem), last


def may_label(key: str) -> bool:
    return fold(key).endswith((*_UNIT_KEYS, *_ABOUT_KEYS, *_CURRENCY_KEYS))


def is_currency(key: str) -> bool:
    return fold(key) in _CURRENCY_KEYS


def labels(record: dict[str, Any], stem: str, unit: str) -> Iterator[tuple[str, str]]:
    """The keys of a record that give the unit of its quantity `stem`, with what they say."""
    for key, label in record.items():
        name = fold(key)
        if isinstance(label, dict) and name in _ABOUT_KEYS:
            for inner, said in label.items():
                if isinstance(said, str) and fold(inner) in (stem, *(stem + end for end in _UNIT_KEYS)):
                    yield key, said
        if not isinstance(label, str) or not label:
            continue
        if name.removeprefix(stem) in _UNIT_KEYS:
            # A bare "unit" may be a flat's number, or belong to another quantity.
            if name.startswith(stem) or label.lower() == "imperial" or _scale(label, unit):
                yield key, label
        elif is_currency(
            name.removeprefix(stem).removeprefix(stem.removesuffix(unit.lower()))
        ) and re.fullmatch("[A-Z]{3}", unit):
            yield key, label


def same(one: str, other: str) -> bool:
    return one == other or (_scale(one, other) or _scale(other, one)) == _AS_IT_IS


def read_quantity(value: Any, unit: str, stated: list[str]) -> Decimal:
    """`stated` holds the units that the value's key and neighbours give it."""
    return agree(readings(value, unit, stated))


def readings(value: Any, unit: str, stated: list[str]) -> list[Reading]:
    if isinstance(value, list) and value:
        found = [reading for item in value for reading in readings(item, unit, stated)]
        if len(value) > 1 and sum(not reading.converted for reading in found) != 1:
            raise Unreadable("shape", "expected one quantity")  # these may be several things' amounts
        return found
    own: list[str] = []
    if isinstance(value, dict):
        amounts = [item for key, item in value.items() if fold(key) in _AMOUNT_KEYS]
        own = [item for key, item in value.items() if fold(key) in (*_UNIT_KEYS, *_CURRENCY_KEYS)]
        if len(amounts) != 1 or len(value) != 1 + len(own) or not all(isinstance(item, str) for item in own):
            raise Unreadable("shape", "expected a number, or a value with its unit")
        value = amounts[0]
    if isinstance(value, str) and len(value) <= 100:
        text = narrow(value)
        if suffixed := _WITH_UNIT.fullmatch(_CURRENCY_FIRST.sub(r"\2 \1", text) if unit.isupper() else text):
            value, own = suffixed[1], [*own, suffixed[2]]
    if own:  # a unit that comes with the number outranks the one in its key
        stated = [*own, *(label for label in stated if not isinstance(label, Named))]
    number = read_number(value)
    if not stated:
        raise _refuse("the reply does not say what unit this is in")
    if not all(same(label, stated[0]) for label in stated):
        raise _refuse("the reply gives two different units for this")
    scale = _AS_IT_IS if stated[0] == unit else _scale(stated[0], unit)
    if scale is None:
        raise _refuse(f"the unit does not convert to {unit} in exactly one way")
    slack = Decimal(5).scaleb(int(number.as_tuple().exponent) - 1) * scale[0]
    if scale == _AS_IT_IS:
        return [Reading(number, slack, False)]
    return [Reading(_ROUNDED.plus(number * scale[0] + scale[1]), slack, True)]


class Named(str):
    """A unit that comes from a key's name."""


def agree(found: list[Reading]) -> Decimal:
    """One quantity given in several units: take the one that needs no conversion, or the most exact."""
    best = min(found, key=lambda reading: (reading.converted, reading.slack))
    for other in found:
        if abs(other.amount - best.amount) > (other.slack + best.slack if other.converted else 0):
            raise _refuse("the reply gives different amounts for this")
    return best.amount


@cache
def _registry() -> Any:
    import pint

    return pint.UnitRegistry(non_int_type=Decimal)


def _scale(label: str, unit: str) -> tuple[Decimal, Decimal] | None:
    """The factor and the offset from one unit to another, if there is exactly one such pair."""
    label = narrow(label).removesuffix(".")
    if label == unit or (label.lower() == unit.lower() and _ANY_CASE.fullmatch(unit)):
        return _AS_IT_IS
    # pint evaluates expressions, so nothing but a name, or one name per another, reaches it.
    if not re.fullmatch(r"°?[^\W\d]{1,24}(/[^\W\d]{1,24})?", label):
        return None
    return _convert(label, unit)


@lru_cache(1024)
def _convert(label: str, unit: str) -> tuple[Decimal, Decimal] | None:
    from pint import PintError

    registry, scales = _registry(), set()
    for spelling in {label, label.lower().replace("kgs", "kg")}:
        try:
            zero, one = (registry.Quantity(Decimal(n), spelling).to(unit).magnitude for n in (0, 1))
        except (PintError, ValueError, TypeError, AttributeError, ArithmeticError):
            continue
        for part in spelling.split("/"):
            prefix, name, _ = registry.parse_unit_name(registry.get_name(part))[0]
            if prefix not in _PREFIXES or _DISPUTED.fullmatch(name):
                return None
        scales.add((one - zero, zero))
    return scales.pop() if len(scales) == 1 else None

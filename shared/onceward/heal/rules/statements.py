"""Units, currencies, scales, time zones and calendars that a reply states, known by their values."""

import re
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from onceward.heal.rules import currencies, reports, units
from onceward.heal.rules.facts import GENERAL, Fact, is_past
from onceward.heal.rules.words import terms, vocabulary
from onceward.util.reading import dates

_UNIT = vocabulary("unit uom measure measured measurement denomination denominated expressed scale basis")
_CURRENCY = vocabulary("currency currencies ccy curr cur")
_ZONE = vocabulary("timezone tz tzid zone offset gmtoffset utcoffset")
_DIGITS = vocabulary("scale exponent decimal precision")
_FACTOR = vocabulary("multiplier multiple mult divisor divider scaling factor nominal per denominator")
LABELS = _UNIT | _CURRENCY | _ZONE | _DIGITS | _FACTOR | vocabulary("calendar sign negative")
_NO_SUBJECT = GENERAL | LABELS
_NO_SUBJECT |= vocabulary(
    "iso alpha numeric name symbol id time"
    "  utc gmt place digit minor iana abbreviation local"
    " counted displayed converted shown quoted encoding notation representation"
)
_SCALES = {
    word: scale
    for scale, spellings in {
        "minor": "cent minor pence penny pennies paise paisa kobo centavo subunit smallest lowest",
        "major": "major dollar",
        "thousand": "thousand 000 000s",
        "million": "million mn mio",
        "billion": "billion bn",
        "hundred": "hundred",
        "fraction": "micro milli milliunit nano tenth hundredth thousandth satoshi sat wei gwei lakh crore",
        "bp": "bp bps permille",
    }.items()
    for word in vocabulary(spellings)
}
_PERIODIC = vocabulary("period interval frequency cycle per basis recurring billed charged paid")
_PERIODS = {
    word: spellings.split()[0]
    for spellings in (
        "year yearly annual annually annum",
        "month monthly",
        "week weekly biweekly",
        "hour hourly",
        "day daily night nightly",
        "stay",
    )
    for word in spellings.split()
}
_EACH = vocabulary("ea each pc pcs pce piece item unit count standard default auto none")
_OF_TIME = vocabulary("time timestamp timezone tz clock date datetime")
_NOTATION = vocabulary("format encoding representation notation")
_PACKS = vocabulary("case cs box boxes bx carton ctn pallet plt pack pk dozen dz doz gross crate bundle")
_SYSTEMS = {"imperial": "imperial", "us": "imperial", "english": "imperial", "customary": "imperial"}
_SYSTEMS |= {"avoirdupois": "imperial", "uk": "imperial"}
_SYSTEMS |= {"metric": "metric", "si": "metric"}
_IANA = re.compile(
    r"(Africa|America|Antarctica|Asia|Atlantic|Australia|Europe|Indian|Pacific|Etc|US)/[\w/+-]+"
)
_SAID_IN = re.compile(r"\b(?:in|per) ((?:[\w$€£°/]+ ?){1,3})")
_OF_VALUES = re.compile(
    r"\b(amounts?|values?|prices?|figures?|totals?|all|are|expressed|reported|quoted|shown)\b"
)


class Statement(NamedTuple):
    fact: Fact
    kind: str
    """A dimension such as "mass", or "currency", "scale", "digits", "pack", "system", "period" or "zone".
    "unit" is for a label that is in no table."""
    meaning: str
    subject: frozenset[str]
    """What its key, and the keys above it, say it is the unit of. Empty for `meta.currency`."""
    labelled: bool
    """Its key calls it a unit. One that is known only by its value can refuse a reply, but not convert it."""


def scale_in(words: tuple[str, ...]) -> str | None:
    return next((_SCALES[word] for word in words if word in _SCALES), None)


def period_in(words: tuple[str, ...]) -> str | None:
    return next((_PERIODS[word] for word in words if word in _PERIODS), None)


def stated(fact: Fact) -> Iterator[Statement]:
    value, holder = fact.value, fact.holder
    if holder.past or isinstance(value, dict):
        return
    found: tuple[tuple[str, str], ...] = ()
    words = fact.words
    # In `units: {"weight": "lb"}` and `currency: {"code": "JPY"}`, the key above is the label.
    cues = LABELS.intersection(words)
    if (
        not cues
        and len(words) > 1
        and words[-1] == "in"
        and not {"check", "logged", "opt", "sign"} & {*words}
    ):
        cues, words = frozenset({"basis"}), (*words, "unit")  # as in `quantity_in` and `counted_in`
    if not cues and not holder.near and isinstance(value, str):
        cues = LABELS.intersection(holder.name[-1:]) - _FACTOR
        cues = cues if cues <= _UNIT or _NO_SUBJECT.issuperset(words) else frozenset()
    if (
        isinstance(value, str)
        and len(value) <= 40
        and not _PERIODIC.isdisjoint(words)
        and (period := period_in(terms(value)))
    ):
        yield Statement(fact, "period", period, holder.subject - _PERIODIC, True)
    if isinstance(value, str) and len(value) <= 40:
        found = _in_label(value.strip(), cues, words)
    elif value is False and words in (("metric",), ("is", "metric"), ("use", "metric")):
        found = (("system", "imperial"),)
    elif value is True:
        found = _in_flag(words)
    elif cues and type(value) in (int, float, Decimal):
        found = _in_number(str(value), cues, words)
    subject = (holder.subject | frozenset(words)) - _NO_SUBJECT if found else frozenset()
    if not found and not holder.subject and isinstance(value, str | list) and (text := reports.prose(fact)):
        found, cues = tuple(_in_prose(text)), frozenset()
    if found and not is_past(words):
        if value is True:
            subject = frozenset(word for word in subject if word not in _SCALES and word not in _SYSTEMS)
        for kind, meaning in found:
            yield Statement(fact, kind, meaning, subject, bool(cues))


@lru_cache(4096)
def _in_label(label: str, cues: frozenset[str], key: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    if not label:
        return ()
    if "calendar" in cues:
        return (("calendar", calendar),) if (calendar := dates.other_calendar(label)) else ()
    if _IANA.fullmatch(label) or label in ("UTC", "GMT") or (cues & _ZONE and _is_zone(label, key)):
        return (("zone", label),)
    if "local" in terms(label) and not _OF_TIME.isdisjoint(key):
        return (("zone", "local"),)
    if label.upper().startswith("YYYY-DD"):
        return (("calendar", "another order"),)
    if (
        not _NOTATION.isdisjoint(key)
        and re.search(r"\b(raw|scaled|fixed.point|minor|cents|micros|bcd)\b", label.replace("_", " "), re.I)
        and key[-1] in _NOTATION
    ):
        return (("scale", "minor" if label.lower() in ("cents", "minor", "minor_units") else "unknown"),)
    if "sign" in cues and label.lower() in ("-", "negative", "minus", "-1"):
        return (("scale", "negative"),)
    if re.fullmatch(r"-?[\d.]+", label):
        return _in_number(label, cues, key)
    is_unit, said = bool(cues & _UNIT), terms(label)
    if label == "k" and (is_unit and "temp" not in "".join(key)):
        return (("scale", "thousand"),)
    if known := units.known(label, expected=is_unit):
        return (known,)
    found = []
    for part in (label, *(re.split(r"[\s_/,()-]+", label) if is_unit or cues & _CURRENCY else ())):
        if code := currencies.named(part, expected=bool(cues & _CURRENCY) or (is_unit and part.isupper())):
            found.append(("currency", code))
            break
    plain = all(
        word in _SCALES or word in ("in", "of", "unit") or word.upper() in currencies.COMMON for word in said
    )
    if (scale := scale_in(said)) and (
        cues
        or (
            plain
            and (scale != "major" and said[0] not in ("micro", "nano", "sat", "minor", "mn", "000", "lowest"))
        )
    ):
        found.append(("scale", scale))
    elif cues & (_UNIT | _FACTOR) and (
        re.search(r"(^|per |/)10+\b|basis.?point", label.lower()) or label in ("K", "M")
    ):
        found.append(("scale", "bp" if "basis" in label.lower() else label))
    if (is_unit or "system" in key or label.lower() == "imperial") and said and said[0] in _SYSTEMS:
        found.append(("system", _SYSTEMS[said[0]]))
    elif (is_unit or "per" in cues) and not _PACKS.isdisjoint(said):
        found.append(("pack", label))
    if not found and cues & _CURRENCY and label != "$" and _NO_SUBJECT.issuperset(key[-1:]):
        spelled_out = key[-1] in ("name", "symbol", "id", "format", "type", "mode", "source")
        return () if spelled_out else (("currency", label),)
    if (
        not found
        and key[-1:] in (("scale",), ("scaling",))
        and len(key) > 1
        and label.lower() not in ("none", "linear", "unit", "units")
    ):
        return (("scale", "unknown"),)
    return tuple(found) or ((("unit", label),) if is_unit and "basis" not in cues else ())


def _is_zone(label: str, key: tuple[str, ...]) -> bool:
    """A shipping `zone` and a page's `offset` are not time zones."""
    return not {"timezone", "tz", "tzid", "time", "utc", "gmt", "gmtoffset", "utcoffset"}.isdisjoint(
        key
    ) or bool(re.fullmatch(r"(UTC|GMT)?[+-]\d\d?:\d\d|[A-Z]{1,3}[SDE]T", label))


def _in_flag(key: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    """As in `amounts_in_cents: true`."""
    if (scale := scale_in(key)) and ("in" in key or "unit" in key):
        return (("scale", scale),)
    if "local" in key and not _OF_TIME.isdisjoint(key):
        return (("zone", "local"),)
    if "negative" in key and "allow" not in key:
        return (("scale", "negative"),)
    return (("system", "imperial"),) if "imperial" in key else ()


def _in_number(text: str, cues: frozenset[str], key: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    if cues & _ZONE:
        return (("zone", text),) if _is_zone(text, key) else ()
    if cues & _DIGITS or {"minor", "unit"} <= set(key) or "mult" in key:
        if re.fullmatch(r"-?[1-9]|1[1-8]", text):
            return (("digits", text),)
    elif cues & _CURRENCY and (key[-1] in cues or key[-1] in ("code", "numeric")):
        return (("currency", currencies.named(text, expected=True) or text),)
    # `units: 100` is as likely a count, and `per_page` is no scale.
    scales = cues & (_FACTOR | {"scale"}) or (
        key[-1] == "unit" and len(key) > 1 and key[0] in ("price", "rate")
    )
    factor = key[-1] in ("multiplier", "divisor") and not re.fullmatch(r"[01](\.0*)?", text)
    if factor or (scales and "page" not in key and re.fullmatch(r"10+(\.0+)?|0\.0*1", text)):
        return (("scale", text),)
    return ()


def _in_prose(text: str) -> Iterator[tuple[str, str]]:
    """As in "All amounts are in thousands of euros"."""
    if re.search(
        r"\btimes?(tamps)? (are |is |shown |given )+(in )?(local|utc|gmt|[a-z]+ time|[a-z]{1,3}[sde]t)\b",
        text,
    ):
        yield "zone", "local" if "local" in text else "in words"
    for phrase in _SAID_IN.findall(text):
        for word in phrase.split():
            scale = scale_in(terms(word))
            if scale and scale != "major" and word != "000":
                yield "scale", scale
            elif code := currencies.named(word, expected=False):
                yield "currency", code
            elif word == "imperial":
                yield "system", word
            elif (known := units.known(word, expected=False)) and _OF_VALUES.search(text):
                yield known


def may_be_unit(label: str) -> bool:
    """Not a flat's number, and not a word for "one of them"."""
    return not re.search(r"^\W?\d|\d\d|^\w\d$| \w?\d", label) and _EACH.isdisjoint(terms(label))


def is_number(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch(r"-?\d[\d.,]{0,30}", value))
    return type(value) in (int, float, Decimal)

"""Keys that may hold a declared field's real value: it was renamed, moved or corrected."""

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

from onceward.heal.rules import reports, signs, statements, synonyms, units, words
from onceward.heal.rules.facts import GENERAL, Fact, is_past
from onceward.heal.rules.words import FILLER, terms, vocabulary
from onceward.heal.shapes import NUMBERS, Field
from onceward.util.reading import dates, numbers

_CORRECTED = vocabulary("""
    corrected correction revised revision amended amendment override overridden restated rescheduled
    adjusted new updated actual true current latest effective change changed
""")
_RESTATING = vocabulary("meta summary detail data result current latest live extra attribute")
_OF_THE_REPLY = (GENERAL | FILLER) - {"amount"} | vocabulary(
    "total timestamp version created updated currency unit title"
)
_RESOLVED = vocabulary("requested resolved canonical matched returned")
_IDS = vocabulary("id sku number code symbol key")
_NO_DATA = re.compile(r"(missing|fill|null|no ?data|sentinel|invalid|unknown)( data)? ?(value|marker|code)?")
_MEASURES = vocabulary("cent minor usd eur gbp kg g lb km m cm ms second minute hour day pct percent total")
_BOOKKEEPING = vocabulary("""
    created creation updated modified changed edited timestamp ts generated fetched retrieved served server
    request requested response cached cache synced sync indexed accessed viewed reset version sunset as now
    refreshed processed
""")
_BESIDE = signs.NOTES | vocabulary("link error permission scope meta limit quota token header")
_TO_COME = vocabulary("""
    due next renew renewal expire expiry expiration until deadline expected estimated scheduled planned
    promised
""")
_PAIRED = ("value", "values", "identifier", "amount", "cents", "amount_cents", "date", "number")
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./-]\d\d?[./-]\d{4}|(\d\d? \w{3,9}|\w{3,9} \d\d?,) \d{4}")
_LOOKS = {"email": re.compile(r"[^@\s]+@[^@\s]+"), "phone": re.compile(r"\+\d[\d ()-]{7,}")}


def may_hold(field: Field, facts: Iterable[Fact], *, loosely: bool) -> Iterator[Fact]:
    """The keys that an absent field may have become. `loosely` is for keys in the field's own record."""
    for fact in facts:
        holder, value = fact.holder, fact.value
        if value == "" or value == [] or value == {} or _is_default(field, fact):
            continue
        if not loosely and reports.is_own_status(fact.key, value):
            continue
        if _labels_it(field, fact):
            yield fact
            continue
        close = loosely and not holder.subject
        for own in dict.fromkeys((*field.keys, field.name)):
            if words.fold(own) == words.fold(fact.key) or (
                _fits(field, value)
                and (_means(own, fact.words, holder.name) or (close and words.resembles(own, fact.key)))
            ):
                yield fact
                break
        else:
            if _is_of_its_kind(field, fact, close=close):
                yield fact


def _labels_it(field: Field, fact: Fact) -> bool:
    """As in `custom_fields: [{"name": "isbn", "value": "978"}]`."""
    if fact.key not in ("name", "key", "type", "label", "field") or not isinstance(fact.value, str):
        return False
    content = fact.holder.content
    paired = not fact.holder.near and any(content.get(key) for key in _PAIRED)
    return paired and _means(field.name, terms(fact.value), ())


def _is_default(field: Field, fact: Fact) -> bool:
    negated = not {"non", "not", "no"}.isdisjoint(fact.words)
    return type(fact.value) is type(field.default) and fact.value == field.default and not negated


def _fits(field: Field, value: Any) -> bool:
    """`signed_at` is not `signed_by`, and `tax_id` is not `tax`."""
    kind = field.shape.kind
    if isinstance(value, dict | list):
        return True
    if isinstance(value, bool):
        return value or kind == "bool"
    if isinstance(value, str) and dates.ISO_DATE.match(value):
        return kind not in ("str", *NUMBERS) or not {"at", "date", "time", "on"}.isdisjoint(terms(field.name))
    if isinstance(value, str) and kind in (*NUMBERS, "date", "datetime"):
        return bool(re.search(r"(?<![\w/-])\d", value[:100]))
    return True


def _is_of_its_kind(field: Field, fact: Fact, *, close: bool) -> bool:
    """Whether an undeclared value could be the field's, whatever its key is called.

    A date may be any absent date, unless its key is one that replies carry about themselves. Text and bare
    numbers are too common for that, so their keys must share a word with the field.
    """
    shape, value, holder = field.shape, fact.value, fact.holder
    own, key = frozenset(terms(field.name)), frozenset(fact.words)
    if isinstance(value, dict) or key & _BOOKKEEPING - own or _BESIDE.intersection(holder.name) - own:
        return False
    if shape.kind in ("date", "datetime"):
        unlike = {_tense(own), _tense(key)} == {"past", "future"}
        return _is_date(value, key) and not unlike and not (holder.past and holder.entity)
    if shape.kind == "list":
        if not isinstance(value, list) or holder.entity or is_past(fact.words) or key & _BESIDE:
            return False
        return shape.parts[0].kind != "record" or isinstance(value[0], dict)
    if holder.past or not _fits(field, value):
        return False
    if shape.kind == "choice" and isinstance(value, str) and len(value) > 2 and not holder.entity:
        return any(words.fold(value) == words.fold(str(choice)) for choice in shape.choices)
    for word, pattern in _LOOKS.items():
        if word in own and isinstance(value, str) and pattern.fullmatch(value[:200]):
            return close
    if (shape.kind in NUMBERS and not statements.is_number(value)) or (shape.kind == "bool") != isinstance(
        value, bool
    ):
        return False
    if close and (
        _head(fact.words) & synonyms.of(_head(terms(field.name)))
        or (field.unit and units.in_name(fact.key)[1] == field.unit)
    ):
        return (
            key.isdisjoint(("id", "url"))
            and not any(word.isdigit() for word in key | own)
            and not is_past(fact.words)
        )
    telling = synonyms.of(own - FILLER - _MEASURES - GENERAL)
    return (
        not holder.entity
        and len(key) == 1
        and not holder.near
        and any(word in telling for word in (*key, *holder.name))
    )


def _head(name: tuple[str, ...]) -> frozenset[str]:
    """What a name is a kind of: `driver_note` is a note."""
    return frozenset([word for word in name if word not in FILLER and word not in _MEASURES][-1:])


def _tense(name: frozenset[str]) -> str:
    """`paid_on` tells what happened, and `due_on` what is to come, so neither is the other."""
    if name & _TO_COME:
        return "future"
    return "past" if any(word.endswith("ed") or word in ("paid", "sent", "sold") for word in name) else ""


def _is_date(value: Any, key: frozenset[str]) -> bool:
    if type(value) is int:
        return 10**9 <= value < 4 * 10**12 and key.isdisjoint(("id", "number", "size", "byte", "count"))
    return isinstance(value, str) and bool(_DATE.match(value))


@lru_cache(4096)
def _means(field: str, key: tuple[str, ...], under: tuple[str, ...]) -> bool:
    """Whether the key, read with the key above it, has a word for each of the field's."""
    named = terms(field.replace("line_2", "line2"))
    if "line2" in field.lower().replace("_", ""):
        named = ("line2",)
    named = units.without_unit(field) if units.in_name(field)[1] else named
    wanted = [word for word in named if word not in FILLER | _MEASURES | {"to", "for", "in", "the", "count"}]
    if key[-1:] in (("id",), ("url",)) and key[-1] not in named and not set(key[:-1]) <= set(wanted):
        return False

    def among(word: str, others: Iterable[str]) -> bool:
        return any(other in synonyms.of([word]) or words.akin(word, other) for other in others)

    return any(among(word, key) for word in wanted) and all(among(word, key + under) for word in wanted)


def moved(field: Field, facts: Iterable[Fact]) -> Iterator[Fact]:
    """For a field that is null: its name elsewhere, with a value. One word, such as `name`, is too common."""
    own = terms(field.name)
    if len(set(own) - FILLER) > 1:
        yield from (fact for fact in facts if fact.words == own and fact.value and not fact.holder.past)


def correcting(facts: Iterable[Fact]) -> list[Fact]:
    """The few facts that `overrides` needs to see."""
    return [
        fact
        for fact in facts
        if not (fact.holder.past or isinstance(fact.value, dict | list | bool))
        and (_may_correct(fact.words, fact.holder.name) or _restates(fact))
    ]


def _restates(fact: Fact) -> bool:
    """A key of a block such as `summary` or `meta`, which speaks of the record itself."""
    holder = fact.holder
    return (
        not holder.near and _RESTATING.issuperset(holder.name) and bool(holder.parent and holder.parent.near)
    )


@lru_cache(4096)
def _may_correct(key: tuple[str, ...], under: tuple[str, ...]) -> bool:
    corrects = not (_CORRECTED.isdisjoint(key + under) and _RESOLVED.isdisjoint(key)) and not is_past(key)
    return corrects or bool(_NO_DATA.fullmatch(" ".join(key)))


def overrides(field: Field, value: Any, fact: Fact) -> bool:
    """Whether the fact corrects the field's value, or says that this value stands for no data."""
    if _NO_DATA.fullmatch(" ".join(fact.words)):
        return field.shape.kind in NUMBERS and bool(value) and same(value, fact.value)
    own = set(terms(field.name))
    if not fact.holder.subject <= _CORRECTED | own and not _CORRECTED.isdisjoint(fact.holder.name):
        return False  # a `latest_invoice` is another thing, and a `scheduled_change` is still to come
    if not _may_correct(fact.words, fact.holder.name):
        return set(fact.words) == own and not own <= _OF_THE_REPLY and not same(value, fact.value)
    rest = set(fact.words) - _CORRECTED - (GENERAL - own)
    if not rest:  # as in `gate_change: {"new": "B2"}`
        rest = (
            set(fact.holder.name) - _CORRECTED
            if "from" not in fact.words
            and not _CORRECTED.isdisjoint(fact.holder.name)
            and fact.words in (("to",), ("new",), ("value",))
            else rest
        )
    if not _RESOLVED.isdisjoint(fact.words):  # another record was asked for, or is the real one
        names_it = terms(field.name)[-1] in _IDS and {*fact.words} - _RESOLVED in (own, {"id"})
        return names_it and not same(value, fact.value)
    if not own.isdisjoint(_CORRECTED) or own <= {"id", "name", "type"} or fact.value == "":
        return False
    if not rest or not (own - FILLER - _MEASURES or own) <= rest <= own | _MEASURES:
        return False
    if "change" in fact.words and field.shape.kind in NUMBERS:
        return False  # `price_change` is a difference
    is_time = fact.words[-1] in ("at", "on", "by") or fact.words[-1] == "updated"
    return not (is_time and fact.words[-1] not in own) and not same(value, fact.value)


def same(one: Any, other: Any) -> bool:
    texts = str(one), str(other)
    if all(numbers.PLAIN.fullmatch(text) for text in texts):
        return Decimal(texts[0]) == Decimal(texts[1])
    return words.fold(texts[0]) == words.fold(texts[1])

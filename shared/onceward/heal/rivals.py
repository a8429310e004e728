"""Keys that may hold a declared field's real value: it was renamed, moved or corrected."""

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

from onceward.heal.rules import reports, words
from onceward.heal.rules.facts import GENERAL, Fact, is_past
from onceward.heal.rules.words import FILLER, terms, vocabulary
from onceward.heal.shapes import NUMBERS, Field
from onceward.util.reading import dates, numbers

_CORRECTED = vocabulary("""
    corrected correction revised revision amended amendment override overridden restated rescheduled adjusted
    new updated actual true
""")
_RESTATING = vocabulary("meta summary detail data result current latest live extra attribute")
_OF_THE_REPLY = (GENERAL | FILLER) - {"amount"} | vocabulary(
    "total timestamp version created updated currency unit title"
)
_NO_DATA = re.compile(r"(missing|fill|null|no ?data|sentinel|invalid|unknown)( data)? ?(value|marker|code)?")
_MEASURES = vocabulary("cent minor usd eur gbp kg g lb km m cm ms second minute hour day pct percent total")
_SAME = [
    vocabulary(line)
    for line in """
    phone telephone tel mobile cell msisdn
    email mail
    zip postal postcode zipcode
    quantity qty
    tax vat gst duty
    discount rebate coupon promo promotion markdown saving voucher
    fee charge commission surcharge
    price cost fare
    currency ccy
    tip gratuity
    refund refunded reimbursed
    expire expiry expiration expired until end lapse thru
    due deadline
    start begin since commence effective
    cancel cancelled canceled cancellation terminated termination voided
    completed finished closed resolved done ended
    eta arrival
    delay late
    note comment remark memo
    apartment apt suite flat line2
    state province region
    city town locality
    company organization organisation employer org
    owner assignee assigned
    surname family lastname
    birth dob birthday born
    """.strip().splitlines()
]
_CANONICAL = {word: min(group) for group in reversed(_SAME) for word in group}


def may_hold(field: Field, facts: Iterable[Fact], *, loosely: bool) -> Iterator[Fact]:
    """The keys that an absent field may have become. `loosely` is for keys in the field's own record."""
    for fact in facts:
        holder, value = fact.holder, fact.value
        if value == "" or value == [] or value == {} or _is_default(field, value):
            continue
        if not loosely and reports.is_own_status(fact.key, value):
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
            if close and isinstance(value, str) and _is_unmistakable(field, value):
                yield fact


def _is_default(field: Field, value: Any) -> bool:
    return type(value) is type(field.default) and bool(value == field.default)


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


def _is_unmistakable(field: Field, value: str) -> bool:
    """A value that is plainly of the field's own kind, whatever its key is called."""
    if field.shape.kind == "choice":
        return len(value) > 2 and value != field.default and value in field.shape.choices
    return terms(field.name)[-1:] == ("email",) and bool(re.fullmatch(r"[^@\s]+@[^@\s]+", value[:200]))


@lru_cache(4096)
def _means(field: str, key: tuple[str, ...], under: tuple[str, ...]) -> bool:
    """Whether the key, read with the key above it, has a word for each of the field's."""
    named = terms(field.replace("line_2", "line2"))
    if "line2" in field.lower().replace("_", ""):
        named = ("line2",)
    wanted = [word for word in named if word not in FILLER and word not in _MEASURES]
    if key[-1:] in (("id",), ("url",)) and key[-1] not in named and not set(key[:-1]) <= set(wanted):
        return False

    def among(word: str, others: Iterable[str]) -> bool:
        return any(
            _CANONICAL.get(word, word) == _CANONICAL.get(other, other) or words.akin(word, other)
            for other in others
        )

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
    corrects = not _CORRECTED.isdisjoint(key + under) and not is_past(key)
    return corrects or bool(_NO_DATA.fullmatch(" ".join(key)))


def overrides(field: Field, value: Any, fact: Fact) -> bool:
    """Whether the fact corrects the field's value, or says that this value stands for no data."""
    if _NO_DATA.fullmatch(" ".join(fact.words)):
        return field.shape.kind in NUMBERS and bool(value) and _same(value, fact.value)
    own = set(terms(field.name))
    if not _may_correct(fact.words, fact.holder.name):
        return set(fact.words) == own and not own <= _OF_THE_REPLY and not _same(value, fact.value)
    rest = set(fact.words) - _CORRECTED - (GENERAL - own)
    if not own.isdisjoint(_CORRECTED) or own <= {"id", "name", "type"} or fact.value == "":
        return False
    if not rest or not (own - FILLER - _MEASURES or own) <= rest <= own | _MEASURES:
        return False
    is_time = fact.words[-1] in ("at", "on", "by") or fact.words[-1] == "updated"
    return not (is_time and fact.words[-1] not in own) and not _same(value, fact.value)


def _same(one: Any, other: Any) -> bool:
    texts = str(one), str(other)
    if all(numbers.PLAIN.fullmatch(text) for text in texts):
        return Decimal(texts[0]) == Decimal(texts[1])
    return words.fold(texts[0]) == words.fold(texts[1])

"""Keys by which a reply says that it failed, or that its data is partial, stale or invalid.

A key counts by what it is about. `stale`, `data_is_stale` and `price_stale` (where `price` is declared) speak
of the answer; `partial_refunds_allowed` and a failed attempt in a `history` do not.
"""

import re
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache
from typing import Any

from onceward.heal.rules import signs
from onceward.heal.rules.facts import GENERAL, Fact, Harmless, Holder, is_past
from onceward.heal.rules.words import fold, terms, vocabulary

_LONGEST_TEXT = 2000


def is_fine(value: Any) -> bool:
    return type(value) in (str, int) and bool(signs.FINE.fullmatch(fold(str(value))))


def is_own_status(key: str, value: Any) -> bool:
    """An envelope's "status": "ok", which is not the record's status."""
    words = terms(key)
    return (
        (value is True or is_fine(value)) and not signs.CODES.isdisjoint(words) and GENERAL.issuperset(words)
    )


def truth(value: Any) -> bool | None:
    if type(value) not in (bool, int, str):
        return None
    text = str(value)[:6].lower()
    return True if text in ("true", "1", "yes", "y") else False if text in ("false", "0", "no", "n") else None


def tells_of_failure(key: str, value: Any) -> bool:
    """Whether a declared field itself hands the failure to the caller, as `status: "declined"` does."""
    words = terms(key)
    if not signs.ERRORS.isdisjoint(words):
        return _says_something(value)
    if not signs.GOOD.isdisjoint(words):
        return value is False
    return any(
        word in signs.FAILED or word in signs.ENDED or word == "error" for word in state_in(key, value)
    )


def state_in(key: str, value: Any) -> tuple[str, ...]:
    return terms(value) if isinstance(value, str) and not signs.STATUS.isdisjoint(terms(key)) else ()


def check(
    facts: Iterable[Fact], ours: frozenset[str], harmless: Harmless, *, wrapper: bool, told: bool
) -> None:
    """Raises at the first report.

    Args:
        ours: The words in the names of the declared fields.
        wrapper: The facts stand around the record, not in it.
        told: A declared field already says that something failed, so the details of it are no news.
    """
    successes: dict[int, bool] = {}

    def succeeded(holder: Holder) -> bool:
        if id(holder) not in successes:
            successes[id(holder)] = any(_reports_success(*pair) for pair in holder.content.items())
        return successes[id(holder)]

    for fact in facts:
        holder, words = fact.holder, fact.words
        if holder.past or not (_may_report(words, holder.name) or _is_verdict(fact)):
            continue
        about = holder.subject <= signs.CHECKS or not holder.subject.isdisjoint(ours)
        in_block = wrapper or not holder.near
        if not told and (
            _failure(fact, ours, about) or (about and _bad_code(fact, in_block) and not succeeded(holder))
        ):
            harmless.refuse("error_body", fact, "reports a failure")
        elif _doubtful(fact, ours, about, in_block):
            harmless.refuse("doubtful_data", fact, "reports partial, stale or invalid data")
        elif (not told and not holder.entity and _is_long_bad_result(fact)) or (
            about
            and not told
            and (
                _tells_of_trouble(fact, ours, in_block)
                or (_is_warning(fact) and (holder.near or not succeeded(holder)))
            )
        ):
            harmless.refuse("doubtful_data", fact, "warns about the data")


_TELLING = (
    signs.RECHECK
    | signs.SOUND
    | (
        signs.ERRORS
        | signs.GOOD
        | signs.BAD_FLAGS
        | signs.STATES
        | signs.CODES
        | signs.PROSE
        | signs.NEGATIONS
        | signs.AMENDED
        | signs.SHORTFALL
        | vocabulary("by into to of age available live applied field")
    )
)


@lru_cache(4096)
def _may_report(words: tuple[str, ...], under: tuple[str, ...]) -> bool:
    """Most keys hold none of the words that the rules below look for."""
    return not (_TELLING.isdisjoint(words) and signs.STATES.isdisjoint(under)) and not is_past(words)


def _is_verdict(fact: Fact) -> bool:
    """A value such as "stale" anywhere, or "failed" in `meta`, needs no key to explain it."""
    value, holder = fact.value, fact.holder
    if type(value) is not str or len(value) > 24 or holder.subject or not (said := _state_words(value)):
        return False
    if is_past(fact.words) or not signs.SETTINGS.isdisjoint((*fact.words, *holder.name)):
        return False
    bad = (
        signs.NEVER_GOOD
        if holder.near
        else signs.GRAVE | signs.FAILED | {"unavailable", "expired", "down", "offline"}
    )
    return not bad.isdisjoint(said) and (bad | GENERAL).issuperset(said)


def _state_words(text: str) -> tuple[str, ...]:
    said = terms(text)
    if said in (("on", "request"), ("upon", "request"), ("not", "ready"), ("call", "for", "price")):
        return ("placeholder",)
    return (
        ("stale",)
        if (said[:2] == ("out", "of") and said[2:] in (("date",), ("sync",))) or said == ("last", "known")
        else said
    )


def _reports_success(key: str, value: Any) -> bool:
    words = terms(key)
    if not signs.SUCCESS.isdisjoint(words):
        return truth(value) is True
    if not GENERAL.issuperset(words) or (signs.CODES | signs.NOTES | signs.STATUS).isdisjoint(words):
        return False
    return bool(value or value == 0) and value is not False and is_fine(value)


def _names(words: Iterable[str], telling: frozenset[str], ours: frozenset[str]) -> bool:
    """Whether the key is one of the telling words, said of the reply or of a declared field."""
    rest = set(words) - GENERAL - telling - signs.NEGATIONS - signs.CHECKS
    return any(word in telling and word not in ours for word in words) and rest <= ours


def _failure(fact: Fact, ours: frozenset[str], about: bool) -> bool:
    words, value = fact.words, fact.value
    if not signs.ERRORS.isdisjoint(words) and signs.SETTINGS.isdisjoint(words):
        subject = set(words) - GENERAL - signs.ERRORS - ours
        if not signs.NEGATIONS.isdisjoint(words):
            return value is False
        # `error_rate` and `login_failures` are measurements, and `error_url` is a setting.
        final = words[-1] in signs.ERRORS or (words[-1] in GENERAL and words[-1] != "link")
        return _says_something(value) and (not subject or (final and not _is_number(value)))
    if _names(words, signs.SUCCESS, ours - signs.SUCCESS):
        return truth(value) is False and (
            value is False or not {"count", "shard"} & {*words, *fact.holder.name}
        )
    said = _state(fact, ours)
    if "error" in said or (not signs.FAILED.isdisjoint(said) and (about or not fact.holder.entity)):
        return signs.NEGATIONS.isdisjoint(said)
    return (
        about
        and bool(said)
        and said[0] in signs.NEGATIONS
        and not (signs.GOOD | GENERAL).isdisjoint(said[1:])
    )


def _bad_code(fact: Fact, in_block: bool) -> bool:
    words, text = fact.words, str(fact.value) if type(fact.value) in (str, int) else ""
    if signs.CODES.isdisjoint(words) or not (GENERAL | signs.CODES).issuperset(words) or "count" in words:
        return False
    if words in (("status", "code"), ("result", "code")) and re.fullmatch(r"[EF]|E(RR)?[-_]?\d*", text):
        return True
    if not re.fullmatch(r"-?\d{1,9}", text) or is_fine(text) or fact.holder.subject:
        return False
    if not {"region", "type", "source", "provider", "item", "service", "result"}.isdisjoint(words[:-1]):
        return words[0] == "result"
    explained = "message" in fact.holder.content or "msg" in fact.holder.content
    if re.fullmatch(r"[45]\d\d|206|207|-\d+", text):
        return in_block or explained or words != ("code",)
    return (explained or (in_block and words[-1] != "result" and text != "1")) and words[-1] in signs.CODES


def _state(fact: Fact, ours: frozenset[str]) -> tuple[str, ...]:
    """The words of a value such as `PARTIAL_SUCCESS`, if its key gives the state of something that counts."""
    value = fact.value
    if isinstance(value, list):
        value = " ".join(item for item in value[:10] if isinstance(item, str))
    if not isinstance(value, str) or len(value) > 60 or value.count(" ") > 3 or "/" in value:
        return ()
    if _is_verdict(fact):
        return _state_words(value)
    if signs.STATES.isdisjoint(fact.words):  # as in `quality: {"price": "stale"}`
        return (
            terms(value) if not signs.STATES.isdisjoint(fact.holder.name) and ours >= set(fact.words) else ()
        )
    subject = set(fact.words) - GENERAL - signs.STATES - signs.CHECKS
    if subject <= ours or fact.words[-1] in ("quality", "freshness", "validity"):
        return _state_words(value)
    # `pricing_status` may be "timeout", while `payment_status` may well be "partial".
    return tuple(word for word in terms(value) if word in signs.OF_ANYTHING)


def _doubtful(fact: Fact, ours: frozenset[str], about: bool, in_block: bool) -> bool:
    words, value, holder = fact.words, fact.value, fact.holder
    close = about or not holder.entity
    if about and (_falls_short(fact, ours) or _lacks(fact, ours)):
        return True
    if about and _names(words, signs.AMENDED, ours) and "count" not in words and _says_something(value):
        return truth(value) is None
    if about and "age" in words and "max" not in words and _is_number(value):
        limits = (holder.content.get(key) for key in signs.LIFETIMES)
        return any(_is_number(limit) and value > limit for limit in limits if limit is not None)
    if (signs.SETTINGS - {"rate"}).isdisjoint((*words, *holder.name)):
        negated = not signs.NEGATIONS.isdisjoint(words)
        if _names(
            words, signs.BAD_FLAGS if about else signs.GRAVE | signs.FAILED if close else signs.GRAVE, ours
        ):
            counted = type(value) is int and value > 0 and not (signs.GRAVE | signs.FAILED).isdisjoint(words)
            counted = counted and "timeout" not in words
            listed = isinstance(value, list) and bool(value) and (about and "sample" not in words)
            dated = isinstance(value, str) and words[0] in ("stale", "deleted", "voided", "superseded")
            dated = dated and bool(value) and truth(value) is None and words != ("stale", "at")
            if not negated and (truth(value) is True or (counted and about) or listed or dated):
                return True
        if about and isinstance(value, list) and value and signs.LEFT_OUT.intersection(words) and not negated:
            return True
        if (
            close
            and value is True
            and words[0] in ("need", "require")
            and not signs.RECHECK.isdisjoint(words)
        ):
            return True
        if holder.near and value is False and not negated and words[-1] in signs.SOUND - ours:
            return True
        if about and _lists_fields(fact, ours):
            return True
        if about and words == ("default", "applied") and value:
            return True
        if about and value is True and not negated and not (signs.NEVER_GOOD - ours).isdisjoint(words):
            return True
        if close and _names(words, signs.GOOD, ours) and type(value) is not int and truth(value) is negated:
            return True
    if about and signs.MOVED.fullmatch(" ".join(words)) and _says_something(value):
        return True
    said = _state(fact, ours)
    if not said or not signs.NEGATIONS.isdisjoint(said):
        return False
    bad = signs.GRAVE - {"error"} if close else signs.GRAVE - {"partial", "incomplete", "error"}
    if close:
        bad |= signs.NOT_READY
    if about:
        bad |= signs.DOUBTFUL
        if not signs.STATUS.isdisjoint(words) and GENERAL.issuperset(words) and not holder.subject:
            bad |= signs.UNFINISHED if in_block else frozenset() if "status" in ours else signs.ENDED
        if not ours.isdisjoint(set(words) - GENERAL) and not signs.STATUS.isdisjoint(words):
            bad |= {"unknown", "tbd"}
        if words in (("record", "type"), ("result", "type"), ("response", "type")):
            bad |= {"quote", "draft", "template", "sample"}
        if "ack" in words:
            bad |= signs.WARNINGS
        if signs.STATUS.isdisjoint(words) and not {"source", "quality", "freshness"}.isdisjoint(words):
            bad |= {"delayed", "default"}
        if not {"quality", "confidence", "accuracy", "reliability"}.isdisjoint(words):
            bad |= {"low", "poor", "questionable"}
    return any(word in bad and word not in ours for word in said)


def _falls_short(fact: Fact, ours: frozenset[str]) -> bool:
    """A number by which the reply measures itself: its coverage, its lag, the sources that answered."""
    words, text = {*fact.words}, str(fact.value)[:12].removesuffix("%")
    rest = (
        words
        - signs.SHORTFALL
        - GENERAL
        - ours
        - {"second", "percent", "pct", "ratio", "score", "replication"}
    )
    if rest or words & ours & signs.SHORTFALL or not re.fullmatch(r"\d+(\.\d+)?", text):
        return False
    number = float(text)
    if words & {"coverage", "completeness"}:
        return number < 1 or 1 < number < 100
    if "confidence" in words:
        return number < 0.5
    if "lag" in words:
        return "second" in words and number > 300
    content = fact.holder.content
    wanted = (content.get(key) for key in _asked_of(fact.key))
    return bool(words & signs.SHORTFALL) and any(type(total) is int and total > number for total in wanted)


def _asked_of(key: str) -> list[str]:
    """For `sources_responded`: `sources_queried`, `sources_total` and so on."""
    answered = "responded|responding|successful|reporting"
    return [re.sub(answered, word, key) for word in ("total", "queried", "expected", "requested")]


def _is_long_bad_result(fact: Fact) -> bool:
    """A state that is given as a sentence, such as `parse_result: "corrupt after record 4120"`."""
    if fact.words[-1] not in signs.STATUS or not isinstance(fact.value, str) or fact.value.count(" ") < 3:
        return False
    return bool(signs.TROUBLE.search(signs.HARMLESS_PHRASE.sub("", _text(fact.value))))


def _lists_fields(fact: Fact, ours: frozenset[str]) -> bool:
    """As `locked_out_fields: ["price"]`: a reply seldom singles out a declared field to praise it."""
    if not isinstance(fact.value, list) or "field" not in fact.words:
        return False
    said = {*fact.words} - GENERAL
    names = (terms(item) for item in fact.value[:100] if isinstance(item, str))
    return (
        bool(said) and said.isdisjoint(signs.CHOSEN) and any(name and ours.issuperset(name) for name in names)
    )


def _lacks(fact: Fact, ours: frozenset[str]) -> bool:
    """As `price_available: false` and `up_to_date: false` do."""
    words = {*fact.words}
    if fact.value is not False:
        return False
    if fact.words in (("up", "to", "date"), ("is", "up", "to", "date"), ("result",), ("data", "available")):
        return True
    if words - {"is", "data"} == {"live"} and "data" in words:
        return True
    subject = words - {"available", "is"}
    return "available" in words - ours and bool(subject - GENERAL) and subject <= ours | GENERAL


def prose(fact: Fact) -> str:
    """The text of a note, in lower case. A record's own `description` is not one."""
    holder, words = fact.holder, fact.words
    in_note = not holder.near and not signs.NOTE_BLOCKS.isdisjoint(holder.name)
    if (signs.PROSE if in_note else signs.NOTES).isdisjoint(words) or words[-1] in ("id", "url", "link"):
        return ""
    items = fact.value if isinstance(fact.value, list) else [fact.value]
    return _text([item for item in items if isinstance(item, str)])


def _tells_of_trouble(fact: Fact, ours: frozenset[str], in_block: bool) -> bool:
    if not set(fact.words) - GENERAL - signs.PROSE <= ours or "disclaimer" in fact.words:
        return False  # a `gift_message` may say anything, and so may a lawyer
    sentences = (each for each in re.split(r"[.;] ", prose(fact)) if not re.search("deprecat|sunset", each))
    text = signs.HARMLESS_PHRASE.sub("", ". ".join(sentences))
    # A record's `notes` may be a person's, about anything.
    personal = not in_block and not {"note", "remark", "reason", "alert", "issue"}.isdisjoint(fact.words)
    if personal and not signs.OF_DATA.search(text) and ours.isdisjoint(re.findall(r"\w{4,}", text)):
        return False
    return bool(signs.TROUBLE.search(text))


def _text(value: Any) -> str:
    if isinstance(value, dict):
        value = [*value.values()]
    if isinstance(value, list):
        return ". ".join(filter(None, (_text(item) for item in value[:50] if not isinstance(item, list))))
    return value[:_LONGEST_TEXT].lower().replace("_", " ") if isinstance(value, str) else ""


def _is_warning(fact: Fact) -> bool:
    """A warning is taken to be about the data, unless it is plainly about the API."""
    if signs.WARNINGS.isdisjoint(fact.words) or not (GENERAL | signs.WARNINGS).issuperset(fact.words):
        return False
    each = fact.value if isinstance(fact.value, list) else [fact.value]
    return not all(not _says_something(item) or signs.HOUSEKEEPING.search(_text(item)) for item in each)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, Decimal)


def _says_something(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_says_something, value.values()))
    if isinstance(value, list):
        return any(map(_says_something, value))
    return bool(value) and not is_fine(value)

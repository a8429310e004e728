"""Dates and times. dateutil fills in and reorders freely, so it only sees text that is known to be whole."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any

from onceward.util.reading import Unreadable, narrow

# Not the year 1, which is how Go and .NET say "no date".
ISO_DATE = re.compile(r"(?!0001)\d{4}-\d\d-\d\d", re.ASCII)
ISO_MOMENT = re.compile(  # not "2026-06-25 09:00-11:00", which may be a period
    ISO_DATE.pattern + r"(T| (?!\d\d:\d\d-))\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?", re.ASCII
)
_CLOCK = re.compile(
    r"(?:T|\bat |(?<![\d:]))(?P<clock>\d\d?:\d\d(?P<seconds>:\d\d(?:\.\d+)?)?(?: ?[ap]\.?m\b\.?)?)"
    r" ?(?P<utc>Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<hours>\d\d)(?P<colon>:)?(?P<minutes>[0-5]\d))?(?![\d:])",
    re.IGNORECASE,
)
_ERAS = {"令和": 2018, "平成": 1988, "昭和": 1925, "民國": 1911, "民国": 1911}
_UNITS_NAMED = re.compile(rf"({'|'.join(_ERAS)})? ?(\d+) ?[年년] ?(\d+) ?[月월] ?(\d+) ?[日일]")
_OTHER_CALENDAR = re.compile(
    r"buddh|hijri|islam|persian|jalali|hebrew|julian|ethiop|coptic|lunar|minguo", re.I
)
_BUDDHIST_YEARS_AHEAD = 543
_YEARS = range(1900, 2200)  # outside it lie placeholders and other calendars
_EPOCH_SECONDS = (10**9, 4 * 10**9)  # 2001 to 2096: narrow enough to tell seconds from milliseconds


def _refuse(message: str) -> Unreadable:
    return Unreadable("date_format", message)


def read_date(value: Any, calendar: Any = None) -> str:
    if isinstance(value, str) and ISO_DATE.fullmatch(value) and not calendar:
        return value
    day, clock = _read(value, calendar)
    if clock and clock.utcoffset() == timedelta(0):
        raise _refuse("an instant in UTC falls on different days in different places")
    return day.isoformat()


def read_moment(value: Any, calendar: Any = None) -> str:
    if isinstance(value, str) and ISO_MOMENT.fullmatch(value) and not calendar:
        return value
    day, clock = _read(value, calendar)
    if clock is None:
        raise _refuse("the time of day is missing")
    return datetime.combine(day, clock).isoformat()


def other_calendar(name: Any) -> str | None:
    return name.lower() if isinstance(name, str) and _OTHER_CALENDAR.search(name) else None


def _read(value: Any, calendar: str | None) -> tuple[date, time | None]:
    if type(value) not in (str, int, float, Decimal) or len(text := narrow(str(value))) > 80:
        raise _refuse("expected a date such as 2026-06-25")
    text = re.sub(r"^/Date\((\d{13})\)/$", r"\1", text)
    text = re.sub(r"(?<=[+-]\d\d:\d\d)\[[\w/+-]+\]$", "", text)  # the offset already fixes the instant
    try:
        if re.fullmatch(r"(\d{10}|\d{13})(\.\d+)?", text):
            moment = _from_epoch(text)
            return moment.date(), moment.timetz()
        text = re.sub(r"^(\d{8})T?(\d\d)(\d\d)(\d\d)(?!\d)", r"\1 \2:\3:\4", text)
        clock = None
        if found := _CLOCK.search(text):
            clock, text = _clock(found), f"{text[: found.start()]} {text[found.end() :]}"
        if calendar:
            text = _gregorian(text, calendar)
        days = {day for day in _days(text.strip(" ,")) if day.year in _YEARS}
    except (ValueError, OverflowError):
        days = set()
    if len(days) > 1:
        raise _refuse("the day and the month could be either way round")
    if not days:
        raise _refuse("expected a whole date with a four-digit year, such as 2026-06-25")
    return days.pop(), clock


def _from_epoch(text: str) -> datetime:
    seconds = Decimal(text) / (1 if Decimal(text) < 10**10 else 1000)
    also_a_date = re.fullmatch(r"20\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d", text)
    if also_a_date or not _EPOCH_SECONDS[0] <= seconds < _EPOCH_SECONDS[1]:
        raise ValueError
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=int(seconds * 10**6))


def _clock(found: re.Match[str]) -> time:
    from dateutil.parser import parse

    zone = UTC if found["utc"] else None
    if found["sign"]:
        if found["sign"] == "-" and not (found["seconds"] or found["utc"]):
            raise _refuse("this could be a time with an offset, or a period")
        offset = timedelta(hours=int(found["hours"]), minutes=int(found["minutes"]))
        if offset > timedelta(hours=14 if found["sign"] == "+" else 12):
            raise ValueError
        zone = timezone(offset if found["sign"] == "+" else -offset)
    return parse(found["clock"].lower().replace(".m.", "m").replace(".m", "m")).time().replace(tzinfo=zone)


def _gregorian(text: str, calendar: str) -> str:
    text, years = re.subn(r"\b2[5-6]\d\d\b", lambda year: str(int(year[0]) - _BUDDHIST_YEARS_AHEAD), text)
    if "buddh" not in calendar or years != 1:
        raise _refuse("the reply names another calendar")
    return text


def _days(text: str) -> set[date]:
    """Every day that the text could mean."""
    from dateutil.parser import parse, parserinfo

    if named := _UNITS_NAMED.fullmatch(text):
        return {date(_ERAS.get(named[1], 0) + int(named[2]), int(named[3]), int(named[4]))}
    if re.fullmatch(r"\d{4}-W\d\d-\d", text):
        return {date.fromisoformat(text)}
    days = set()
    if re.fullmatch(r"\d{8}", text):
        for order in ("%Y%m%d", "%d%m%Y", "%m%d%Y"):
            with suppress(ValueError):
                days.add(datetime.strptime(text, order).date())
        return days
    names = parserinfo()
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b( of\b)?", "", text, flags=re.IGNORECASE)
    if not re.fullmatch(r"[0-9A-Za-z][0-9A-Za-z ,./-]*", text):
        return days
    tokens = re.findall(r"\d+|[A-Za-z]+", text)
    weekdays = {names.weekday(token) for token in tokens} - {None}
    parts = [token for token in tokens if names.weekday(token) is None]
    form = "".join(
        {1: "n", 2: "n", 4: "Y"}.get(len(part), "?") if part.isdigit() else "M" if names.month(part) else "?"
        for part in parts
    )
    if form == "Ynn":
        days = {date(*map(int, parts))}
    elif form in ("nnY", "nMY", "MnY", "YMn") and int(year := parts[form.index("Y")]) in _YEARS:
        days = {parse(" ".join(parts), dayfirst=first).date() for first in (True, False)}
        days = {day for day in days if day.year == int(year)}
    return {day for day in days if weekdays <= {day.weekday()}}

"""Numbers, however their digits are grouped."""

import re
from decimal import Decimal
from typing import Any

from onceward.util.reading import Unreadable, narrow

PLAIN = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d{1,3})?", re.ASCII)
_SCIENTIFIC = re.compile(r"[+-]?(\d+(\.\d+)?|\.\d+|\d,\d+)[eE][+-]?\d{1,3}", re.ASCII)
_LARGEST_EXPONENT = 300


def _style(group: str, point: str) -> tuple[re.Pattern[str], str, str]:
    g, p = re.escape(group), re.escape(point)
    lakhs = r"|[1-9]\d?(,\d\d)+,\d{3}" if group == "," else ""
    whole = rf"(\d+|[1-9]\d{{0,2}}({g}\d{{3}})+{lakhs})"
    return re.compile(rf"[+-]?({whole}({p}\d+)?|{p}\d+)", re.ASCII), group, point


_STYLES = [_style(*marks) for marks in (",.", ".,", " .", " ,", "'.", "',", "\u2019.")]


def read_number(value: Any) -> Decimal:
    if isinstance(value, str) and len(value) <= 100:
        number = Decimal(only_reading(readings(value)))
    elif type(value) in (int, float, Decimal):
        number = Decimal(repr(value) if isinstance(value, float) else value)
    else:
        raise Unreadable("type_mismatch", "expected a number")
    if not number.is_finite() or abs(number.adjusted()) > _LARGEST_EXPONENT:
        raise Unreadable("not_finite", "expected a finite number")
    return number


def readings(text: str) -> set[str]:
    """Every number that the text could mean, in Python's spelling. "1,234" gives "1234" and "1.234"."""
    text = narrow(text).replace("\u2212", "-")
    if _SCIENTIFIC.fullmatch(text):
        return {text.replace(",", ".")}
    return {
        text.replace(group, "").replace(point, ".")
        for pattern, group, point in _STYLES
        if pattern.fullmatch(text)
    }


def only_reading(found: set[str]) -> str:
    if len(found) > 1:
        raise Unreadable("number_format", "the separator could mark thousands or decimals")
    if not found:
        raise Unreadable("number_format", "expected a number")
    return next(iter(found))

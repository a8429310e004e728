"""Values that systems write where they have none."""

import re
from decimal import Decimal
from typing import Any

from onceward.heal.rules.words import vocabulary

# The zeros and limits of Unix, Windows, Excel, SQL Server and MySQL, and what people type for "never".
# The last are where a clock starts that was never set.
_DAYS = re.compile(
    r"0|1000-01-01|1601-01-01|1753-01-01|1800-01-01|1899-12-3[01]|1900-01-01|1901-12-13|1904-01-01|1969-12-31"
    r"|1970-01-01|2038-01-19.03:14|2079-06-06|2099-12-31|2106-02-07|2999|[3-9]"
    r"|(2000-01-01|1980-01-0[16])[T ]00:00"
)
_NUMBERS = frozenset(
    map(Decimal, ("-999", "-999.9", "-999.99", "-9999", "-9999.9", "-99999", "999.9", "9999.9"))
)
_LIMITS = frozenset(
    sign * 2**bits + step for bits in (31, 32, 53, 63, 64) for sign, step in ((1, -1), (-1, 0))
)
_TEXTS = re.compile(
    r"None|<[a-z_ ]+>|(Error|ERROR)\b:.*|\.\.\.|…|\+\d+ more|.*\ufffd.*"
    r"|string|undefined|null|NULL|NaN|\[object Object\]|#REF!|[-?*•_]+|[xX]{3,}|\{\{.*\}\}|\$\{.*\}"
    r"|0{8}(-0{4}){3}-0{12}|(?i:#?n/a|tb[adc]|lorem ipsum.*|\W?(unknown|redacted|hidden|removed|deleted"
    r"|unavailable|not (available|set|found|provided)|placeholder)\W?)"
)
_NEVER_NEGATIVE = vocabulary("""
    count quantity qty duration age humidity price distance weight length width height size speed population
    seat capacity stock available remaining rating volume area mileage odometer battery
""")
_SIGNED = vocabulary("temp temperature c f change delta offset delay difference adjustment balance growth")
_MONEY = vocabulary("amount total balance price cent fee cost")
_CEILINGS = vocabulary("max maximum capacity limit age rank")
_NEVER_ZERO = vocabulary("duration weight length width height bpm pulse")
_TEXT_IS_FREE = vocabulary(
    "title subject description note comment text body message content status state type reason last"
)


def is_date(text: str) -> bool:
    """`text` is in ISO 8601."""
    return bool(_DAYS.match(text))


def is_number(value: Any, name: tuple[str, ...], *, measured: bool) -> bool:
    """`name` holds the words of the field's name. A `measured` number has a unit, and is not money."""
    number = Decimal(str(value))
    if number < 0 and not _NEVER_NEGATIVE.isdisjoint(name) and _SIGNED.isdisjoint(name):
        return number == -1 or "price" not in name  # a discount is a line with a negative price
    is_money = not measured and not _MONEY.isdisjoint(name)
    if number == -1:
        return not is_money and _SIGNED.isdisjoint(name) and (measured or type(value) is not float)
    if not number:
        return not _NEVER_ZERO.isdisjoint(name)
    if number in (999, 9999, 99999) and not is_money and not _CEILINGS.isdisjoint(name):
        return True
    if str(number).startswith("99999") and not str(number).strip("9.") and "." in str(number):
        return True
    if number == 255:
        return not {"percent", "pct", "battery", "humidity"}.isdisjoint(name)
    if number in _NUMBERS or number in (65535, 32767, -32768, 999999):
        return not is_money and name[-1:] not in (("id",), ("number",), ("port",))
    return (
        number in _LIMITS
        or number in (9999999, 99999999, 999999999)
        or (measured and number in (9999, 99999))
    )


def is_ordinary(value: Any) -> bool:
    """A quick test, which most numbers pass, that it is no placeholder for any field."""
    return (
        bool(value > 0)
        and value not in (255, 999)
        and (value < 999 or not is_number(value, (), measured=True))
    )


def is_text(text: str, name: tuple[str, ...] = ()) -> bool:
    if "***" in text and _TEXT_IS_FREE.isdisjoint(name):
        return {"masked", "mask", "card", "pan", "redacted"}.isdisjoint(name)
    return len(text) <= 40 and bool(_TEXTS.fullmatch(text)) and _TEXT_IS_FREE.isdisjoint(name)

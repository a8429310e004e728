"""Values that systems write where they have none."""

import re
from decimal import Decimal
from typing import Any

# The zeros and limits of Unix, Windows, Excel, SQL Server and MySQL, and what people type for "never".
_DAYS = re.compile(
    r"0|1000-01-01|1601-01-01|1753-01-01|1800-01-01|1899-12-3[01]|1900-01-01|1901-12-13|1904-01-01|1969-12-31"
    r"|1970-01-01|2038-01-19.03:14|2079-06-06|2099-12-31|2106-02-07|2999|[3-9]"
)
_NUMBERS = frozenset(map(Decimal, ("-999", "-999.9", "-999.99", "-9999", "-9999.9", "-99999")))
_TEXTS = frozenset({"undefined", "null", "NaN", "[object Object]", "[REDACTED]", "REDACTED", "#N/A", "#REF!"})


def is_date(text: str) -> bool:
    """`text` is in ISO 8601."""
    return bool(_DAYS.match(text))


def is_measurement(value: Any) -> bool:
    return type(value) in (int, float, Decimal) and value < -998 and Decimal(str(value)) in _NUMBERS


def is_text(text: str) -> bool:
    return text in _TEXTS

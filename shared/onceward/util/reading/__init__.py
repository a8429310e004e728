"""Dates and numbers as people write them. A value is read only if it has exactly one reading."""

# Only the full-width forms: Unicode's wider folding would also read "10²" as "102".
_NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | dict.fromkeys(
    map(ord, "\u3000\xa0\u202f\u2009"), 0x20
)


class Unreadable(Exception):
    """A value has no reading, or more than one."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def narrow(text: str) -> str:
    return text.translate(_NARROW).strip()

"""Text from errors and users, made fit to store and to show."""

import json
import re

from onceward.util.redaction import redact

_LONGEST = 4000
# What can steer a terminal or disguise text: control characters, line separators, direction overrides
# and halves of surrogate pairs.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def clip(text: str, limit: int = _LONGEST) -> str:
    return text if len(text) <= limit else f"{text[:limit]}... ({len(text) - limit} more characters)"


def storable(text: str) -> str:
    """UTF-8 has no half of a surrogate pair, so one is kept as its escape."""
    return text.encode(errors="backslashreplace").decode()


def describe(error: BaseException) -> str:
    """Its class and message, without secrets. They go first, as one that was cut in two is not found."""
    return clip(f"{type(error).__name__}: {redact(str(error))}".removesuffix(": "))


def escaped(text: object) -> str:
    """One line that cannot steer a terminal. The escapes are JSON's, so JSON text keeps its meaning."""
    return _CONTROL.sub(lambda found: json.dumps(found[0])[1:-1].replace("\x7f", "\\u007f"), str(text))


def harmless(text: object, limit: int = 4200) -> str:
    """At most `limit` characters. Control characters, other than newline and tab, are spelled out."""
    # Incidents are grouped by text that has been through here, so the spelling is a stored format.
    shown = _CONTROL.sub(
        lambda found: found[0] if found[0] in "\n\t" else ascii(found[0])[1:-1], str(text)[: limit + 1]
    )
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."


def one_line(text: object, limit: int = 200) -> str:
    return " ".join(harmless(text, limit).split())

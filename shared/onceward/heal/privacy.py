"""What the critic may see of a call, even when a reply echoes it.

The critic is another company's model, so it is shown less than a person is: beyond what the redactor
hides, no URL's query, and nothing under a name that even resembles a secret's or an account's.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onceward.heal.results import Problem, shorten
from onceward.util.redaction import HIDDEN, is_secret_name, redact, secrets_in

_PRIVATE_NAME = re.compile(
    r"key|token|secret|passw|passphrase|pwd|auth|credential|cookie|header|session|signature|bearer|jwt"
    r"|card|cv[vc]|iban|account_?n|(?<![a-z])(pin|pan|ssn|otp)(?![a-z])",
    re.IGNORECASE,
)
_CREDENTIALS = re.compile(r"(?<=://)[^/\s@]*@|(?<=\S)\?[^\s'\"]+|(?<=Bearer )[^\s'\"]+|(?<=Basic )\S{12,}")
_SHORTEST = 3


def without_credentials(text: str) -> str:
    """Drops a URL's user and query, and an Authorization header's value."""
    return _CREDENTIALS.sub("", text)


def shown(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments as the model may see them."""

    def show(name: str, value: Any) -> Any:
        if is_secret_name(name) or _PRIVATE_NAME.search(name):
            return HIDDEN
        if isinstance(value, str):
            return without_credentials(shorten(redact(value), 200))
        return value if isinstance(value, int | float | None) else f"({type(value).__name__})"

    return {name: show(name, value) for name, value in arguments.items()}


def scrubbed(problems: list[Problem], arguments: Mapping[str, Any]) -> list[Problem]:
    secrets = secrets_in(arguments, shortest=_SHORTEST, also=_PRIVATE_NAME.search)

    def hide(text: str) -> str:
        return without_credentials(redact(text, secrets))

    return [replace(problem, message=hide(problem.message), got=hide(problem.got)) for problem in problems]

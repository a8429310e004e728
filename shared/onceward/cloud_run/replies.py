"""A function's answer, which is always plain text."""

import logging

Reply = tuple[str, int, dict[str, str]]

_log = logging.getLogger(__name__)


def reply(status: int, text: str = "") -> Reply:
    if status >= 400:
        _log.warning("answered %d: %s", status, text)
    return text, status, {"Content-Type": "text/plain; charset=utf-8", "X-Content-Type-Options": "nosniff"}

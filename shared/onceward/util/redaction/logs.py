"""Keeps secrets out of Onceward's log, whichever handlers the program has set up."""

import logging
from contextlib import suppress

from onceward.util.redaction import redact

# A logger's filter does not see its children's records, so each is named.
LOGGERS = ("onceward", "onceward.healing", "onceward.cloud_run.step", "onceward.cloud_run.replies")


def _without_secrets(record: logging.LogRecord) -> bool:
    with suppress(TypeError, ValueError):  # the handler reports a message that cannot be formatted
        if (shown := redact(message := record.getMessage())) != message:
            record.msg, record.args = shown, ()
    if record.exc_info:
        trace = logging.Formatter().formatException(record.exc_info)
        if (shown := redact(trace)) != trace:
            record.exc_info, record.exc_text = None, shown
    return True


def filter_logs() -> None:
    for name in LOGGERS:
        logging.getLogger(name).addFilter(_without_secrets)

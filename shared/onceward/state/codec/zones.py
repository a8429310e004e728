"""The time zones of dateutil and pytz, which date parsers, boto3 and pandas 2 leave on their times."""

from datetime import tzinfo
from importlib import import_module
from typing import Any

from onceward.state.codec.forms import ZONE, Form, title


def form_of(cls: type) -> Form | None:
    if title(cls) == "dateutil.tz.tz.tzutc":
        return Form(ZONE, lambda zone: ("tzutc",))
    if title(cls) == "dateutil.tz.tz.tzoffset":
        return Form(ZONE, lambda zone: ("tzoffset", zone.tzname(None), zone.utcoffset(None)))
    if title(cls) == "pytz._FixedOffset":
        return Form(ZONE, lambda zone: ("pytz offset", zone.utcoffset(None).total_seconds() // 60))
    if cls.__module__.startswith("pytz") and issubclass(cls, tzinfo) and getattr(cls, "zone", None):
        # pytz has an object for each offset that a zone has had. These are the zone's name and that offset.
        return Form(ZONE, lambda zone: ("pytz", *(zone.__reduce__()[1] or [zone.zone])))
    return None


def build(kind: str, *parts: Any) -> Any:
    if kind in ("tzutc", "tzoffset"):
        return getattr(import_module("dateutil.tz"), kind)(*parts)
    pytz = import_module("pytz")
    if kind == "pytz offset":
        return pytz.FixedOffset(int(*parts))
    return pytz.tzinfo.unpickler(*parts)  # despite its name, it only looks the zone up


def readable(zone: tzinfo) -> str:
    return str(zone)

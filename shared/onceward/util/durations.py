"""A duration, as users give one."""

import math
from datetime import timedelta

from onceward.errors import Refused

_LONGEST = 100 * 365 * 86400


def seconds(duration: timedelta | float, name: str) -> float:
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(value, int | float) or math.isnan(value) or not 0 <= value <= _LONGEST:
        raise Refused(f"{name} must be a timedelta or a number of seconds, from 0 to 100 years")
    return float(value)

"""The plot of recent runs: how many began, and how many of them needed healing. Counted, not sampled."""

import math
from collections import Counter
from typing import NamedTuple

from onceward.runs.queries import Queries

MOST = 1000
KINDS = {
    "done": "done",
    "healed": "done after a repair",
    "retried": "done after a failure",
    "dead": "dead",
    "other": "unfinished or cancelled",
}
_BARS = 48
_BAR_SECONDS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800)  # the last makes a day


class Plot(NamedTuple):
    bars: list[tuple[float, Counter[str]]]
    """When each begins, and its runs by kind."""
    seconds: int
    top: int
    totals: Counter[str]
    capped: bool


def plot(queries: Queries, now: float) -> Plot:
    """The last day's runs, or the latest `MOST` of them."""
    since = now - (_BARS - 1) * _BAR_SECONDS[-1]
    latest = queries.outcomes(since, MOST)
    reach = now - (latest[-1][0] if latest else since)
    seconds = next((each for each in _BAR_SECONDS if each * (_BARS - 1) >= reach), _BAR_SECONDS[-1])
    first = (now // seconds - _BARS + 1) * seconds
    bars = [(first + bar * seconds, Counter[str]()) for bar in range(_BARS)]
    for began, kind in latest:
        bars[min(max(int((began - first) // seconds), 0), _BARS - 1)][1][kind] += 1
    tallest = max(2, *(counts.total() for _, counts in bars))
    unit = 2 * 10 ** max(len(str(tallest)) - 2, 0)
    totals = Counter[str](kind for _, kind in latest)
    return Plot(bars, seconds, math.ceil(tallest / unit) * unit, totals, len(latest) == MOST)

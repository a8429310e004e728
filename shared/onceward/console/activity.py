"""The plot of recent runs: how many began, and how many of them needed healing. Counted, not sampled."""

import json
import math
from collections import Counter
from typing import NamedTuple

from onceward.effects.journal import NOTES
from onceward.runs.model import QUEUED, STATUSES, rank, run_lane
from onceward.storage.envelope import unpack
from onceward.storage.ports import IndexEntry, KeyRange, Store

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


def plot(store: Store, now: float) -> Plot:
    """The last day's runs, or the latest `MOST` of them."""
    since = now - (_BARS - 1) * _BAR_SECONDS[-1]
    lanes = [run_lane(status) for status in (*STATUSES, QUEUED)]
    latest = [it for it in store.scan(lanes, limit=MOST, descending=True) if it.rank >= rank(since)]
    kinds = dict.fromkeys(latest, "other")
    for status in ("done", "dead") if latest else ():
        for entry in store.scan([run_lane(status)], limit=MOST, descending=True):
            if entry in kinds:
                kinds[entry] = status
    kinds |= _troubled(store, [entry for entry, kind in kinds.items() if kind == "done"])

    reach = now - latest[-1].rank / 1e6 if latest else now - since
    seconds = next((each for each in _BAR_SECONDS if each * (_BARS - 1) >= reach), _BAR_SECONDS[-1])
    first = (now // seconds - _BARS + 1) * seconds
    bars = [(first + place * seconds, Counter[str]()) for place in range(_BARS)]
    for entry, kind in kinds.items():
        bars[min(max(int((entry.rank / 1e6 - first) // seconds), 0), _BARS - 1)][1][kind] += 1
    tallest = max(2, *(counts.total() for _, counts in bars))
    unit = 2 * 10 ** max(len(str(tallest)) - 2, 0)
    return Plot(bars, seconds, math.ceil(tallest / unit) * unit, Counter(kinds.values()), len(latest) == MOST)


def _troubled(store: Store, done: list[IndexEntry]) -> dict[IndexEntry, str]:
    by_notes = {(entry.part, f"{NOTES}{entry.key[2:]}/"): entry for entry in done}
    found: dict[IndexEntry, str] = {}
    for row in store.read([KeyRange.under(*place) for place in by_notes]) if done else ():
        entry = by_notes[row.part, row.key[: row.key.rindex("/") + 1]]
        if found.get(entry) != "healed":
            kind = json.loads(unpack(row.value, str))["kind"]
            if kind in ("repair", "failure"):
                found[entry] = "healed" if kind == "repair" else "retried"
    return found

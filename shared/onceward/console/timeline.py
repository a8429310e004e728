"""A run's timeline, a page at a time: only the frames that the page needs are read."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from onceward.console import state_diff
from onceward.console.formatting import moment
from onceward.dead_letters.views import ActionView
from onceward.effects.journal import NOTES
from onceward.errors import NotFound
from onceward.runs.model import RunRecord, rank
from onceward.runs.thread import Thread
from onceward.runs.views import EffectView
from onceward.state.frames import Frame, Log, Snapshot, frame_span
from onceward.state.snapshot import HEADER, Header, header_of
from onceward.storage.envelope import unpack
from onceward.storage.ports import KeyRange, Row

FRAMES_A_PAGE = 30
SIGNED = "signed"  # a note that says who made the note of the same moment, and why

_BYTES_A_PAGE = 32 * 2**20  # with a large state, a page holds fewer steps
_DECODED_BYTES = 16_000  # a larger value's change is left to its step's own page
_CHANGES_SHOWN = 8
_OTHERS_SHOWN = 300


class TimelineEvent(NamedTuple):
    at: datetime
    kind: str
    """step, effect, action, or the kind of a note."""
    it: Any


class TimelineStep(NamedTuple):
    frame: int
    header: Header
    changes: list[state_diff.Difference]


@dataclass
class Page:
    events: list[TimelineEvent] = field(default_factory=list)
    snapshot: Snapshot = field(default_factory=dict)
    """The state at the page's end."""
    frame: int = 0
    earlier: int | None = None
    """The last frame of the page before."""
    omitted: int = 0


def _number(row: Row) -> int:
    return int(row.key.rpartition("/")[2])


def _backwards(thread: Thread, last: int) -> Iterator[Row]:
    """In reads that grow while frames are small. It ends where the archive has taken them."""
    count = 2
    while last > 0:
        rows = thread.backend.store.read([frame_span(thread.part, max(last - count + 1, 1), last)])
        yield from reversed(rows)
        if len(rows) < count:
            return
        last -= count
        count = max(1, min(count * 4, 512, count * 2**22 // sum(len(row.value) for row in rows)))


def _replay(thread: Thread, last: int, count: int) -> tuple[Log, list[Row]]:
    """Up to `count` frames that end at `last`, and the log before them."""
    rows: list[Row] = []
    whole = 0
    for row in _backwards(thread, last):
        rows.append(row)
        if (frame := unpack(row.value, Frame)).whole:
            whole, count = len(rows), min(count, max(1, _BYTES_A_PAGE // frame.cost()))
            if whole > count:
                break
    rows = rows[:whole][::-1]
    if not rows or _number(rows[-1]) != last:
        raise NotFound(f"this state of thread {thread.id!r} is archived: `onceward restore` brings it back")
    start = max(len(rows) - count, 0 if _number(rows[0]) == 1 else 1)
    return Log().extend(rows[:start]), rows[start:]


def around(thread: Thread, frame: int) -> tuple[Snapshot, Snapshot]:
    """The state before this frame and after it."""
    if not 0 < frame <= thread.head.frames[1]:
        raise NotFound(f"thread {thread.id!r} has no such step")
    log, rows = _replay(thread, frame, 1)
    return log.snapshot, log.extend(rows).snapshot


def _time(header: Header) -> datetime:
    return datetime.fromisoformat(header.ts)


def page(
    thread: Thread,
    run: RunRecord,
    until: int | None,
    effects: Sequence[EffectView],
    actions: Sequence[ActionView],
) -> Page:
    """The steps up to frame `until` or the latest, with all else that happened in their time."""
    latest = run.frames[1] if run.frames else 0
    found = Page(frame=latest if until is None else min(max(until, 1), latest))
    start = stop = None
    if found.frame:
        log, rows = _replay(thread, found.frame, FRAMES_A_PAGE)
        if (header := header_of(log.snapshot)) and header.run == run.number:
            found.earlier, start = log.last, _time(header)
        for row in rows:
            before, log = log.snapshot, log.extend([row])
            header = header_of(log.snapshot)
            if header and header.run == run.number and before.get(HEADER) != log.snapshot[HEADER]:
                changed = state_diff.between(
                    before, log.snapshot, largest=_DECODED_BYTES, most=_CHANGES_SHOWN + 1, length=300
                )
                # An input reaches the state one checkpoint later.
                if header.source != "input" or (changed and header.step >= 0):
                    found.events.append(
                        TimelineEvent(_time(header), "step", TimelineStep(log.last, header, changed))
                    )
        found.snapshot, stop = log.snapshot, _time(header) if header and found.frame < latest else None

    notes = _notes(thread, run, start, stop)
    noted = {moment(note["at"]) for note in notes}
    signed = {moment(note["at"]): note for note in notes if note["kind"] == SIGNED}
    signed |= {action.at: {"by": action.by, "why": action.why} for action in actions if action.by}
    others = [
        *(TimelineEvent(effect.sent_at, "effect", effect) for effect in effects),
        *(
            TimelineEvent(at := moment(note["at"]), note["kind"], note | {"signed": signed.get(at)})
            for note in notes
            if note["kind"] != SIGNED
        ),
        *(
            TimelineEvent(it.at, "action", it)
            for it in actions
            if it.action == "opened" or it.at not in noted
        ),
    ]
    others = [it for it in others if (not start or it.at > start) and (not stop or it.at <= stop)]
    others.sort(key=lambda event: event.at)
    found.omitted = max(len(others) - _OTHERS_SHOWN, 0)
    found.events = sorted([*others[-_OTHERS_SHOWN:], *found.events], key=lambda event: event.at)
    return found


def _notes(
    thread: Thread, run: RunRecord, start: datetime | None, stop: datetime | None
) -> list[dict[str, Any]]:
    prefix = f"{NOTES}{run.number:010d}/"
    first = f"{rank(start.timestamp() - 0.001):017d}" if start else ""
    last = f"{rank(stop.timestamp() + 0.001):017d}" if stop else "~"
    rows = thread.backend.store.read([KeyRange(thread.part, prefix + first, prefix + last)])
    return [json.loads(unpack(row.value, str)) for row in rows]

"""A page of a run's steps, merged with all else that happened in their time."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from onceward.console import state_diff
from onceward.console.formatting import moment
from onceward.dead_letters.views import ActionView
from onceward.runs.details import RunDetail
from onceward.runs.timeline import StepPage, StepView

_DECODED_BYTES = 16_000  # a larger value's change is left to its step's own page
_CHANGES_SHOWN = 8
_OTHERS_SHOWN = 300


class TimelineEvent(NamedTuple):
    at: datetime
    kind: str
    """step, effect, action, or the kind of a note."""
    it: Any


class TimelineStep(NamedTuple):
    step: StepView
    changes: list[state_diff.Difference]


class Timeline(NamedTuple):
    events: list[TimelineEvent]
    omitted: int


def of(run: RunDetail, page: StepPage, actions: Sequence[ActionView]) -> Timeline:
    """`actions` are those on the run's dead letters."""
    steps = []
    for step in page.steps:
        changed = state_diff.between(
            step.before, step.after, largest=_DECODED_BYTES, most=_CHANGES_SHOWN + 1, length=300
        )
        # An input reaches the state one checkpoint later.
        if step.source != "input" or (changed and step.number >= 0):
            steps.append(TimelineEvent(step.at, "step", TimelineStep(step, changed)))

    notes = [(moment(note["at"]), note) for note in run.notes(page.start, page.stop)]
    noted = {at for at, _ in notes}
    # Version 1 kept the name of whoever acted through a dead letter with that letter only.
    signed = {action.at: {"by": action.by, "why": action.why} for action in actions if action.by}
    others = [
        *(TimelineEvent(effect.sent_at, "effect", effect) for effect in run.effects),
        *(TimelineEvent(at, it["kind"], it | {"signed": it["signed"] or signed.get(at)}) for at, it in notes),
        *(
            TimelineEvent(it.at, "action", it)
            for it in actions
            if it.action == "opened" or it.at not in noted
        ),
    ]
    start, stop = page.start, page.stop
    others = [it for it in others if (not start or it.at > start) and (not stop or it.at <= stop)]
    others.sort(key=lambda event: event.at)
    events = sorted([*others[-_OTHERS_SHOWN:], *steps], key=lambda event: event.at)
    return Timeline(events, max(len(others) - _OTHERS_SHOWN, 0))

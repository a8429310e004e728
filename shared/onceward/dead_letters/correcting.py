"""Corrects a dead run's state, unless the run would then make an effect a second time."""

from typing import Any

from langgraph.constants import START
from langgraph.errors import InvalidUpdateError

from onceward.dead_letters.records import one_line
from onceward.effects.model import read_effects
from onceward.errors import Refused
from onceward.runs.editing import snapshots, update_state
from onceward.runs.thread import Change
from onceward.runs.views import EffectView
from onceward.state.snapshot import header_of
from onceward.stepping.prepared_graph import PreparedGraph


def correct(change: Change, prepared: PreparedGraph, values: Any, as_node: str | None) -> None:
    run = change.run
    if run.rolling_back:
        raise Refused("cannot correct the state of a run that is being rolled back")
    # LangGraph drops the keys that it does not know, and the run would die of the same cause.
    if isinstance(values, dict) and (
        strange := [key for key in values if key not in prepared.graph.channels]
    ):
        raise Refused(f"the state of graph {run.graph!r} has no key {strange[0]!r}")
    stuck = set(run.cursor.next)
    since = None if as_node in stuck else _first_step_after(change, as_node)
    try:
        update_state(change, prepared, values, as_node, None)
    except (TypeError, ValueError, InvalidUpdateError) as error:
        raise Refused(f"cannot correct the state: {one_line(error, 400)}") from error
    if since is None or (since == run.steps and stuck <= set(run.cursor.next)):  # the step is replayed
        return
    # A key comes from its step, so only a business key protects a call that is made again in a later one.
    for effect in read_effects(change.backend.store, change.part, run.number):
        if effect.state == "applied" and effect.step >= since and not effect.business:
            raise Refused(
                f"this correction takes the run back to before {EffectView.of(effect).name} in node "
                f"{effect.node}, which could then happen twice: correct it as that node or a later one, "
                "or roll the run back"
            )


def _first_step_after(change: Change, node: str | None) -> int | None:
    """The step that followed the node's last run. None if it has not run, so the correction skips ahead."""
    if node in (None, START):
        return 0 if node else change.run.steps
    later = None
    for header in filter(None, map(header_of, snapshots(change.thread))):
        if header.run == change.run.number and header.source == "loop" and header.ran:
            later = 0 if node in header.ran else None if later is None else later + 1
    return None if later is None else change.run.steps - later

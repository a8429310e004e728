"""Corrects a dead run's state, unless the run would then make an effect a second time."""

from typing import Any

from langgraph.constants import START
from langgraph.errors import InvalidUpdateError

from onceward.effects.model import read_effects
from onceward.errors import Refused
from onceward.runs import commands, history, states
from onceward.runs.editing import update_state
from onceward.runs.thread import Change
from onceward.runs.views import EffectView, values_in
from onceward.state.snapshot import header_of
from onceward.stepping.prepared_graph import PreparedGraphs
from onceward.util.text import one_line


def correct(change: Change, graphs: PreparedGraphs, values: Any, as_node: str | None) -> None:
    run = change.run
    commands.require_settled(change, run, "correct the state")
    if run.rolling_back:
        raise Refused("cannot correct the state of a run that is being rolled back")
    prepared = states.to_update(change.thread, graphs)
    # LangGraph drops the keys that it does not know, and the run would die of the same cause. A key that only
    # the stored state has is taken, because naming it is how to be rid of a value whose class is gone.
    known = {*prepared.graph.channels, *values_in(change.thread.state().snapshot)}
    if isinstance(values, dict) and (strange := [key for key in values if key not in known]):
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
    later = 0
    for header in filter(None, map(header_of, history.checkpoints(change.thread))):
        if header.run < change.run.number:
            break
        if header.source == "loop" and header.ran:
            if node in header.ran:
                return change.run.steps - later
            later += 1
    return None

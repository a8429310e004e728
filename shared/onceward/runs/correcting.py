"""Corrects the values of a run that has stopped, or skips one of its nodes. Both keep the step in hand."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from onceward.errors import OncewardError, Refused
from onceward.runs import commands, status
from onceward.runs.going_back import require_no_repeat
from onceward.runs.model import RunRecord, parse_failure
from onceward.runs.replacing import without_refused
from onceward.runs.thread import Change
from onceward.state.codec import decode, reading_for
from onceward.state.corrections import has_begun
from onceward.state.frames import Snapshot
from onceward.state.snapshot import VALUE
from onceward.stepping.adopted_pause import mark
from onceward.stepping.contract import AT_ONCE, renewed
from onceward.stepping.corrections import by_key
from onceward.stepping.prepared_graph import PreparedGraph
from onceward.stepping.stopped_step import StoppedStep
from onceward.upstream import TASKS
from onceward.util.text import describe


@contextmanager
def explained(prepared: PreparedGraph) -> Iterator[None]:
    """Reducers, routers and validators can raise anything."""
    try:
        with reading_for(prepared.graph):
            yield
    except OncewardError:
        raise
    except Exception as error:
        raise Refused(f"cannot correct the state: {describe(error)}") from error


def correct(change: Change, prepared: PreparedGraph, values: Any) -> None:
    run, stored = change.run, change.thread.state().snapshot
    commands.require_settled(change, run, "correct the state")
    failures = [parse_failure(slot.failure) for slot in run.slots if slot.failure]
    with explained(prepared):
        base = without_refused(stored, prepared.graph.channels, values)
        if isinstance(values, dict):  # naming a key that the graph has lost is how to be rid of its value
            lost = {
                key for key in values if key not in prepared.graph.channels and VALUE + str(key) in stored
            }
            base = {name: data for name, data in base.items() if name.removeprefix(VALUE) not in lost}
            values = {key: value for key, value in values.items() if key not in lost}
        step = StoppedStep(prepared, change.thread.id, base)
        failed = {each["node"] or "" for each in failures}
        step.correct(values, _asked(run), failed, change.now, replaced=base != stored)
        if VALUE + TASKS in stored.keys() - base.keys():
            step.send_again()
    _store(change, stored, step.snapshot)
    run.cursor.corrected = True
    run.breakpoints = [replace(each, id=renewed(each.id)) for each in run.open_breakpoints]
    status.note(change, "updated", as_node=None, keys=list(by_key(values))[:20])


def rerouted_by(change: Change, prepared: PreparedGraph, values: Any) -> str | None:
    """At a breakpoint before a step, the node whose router would choose otherwise on the new values.

    To go on as planned would run the very node that the person has just ruled out.
    """
    run, snapshot = change.run, change.thread.state().snapshot
    begun = run.journalled or has_begun(snapshot)
    if begun or not any(not each.task for each in run.open_breakpoints):
        return None
    with explained(prepared):
        base = without_refused(snapshot, prepared.graph.channels, values)
        step = StoppedStep(prepared, change.thread.id, base)
        before, after = step.course(), step.course_if(values)
    if before == after or after is None:
        return None
    triggers = prepared.graph.trigger_to_nodes
    led_to = {node for each in before or () for node in triggers.get(each, [each])}
    if len(step.ran) > 1 or (before is not None and not led_to >= set(run.cursor.next)):
        raise Refused(
            f"these values change where {' or '.join(step.ran)} leads, and its router alone did not lead to "
            f"{', '.join(run.cursor.next)}: say by as_node which node's edges to follow"
        )
    return step.ran[0]


def skip(
    change: Change,
    prepared: PreparedGraph,
    node: str,
    values: Any,
    goto: Sequence[str] | None,
    *,
    failed_only: bool = True,
) -> list[str]:
    """Take the node as finished, with `values` for its result. Returns the nodes that will run next."""
    run, stored = change.run, change.thread.state().snapshot
    commands.require_settled(change, run, "skip a node")
    waiting = {name for slot in run.slots for name, until in slot.suspended.items() if until != AT_ONCE}
    with explained(prepared):
        step = StoppedStep(prepared, change.thread.id, stored)
        skipped, after = step.skip(node, values, goto, waiting if failed_only else ())
    require_no_repeat(change, goto or ())
    _store(change, stored, step.snapshot)
    stops = [each for each in run.open_breakpoints if each.task not in skipped]
    run.questions = [each for each in run.questions if each.task not in skipped]
    for slot in list(run.slots):
        left = {name: until for name, until in slot.suspended.items() if name not in skipped}
        if slot.suspended and not (left or slot.failure) and len(run.slots) > 1:
            run.slots.remove(slot)  # its batch is in
        slot.suspended = left
    run.breakpoints = stops
    if run.status == "waiting" and not (run.questions or stops):
        status.stop_at_breakpoint(run)
    status.note(change, "skipped", node=node, tasks=len(skipped), next=after)
    return after


def _store(change: Change, stored: Snapshot, edited: Snapshot) -> None:
    change.append({**dict.fromkeys(stored), **edited})
    change.run.updated_at = change.now


def _asked(run: RunRecord) -> dict[str, bytes]:
    marks = {}
    for question in (*run.taken, *run.questions):
        try:
            marks[question.id] = mark(decode(question.payload, name="the interrupt's value")[0])
        except OncewardError:  # its class has changed, so it is no longer the same question
            marks[question.id] = b""
    return marks

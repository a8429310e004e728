"""Changes a thread's state from outside a run."""

from typing import Any

from onceward.errors import Refused
from onceward.runs import status
from onceward.runs.history import snapshot_at
from onceward.runs.model import Slot
from onceward.runs.replacing import without_refused
from onceward.runs.superseding import abandon_after
from onceward.runs.thread import Change
from onceward.state.codec import reading_for
from onceward.stepping import history
from onceward.stepping.contract import Cursor
from onceward.stepping.prepared_graph import PreparedGraph


def update_state(
    change: Change, prepared: PreparedGraph, values: Any, as_node: str | None, checkpoint_id: str | None
) -> None:
    thread, run = change.thread, change.run
    unstarted = not run.started and not run.finished
    why = "has not taken its input yet" if unstarted else "is running"
    if run.status == "running":
        raise Refused(f"cannot update thread {thread.id!r}: its run {why}")
    if checkpoint_id and not run.finished:  # its journal belongs to the step that it is at
        raise Refused(f"cannot fork thread {thread.id!r} while its run is {run.status}: cancel that first")
    stored, latest = snapshot_at(thread, checkpoint_id), thread.state().snapshot
    with reading_for(prepared.graph):
        base = without_refused(stored, prepared.graph.channels, values)
        if unstarted and base == stored:  # a refused value is what can keep a run from taking its input
            raise Refused(f"cannot update thread {thread.id!r}: its run {why}")
        changes, pending = history.update(prepared, thread.id, run.number, base, values, as_node)
    if checkpoint_id:
        abandon_after(change, base)
    change.append({**dict.fromkeys(latest), **base, **changes})
    status.note(change, "updated", as_node=as_node)
    run.updated_at = change.now
    if run.finished or unstarted:
        return
    # The step number stays, so a node that runs again meets the effects that it recorded.
    run.slots, run.questions, run.answers = [Slot(failure=run.failure)], [], {}
    passed = run.cursor.resumed and pending == run.cursor.next  # a retry approves no other breakpoint
    run.cursor = Cursor(next=pending, resumed=passed, is_async=run.cursor.is_async)

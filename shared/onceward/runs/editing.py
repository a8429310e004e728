"""Reads a thread's past states, and changes its present one."""

from collections.abc import Iterator
from typing import Any

from onceward.errors import NotFound, Refused
from onceward.runs import status
from onceward.runs.model import Slot
from onceward.runs.thread import Change, Thread
from onceward.state.codec import reading_for
from onceward.state.frames import FRAMES, Log, Snapshot, frame_key
from onceward.state.snapshot import header_of
from onceward.stepping import history
from onceward.stepping.contract import Cursor
from onceward.stepping.prepared_graph import PreparedGraph
from onceward.storage.ports import KeyRange

_PAGE = 200


def _checkpoint_id(snapshot: Snapshot) -> str | None:
    header = header_of(snapshot)
    return header.id if header else None


def snapshots(thread: Thread) -> Iterator[Snapshot]:
    """Each checkpoint as it last stood, oldest first. Memory holds a page of frames at a time."""
    log, start, held = Log(), FRAMES, None
    stop = frame_key(thread.head.frames[1] + 1)
    while rows := thread.backend.store.read([KeyRange(thread.part, start, stop)], limit=_PAGE):
        for row in rows:
            log = log.extend([row])
            if held and _checkpoint_id(held) != _checkpoint_id(log.snapshot):
                yield held
            held = log.snapshot
        start = frame_key(log.last + 1)
    if held:
        yield held


def snapshot_at(thread: Thread, checkpoint_id: str | None) -> Snapshot:
    if checkpoint_id is None:
        return thread.state().snapshot
    for snapshot in snapshots(thread):
        if _checkpoint_id(snapshot) == checkpoint_id:
            return snapshot
    raise NotFound(f"thread {thread.id!r} has no checkpoint {checkpoint_id!r}")


def update_state(
    change: Change, prepared: PreparedGraph, values: Any, as_node: str | None, checkpoint_id: str | None
) -> None:
    thread, run = change.thread, change.run
    if run.status == "running" or (not run.started and not run.finished):
        why = "is running" if run.started else "has not taken its input yet"
        raise Refused(f"cannot update thread {thread.id!r}: its run {why}")
    if checkpoint_id and not run.finished:  # its journal belongs to the step that it is at
        raise Refused(f"cannot fork thread {thread.id!r} while its run is {run.status}: cancel that first")
    base, latest = snapshot_at(thread, checkpoint_id), thread.state().snapshot
    with reading_for(prepared.graph):
        changes, pending = history.update(prepared, thread.id, run.number, base, values, as_node)
    change.append({**dict.fromkeys(latest), **base, **changes})
    status.note(change, "updated", as_node=as_node)
    run.updated_at = change.now
    if run.finished:
        return
    # The step number stays, so a node that runs again meets the effects that it recorded.
    failure = next((slot.failure for slot in run.slots if slot.failure), None)
    run.slots, run.questions, run.answers = [Slot(failure=failure)], [], {}
    passed = run.cursor.resumed and pending == run.cursor.next  # a retry approves no other breakpoint
    run.cursor = Cursor(next=pending, resumed=passed, is_async=run.cursor.is_async)

"""New input that takes the place of a thread's unfinished runs, and forks that abandon its later steps."""

from msgspec.structs import replace

from onceward.effects.abandoned import Branch, with_branch
from onceward.runs import commands, history
from onceward.runs.model import RunRecord
from onceward.runs.thread import Archived, Change
from onceward.state.frames import Log, Snapshot, frame_span
from onceward.state.snapshot import HEADER, UNFINISHED, header_of
from onceward.stepping.contract import CutShort


def supersede(change: Change, *, discard: bool) -> None:
    """Cancel the unfinished runs. With `discard`, the state goes back to where the first of them found it."""
    head, run = change.head, change.run
    discard, earlier = discard and run.started, None
    if discard:
        earlier = _run_before(change)
        before = _state_of(change, earlier) if earlier else {}
        change.append({**dict.fromkeys(change.thread.state().snapshot), **before})
    # Those in the queue go first, or each would get its turn as the one before it ends.
    for number in range(head.last, run.number, -1):
        commands.cancel(change, number)
    commands.cancel(change, run.number)
    commands.sign(change, run.number, commands.Actor("onceward", "new input took its place"))
    change.save(run)
    if discard:
        abandon(change, run.number, 0)
        if (
            earlier and earlier.status == "cancelled"
        ):  # its open tool calls are back, and so are their results
            head.cut_short = CutShort("unknown", earlier.number, earlier.steps)


def _run_before(change: Change) -> RunRecord | None:
    """The last one that had its turn."""
    for number in reversed(range(1, change.run.number)):
        earlier = change.thread.run(number)
        if earlier is None:
            raise Archived(change.thread.id)
        if earlier.frames:
            return earlier
    return None


def _state_of(change: Change, run: RunRecord) -> Snapshot:
    """As a checkpoint of its own, since each id has one place in the history."""
    from langgraph.checkpoint.base.id import uuid6  # commands that only read should not wait for LangGraph

    first, last = run.frames or (0, 0)
    log = Log().extend(change.backend.store.read([frame_span(change.part, first, last)]))
    if log.last != last:
        raise Archived(change.thread.id)
    header = header_of(log.snapshot)
    if header is None:
        return {}
    again = replace(header, id=str(uuid6()), parent=header.id, source="fork", ran=[], wrote={})
    kept = {name: data for name, data in log.snapshot.items() if not name.startswith(UNFINISHED)}
    return kept | {HEADER: again.encode()}


def abandon_after(change: Change, base: Snapshot) -> None:
    """The thread goes on from this past checkpoint."""
    header, latest = header_of(base), header_of(change.thread.state().snapshot)
    if header is None or latest is None or header.id == latest.id:
        return
    # Effects are journalled by the run's own count of steps, which no checkpoint holds.
    steps, wanted = int(header.counts_as_step), header.parent
    for snapshot in history.checkpoints(change.thread, before=header.id):
        past = header_of(snapshot)
        if past is None or past.run < header.run:
            break
        if past.id == wanted:
            steps, wanted = steps + past.counts_as_step, past.parent
    abandon(change, header.run, steps)


def abandon(change: Change, run: int, step: int) -> None:
    head = change.head
    head.abandoned = with_branch(head.abandoned, Branch(run, step, head.run.number))
    head.cut_short = CutShort("unknown")

"""New input that takes the place of a thread's unfinished runs, and forks that abandon its later steps."""

from msgspec.structs import replace

from onceward.effects.abandoned import Branch, with_branch
from onceward.runs import commands, history
from onceward.runs.thread import Archived, Change
from onceward.state.frames import Log, Snapshot, frame_span
from onceward.state.snapshot import HEADER, UNFINISHED, header_of
from onceward.stepping.contract import CutShort


def supersede(change: Change, *, discard: bool) -> None:
    """Cancel the unfinished runs. With `discard`, the state goes back to where the first of them found it."""
    head, run = change.head, change.run
    discard = discard and run.started
    if discard:
        before = _state_before(change)
        change.append({**dict.fromkeys(change.thread.state().snapshot), **before})
    # Those in the queue go first, or each would get its turn as the one before it ends.
    for number in range(head.last, run.number, -1):
        commands.cancel(change, number)
    commands.cancel(change, run.number)
    commands.sign(change, run.number, commands.Actor("onceward", "new input took its place"))
    change.save(run)
    if discard:
        _abandon(change, run.number, 0)


def _state_before(change: Change) -> Snapshot:
    """As a checkpoint of its own, since each id has one place in the history."""
    from langgraph.checkpoint.base.id import uuid6  # commands that only read should not wait for LangGraph

    thread = change.thread
    for number in reversed(range(1, change.run.number)):
        earlier = thread.run(number)
        if earlier is None:
            raise Archived(thread.id)
        if earlier.frames:
            log = Log().extend(change.backend.store.read([frame_span(thread.part, *earlier.frames)]))
            if log.last != earlier.frames[1]:
                raise Archived(thread.id)
            header = header_of(log.snapshot)
            if header is None:
                return {}
            again = replace(header, id=str(uuid6()), parent=header.id, source="fork", ran=[])
            kept = {name: data for name, data in log.snapshot.items() if not name.startswith(UNFINISHED)}
            return kept | {HEADER: again.encode()}
    return {}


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
    _abandon(change, header.run, steps)


def _abandon(change: Change, run: int, step: int) -> None:
    head = change.head
    head.abandoned = with_branch(head.abandoned, Branch(run, step, head.run.number))
    head.cut_short = CutShort("unknown")

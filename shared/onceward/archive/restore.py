"""Puts a thread's archived rows back."""

from collections.abc import Iterable, Iterator, Sequence

from onceward.archive.chunks import Incomplete, archived_rows
from onceward.archive.ledger import Ledger, Standing, standings, unwanted
from onceward.archive.table import required
from onceward.errors import NotFound
from onceward.runs.checkpoint_index import Rebuilder
from onceward.runs.head_writes import check_writable
from onceward.runs.model import DELETING
from onceward.runs.upgrade import relisted
from onceward.state.frames import frame_span
from onceward.storage.layout import LEDGER, thread_part
from onceward.storage.ports import Backend, Check, Conflict, Mutation, Put, Row, Store
from onceward.storage.services import Table
from onceward.storage.transactions import attempts, batches


class Deleting(NotFound):
    def __init__(self, thread_id: str) -> None:
        super().__init__(f"thread {thread_id!r} is partly deleted: run `onceward delete` again to finish")


def restore(backend: Backend, table: Table | None, thread_id: str) -> bool:
    """Returns whether anything of it was archived. Until the last commit, the thread counts as archived."""
    store, part, before = backend.store, thread_part(thread_id), None
    for _ in attempts(f"thread {thread_id!r}"):
        now = standings(store, [part]).get(part)
        if now is None:
            raise NotFound(f"no thread {thread_id!r}")
        if now.head.archived == DELETING:
            raise Deleting(thread_id)
        if not now.ledger.copies:
            return before is not None
        before = now
        check_writable(part, now.head)
        rows = _puts(store, now, archived_rows(required(table), now))
        last = [
            now.write_ledger(Ledger(place=now.ledger.place, restored_at=backend.clock.now())),
            *(now.write_head(None, backend.clock.now()) if now.head.archived else ()),
            *(unwanted(part, copy) for copy in now.ledger.copies),
        ]
        try:
            _commit(store, now, rows, last)
            return True
        except Conflict:
            continue
        except Incomplete:  # also when another caller has restored it, and the job has dropped the copy
            latest = standings(store, [part]).get(part)
            if latest and latest.ledger_version == now.ledger_version:
                raise
    raise AssertionError("unreachable")


def _puts(store: Store, now: Standing, rows: Iterable[Row]) -> Iterator[Put]:
    """The archived rows, in today's lanes, with the checkpoint index made again from their frames."""
    index = Rebuilder()
    for row in rows:
        yield Put(relisted(row))
        yield from index.after(row)
    # Only the frame after them tells whether the last archived checkpoint had ended.
    following = now.ledger.frames + 1
    yield from index.after_each(store.read([frame_span(now.part, following, following)]))


def _commit(store: Store, now: Standing, mutations: Iterable[Mutation], last: Sequence[Mutation]) -> None:
    """Commit in batches, each only if the ledger is unchanged. `last` joins the last one."""
    held: Sequence[Mutation] = []
    for batch in batches(mutations):
        if held:
            store.commit([Check(now.part, LEDGER, now.ledger_version), *held])
        held = batch
    store.commit([*last, *held])

"""Puts a thread's archived rows back."""

from collections.abc import Iterable, Sequence

from onceward.archive.chunks import Incomplete, archived_rows
from onceward.archive.ledger import DELETING, LEDGER, Ledger, Standing, standings, unwanted
from onceward.archive.table import required
from onceward.errors import NotFound
from onceward.runs.model import thread_part
from onceward.storage.ports import Backend, Check, Conflict, Mutation, Put, Store
from onceward.storage.services import Table
from onceward.storage.transactions import BATCH_BYTES, BATCH_MUTATIONS, weight


class Deleting(NotFound):
    def __init__(self, thread_id: str) -> None:
        super().__init__(f"thread {thread_id!r} is partly deleted: run `onceward delete` again to finish")


def restore(backend: Backend, table: Table | None, thread_id: str) -> bool:
    """Returns whether anything of it was archived. Until the last commit, the thread counts as archived."""
    store, part, before = backend.store, thread_part(thread_id), None
    while True:
        now = standings(store, [part]).get(part)
        if now is None:
            raise NotFound(f"no thread {thread_id!r}")
        if now.head.archived == DELETING:
            raise Deleting(thread_id)
        if not now.ledger.copies:
            return before is not None
        before = now
        rows = map(Put, archived_rows(required(table), now))
        last = [
            now.write_ledger(Ledger(place=now.ledger.place, restored_at=backend.clock.now())),
            *[now.write_head(None)] * bool(now.head.archived),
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


def _commit(store: Store, now: Standing, mutations: Iterable[Mutation], last: Sequence[Mutation]) -> None:
    """Commit in batches, each only if the ledger is unchanged. `last` joins the last one."""
    batch: list[Mutation] = []
    size = 0
    for mutation in mutations:
        if batch and (len(batch) >= BATCH_MUTATIONS or size + weight(mutation) > BATCH_BYTES):
            store.commit([Check(now.part, LEDGER, now.ledger_version), *batch])
            batch, size = [], 0
        batch.append(mutation)
        size += weight(mutation)
    store.commit([*last, *batch])

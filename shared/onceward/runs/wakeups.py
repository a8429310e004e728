"""Sends what a commit calls for, and sweeps up what was lost on the way."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from onceward.runs import outbox
from onceward.runs.model import DEADLINE, DUE, OUTBOX, rank, thread_of
from onceward.runs.thread import Thread
from onceward.storage.ports import Backend, IndexEntry, KeyRange, Store, Unavailable, Wake

_PAGE = 200


def announce(thread: Thread) -> None:
    """Enqueue the thread's next due time and publish its events. Raises if the queue does not answer."""
    backend, rows, copies = thread.backend, thread.events, thread.wakes
    thread.events, thread.wakes = [], 0
    if backend.queue and thread.found and (due := thread.head.due()) is not None:
        for _ in range(max(copies, 1)):
            backend.queue.send(Wake(thread.id, thread.head.frames), due)
    if rows:
        outbox.publish(backend, rows)


def entries(
    store: Store, lanes: Sequence[str], up_to: float | None = None, page: int = _PAGE
) -> Iterator[IndexEntry]:
    after = None
    while found := store.scan(lanes, limit=page, up_to=None if up_to is None else rank(up_to), after=after):
        yield from found
        if len(found) < page:
            return
        after, page = found[-1], min(page * 4, _PAGE)


class Swept(NamedTuple):
    woken: int
    published: int


def sweep(backend: Backend, grace: float) -> Swept:
    """Wake the threads, and publish the events, that are overdue by more than `grace` seconds."""
    from onceward.state.node_cache import remove_expired

    now, woken, published = backend.clock.now(), 0, 0
    failed: Unavailable | None = None
    if backend.queue:
        try:
            for entry in entries(backend.store, [DUE, DEADLINE], now - grace):
                backend.queue.send(Wake(thread_of(entry.part)), now)
                woken += 1
        except Unavailable as error:  # dead letters must go out even while the queue is down
            failed = error
    unsent = entries(backend.store, [OUTBOX], now - grace)
    while page := [KeyRange(entry.part, entry.key) for entry in islice(unsent, _PAGE)]:
        published += outbox.publish(backend, sorted(backend.store.read(page), key=lambda row: row.rank))
    remove_expired(backend.store, now)
    if failed:
        raise failed
    return Swept(woken, published)

"""Threads in their own right: made before any run, given metadata, and searched."""

import json
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice
from typing import Any, Literal

from onceward.errors import NotFound, Refused
from onceward.runs import metadata as meta
from onceward.runs.model import DELETING, ORDERS, THREAD_STATUSES, Head, Order, ThreadStatus
from onceward.runs.thread import Change, Thread, checked_id
from onceward.storage import layout
from onceward.storage.envelope import pack, unpack
from onceward.storage.ports import Backend, Delete, IndexEntry, Insert, KeyRange, Mutation, Put, Row, Store

MAX_RESULTS = 1000
_TERMS_JOINED = 8  # the rest of a filter is checked on the heads
_SMALLEST_PAGE, _LARGEST_PAGE = 32, 2048
_HEADS_A_READ = 100
_LAST_KEY = "\U0010ffff"


class ThreadExists(Refused):
    pass


@dataclass(frozen=True)
class ThreadInfo:
    thread_id: str
    metadata: dict[str, Any]
    status: ThreadStatus
    """That of the run whose turn it is, or "empty" before its first run."""
    graph: str | None
    created_at: datetime
    updated_at: datetime
    """When it last gained a run, changed its status or metadata, or had its state edited."""
    archived: bool
    ranks: Mapping[Order, int] = field(repr=False, compare=False)
    """Where it stands in each order, for a search to go on from."""


def create(
    backend: Backend,
    thread_id: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    if_exists: Literal["raise", "do_nothing"] = "raise",
) -> ThreadInfo:
    """Make a thread with no run. One that exists is left as it is."""
    if if_exists not in ("raise", "do_nothing"):
        raise Refused('if_exists must be "raise" or "do_nothing"')
    thread = Thread(backend, str(uuid.uuid4()) if thread_id is None else checked_id(thread_id, "thread_id"))
    new = Head.new(backend.clock.now())
    new.metadata = meta.as_text(meta.searchable(metadata))
    thread.change(lambda change: None, create=new)
    if thread.head.archived == DELETING:
        raise ThreadExists(f"thread {thread.id!r} is partly deleted: run `onceward delete` again to finish")
    if thread.head.epoch != new.epoch and if_exists == "raise":
        raise ThreadExists(f"thread {thread.id!r} already exists")
    return _info(thread.id, thread.head)


def get(backend: Backend, thread_id: str) -> ThreadInfo:
    """An archived thread is found too."""
    thread = _load(backend, thread_id)
    return _info(thread.id, thread.head)


def update(
    backend: Backend, thread_id: str, metadata: Mapping[str, Any] | None = None, remove: Iterable[str] = ()
) -> ThreadInfo:
    """Set these keys of the thread's metadata, and remove those. The others stay."""
    thread, given = _load(backend, thread_id), meta.searchable(metadata)
    removed = {remove} if isinstance(remove, str) else set(remove)
    thread.change(lambda change: merge_metadata(change, given, removed))
    return _info(thread.id, thread.head)


def merge_metadata(change: Change, metadata: Mapping[str, Any], remove: Iterable[str] = ()) -> None:
    _refuse_if_deleting(change.thread.id, change.head)
    merged = json.loads(change.head.metadata) | dict(metadata)
    for key in remove:
        merged.pop(key, None)
    change.head.metadata = meta.as_text(meta.searchable(merged))


def search(
    backend: Backend,
    metadata: Mapping[str, Any] | None = None,
    status: str | Sequence[str] | None = None,
    order: Order = "updated",
    limit: int = 10,
    after: ThreadInfo | None = None,
) -> list[ThreadInfo]:
    """The threads whose metadata contains this, newest first. For the next page, pass the last as `after`."""
    statuses = THREAD_STATUSES if status is None else [status] if isinstance(status, str) else status
    if not isinstance(statuses, Sequence) or any(each not in THREAD_STATUSES for each in statuses):
        raise Refused(f"status must be among {', '.join(THREAD_STATUSES)}")
    if order not in ORDERS:
        raise Refused('order must be "updated" or "created"')
    if type(limit) is not int or not 0 <= limit <= MAX_RESULTS:
        raise Refused(f"limit must be a whole number from 0 to {MAX_RESULTS}")
    wanted, store = meta.searchable(metadata), backend.store
    lists = [
        [layout.search_lane(order, term) for term in either]
        for either in meta.required_terms(wanted)[:_TERMS_JOINED]
    ]
    if status is not None or not lists:
        lists.append([layout.search_lane(order, each) for each in statuses])
    if not wanted:  # a thread in format 1 has no metadata, and is listed only by its runs
        lists[0] += map(layout.run_lane_1, statuses)
    start = IndexEntry(after.ranks[order], layout.thread_part(after.thread_id), "") if after else None
    candidates = _in_all([_LaneReader(store, lanes) for lanes in lists], start)
    found: dict[str, ThreadInfo] = {}
    size = limit
    while len(found) < limit and (page := list(islice(candidates, min(size, _HEADS_A_READ)))):
        heads = {row.part: row.value for row in store.read([KeyRange(it.part, layout.HEAD) for it in page])}
        for entry in page:
            head = unpack(heads[entry.part], Head) if entry.part in heads else None
            if head and _stands_for(entry, head) and head.status in statuses:
                info = _info(layout.thread_of(entry.part), head)
                if meta.contains(info.metadata, wanted):
                    found.setdefault(entry.part, info)
        size *= 2
    return list(found.values())[:limit]


def tombstone(thread_id: str) -> Put:
    """Records that a thread with this id was deleted. It holds only a digest of the id."""
    return Put(Row(layout.tombstone_part(thread_id), layout.TOMBSTONE, pack(None)))


def was_deleted(store: Store, thread_id: str) -> bool:
    return bool(store.read([KeyRange(*tombstone(thread_id).row[:2])]))


def unless_deleted(thread_id: str) -> list[Mutation]:
    """Makes a commit conflict if the id has a tombstone. Only an insert can ask whether a row is absent."""
    row = tombstone(thread_id).row
    return [Insert(row), Delete(KeyRange(row.part, row.key))]


def _load(backend: Backend, thread_id: str) -> Thread:
    thread = Thread(backend, checked_id(thread_id, "thread_id"))
    thread.load()
    _refuse_if_deleting(thread.id, thread.head)
    return thread


def _refuse_if_deleting(thread_id: str, head: Head) -> None:
    if head.archived == DELETING:
        raise NotFound(f"no thread {thread_id!r}")


def _info(thread_id: str, head: Head) -> ThreadInfo:
    run = head.run
    times = (run.created_at, run.updated_at) if head.in_format_1 else (head.created_at, head.updated_at)
    created_at, updated_at = (datetime.fromtimestamp(at, UTC) for at in times)
    ranks = {order: layout.rank(run.created_at if head.in_format_1 else head.time(order)) for order in ORDERS}
    facts = json.loads(head.metadata), head.status, run.graph or None
    return ThreadInfo(thread_id, *facts, created_at, updated_at, bool(head.archived), ranks)


def _stands_for(entry: IndexEntry, head: Head) -> bool:
    """Of the entries that a thread in format 1 has, one for each run, only the current run's counts."""
    if head.archived == DELETING:
        return False
    if entry.key.startswith(layout.SEARCH):
        return True
    return head.in_format_1 and entry.key == layout.run_key(head.run.number)


class _LaneReader:
    """Reads some lanes as one list, newest first, and skips what it is asked to without reading it."""

    def __init__(self, store: Store, lanes: Sequence[str]) -> None:
        self._store, self._lanes = store, lanes
        self._page: deque[IndexEntry] = deque()
        self._more = True
        self._asked = 0
        """How many times the page in hand has been of use."""

    def first_below(self, bound: IndexEntry | None) -> IndexEntry | None:
        while self._page and bound and self._page[0] >= bound:
            self._page.popleft()
        if not self._page and self._more:
            # Pages grow while most of each is used, and stay small while most is skipped.
            size = min(max(4 * self._asked, _SMALLEST_PAGE), _LARGEST_PAGE)
            self._page.extend(self._store.scan(self._lanes, limit=size, after=bound, descending=True))
            self._more, self._asked = len(self._page) == size, 0
        self._asked += 1
        return self._page[0] if self._page else None


def _in_all(readers: Sequence[_LaneReader], bound: IndexEntry | None) -> Iterator[IndexEntry]:
    """The threads that every reader lists. A thread has one rank in all, so each skips to the furthest."""
    while True:
        firsts = []
        for reader in readers:
            if (first := reader.first_below(bound)) is None:
                return
            firsts.append(first)
            if len(readers) > 1:
                bound = IndexEntry(first.rank, first.part, _LAST_KEY)
        if firsts[0][:2] == firsts[-1][:2]:
            yield firsts[0]
            bound = firsts[0] if len(readers) == 1 else firsts[0]._replace(key="")

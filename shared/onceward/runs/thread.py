"""Reads a thread, and changes it by compare-and-swap."""

import re
import uuid
from collections.abc import Callable, Sequence
from typing import TypeVar

from onceward.errors import NotFound, Refused, Unstorable
from onceward.runs.model import HEAD, Head, RunRecord, run_key, thread_part
from onceward.state.frames import FRAMES, MAX_STATE_BYTES, Changes, Log, frame_span, size
from onceward.state.snapshot import largest
from onceward.storage.envelope import pack, unpack
from onceward.storage.ports import (
    Backend,
    Conflict,
    Insert,
    KeyRange,
    Mutation,
    Put,
    Row,
    Swap,
    Unavailable,
    new_version,
)

T = TypeVar("T")

_ID = re.compile(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,512}")
_WRITERS_KEPT = 8
_TRIES_UNANSWERED = 4


class Archived(Refused):
    def __init__(self, thread_id: str) -> None:
        super().__init__(f"thread {thread_id!r} is archived: restore it first, with `onceward restore`")


def checked_id(value: object, name: str) -> str:
    text = str(value) if isinstance(value, int | uuid.UUID) else value
    if not isinstance(text, str) or not _ID.fullmatch(text):
        raise Refused(f"{name} must be text of 1 to 512 characters, with no control characters")
    return text


class Change:
    """One atomic write in the making."""

    def __init__(self, thread: "Thread", head: Head) -> None:
        self.thread, self.head, self.part = thread, head, thread.part
        self.backend = thread.backend
        self.now = thread.backend.clock.now()
        self.mutations: list[Mutation] = []
        self.events: list[Row] = []
        self.log: Log | None = None
        self.durable = True
        self.wakes = 0
        """How many slots it makes due at once. Each needs a message, to get a worker of its own."""

    @property
    def run(self) -> RunRecord:
        return self.head.run

    def append(self, changes: Changes) -> None:
        """Add a frame to the thread's state."""
        log, row = (self.log or self.thread.state()).append(self.part, changes)
        if size(log.snapshot) > MAX_STATE_BYTES:
            raise Unstorable(
                f"the state is over the limit of {MAX_STATE_BYTES >> 20} MiB. "
                f"Largest: {largest(log.snapshot)}",
                cause="state too large",
            )
        self.log = log
        self.head.frames = self.run.frames = log.first, log.last
        self.mutations.append(Put(row))

    def save(self, run: RunRecord) -> None:
        """Store a run's own rows, which lists read. The head is ahead of them between changes of status."""
        self.mutations += map(Put, run.rows(self.part))


class Thread:
    """The thread as last seen. Not safe for concurrent use."""

    def __init__(self, backend: Backend, thread_id: str) -> None:
        self.backend, self.id, self.part = backend, thread_id, thread_part(thread_id)
        self.found: Head | None = None
        self.events: list[Row] = []
        """Committed through this object, and not yet handed to the outbox."""
        self.wakes = 0
        self.log = Log()
        self.loaded_loop: object = None
        self._row: Row | None = None
        self._frames: list[Row] = []

    @property
    def head(self) -> Head:
        if self.found is None:
            raise NotFound(f"no thread {self.id!r}")
        return self.found

    @property
    def version(self) -> int:
        return self._row.version if self._row else 0

    def load(self, also: Sequence[KeyRange] = (), frames: tuple[int, int] | None = None) -> list[Row]:
        """Read the head, and in the same round trip other rows, which are returned."""
        spans = [KeyRange(self.part, HEAD), *also]
        if frames and frames[1] > self.log.last:
            spans.append(frame_span(self.part, max(frames[0], self.log.last + 1), frames[1]))
        rows = self.backend.store.read(spans)
        before = self.found
        self._row = next((row for row in rows if row[:2] == (self.part, HEAD)), None)
        self.found = unpack(self._row.value, Head) if self._row else None
        self._frames = [row for row in rows if row.part == self.part and row.key.startswith(FRAMES)]
        if not (before and self.found and before.epoch == self.found.epoch):
            self.log = Log()
        return [row for row in rows if row is not self._row]

    def state(self) -> Log:
        """The state that the head points at. Frames never change, so only the missing ones are read."""
        first, last = self.head.frames if self.found else (0, 0)
        if self.log.last != last:
            span = frame_span(self.part, max(first, self.log.last + 1), last)
            rows = [row for row in self._frames if span.start <= row.key < str(span.stop)]
            if len(rows) != last + 1 - max(first, self.log.last + 1):
                rows = self.backend.store.read([span])
            self.log, self._frames = self.log.extend(rows), []
            if self.log.last != last:
                raise Unavailable(f"the state of thread {self.id!r} was removed while it was being read")
        return self.log

    def run(self, number: int) -> RunRecord | None:
        if number == self.head.run.number:
            return self.head.run
        rows = self.backend.store.read([KeyRange(self.part, run_key(number))])
        return unpack(rows[0].value, RunRecord) if rows else None

    def change(self, edit: Callable[[Change], T], *, create: Head | None = None) -> T:
        """Apply `edit` to the latest head and commit, again and again until no other writer gets in between.

        `Conflict` comes out only if one of the edit's own conditions failed.
        """
        tried: dict[int, tuple[Change, T]] = {}
        unanswered = 0
        while True:
            was = self._row
            value = was.value if was else pack(create or self.head)
            change = Change(self, unpack(value, Head))
            result = edit(change)
            if not change.mutations and change.head == self.found:
                return result
            row = self._seal(change, was)
            tried[row.version] = change, result
            try:
                self.backend.store.commit(
                    [Swap(row, was.version, change.durable) if was else Insert(row), *change.mutations]
                )
            except (Conflict, Unavailable) as error:
                unanswered += isinstance(error, Unavailable)
                self.load()
                for version in (self.version, *(self.found.writers if self.found else ())):
                    if version in tried:
                        return self._committed(*tried[version])
                if unanswered == _TRIES_UNANSWERED or (isinstance(error, Conflict) and self._row == was):
                    raise
                if isinstance(error, Unavailable):
                    self.backend.clock.sleep(0.05 * unanswered)
            else:
                self._row, self.found = row, change.head
                return self._committed(change, result)

    def _seal(self, change: Change, was: Row | None) -> Row:
        head = change.head
        if was:
            head.writers = [was.version, *head.writers][:_WRITERS_KEPT]
        before = self.found.run if self.found else None
        if (
            not before
            or before.number != head.run.number
            or before.status != head.run.status
            or before.finished
        ):
            change.save(head.run)
        return Row(self.part, HEAD, pack(head), new_version(), *head.index())

    def _committed(self, change: Change, result: T) -> T:
        self.log = change.log or self.log
        self.events += change.events
        self.wakes = change.wakes or self.wakes
        return result

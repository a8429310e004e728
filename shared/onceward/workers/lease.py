"""A worker's hold on one slot. Every write that it makes goes through here, and is fenced."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from onceward.effects.journal import Journal
from onceward.errors import LeaseLost
from onceward.runs.model import HEAD, Slot
from onceward.runs.thread import Change, Thread
from onceward.settings import Settings
from onceward.stepping.contract import FinishedStep
from onceward.storage.ports import MAX_COMMIT_BYTES, Check, Conflict, Mutation, Put, Unavailable

log = logging.getLogger("onceward")

Edit = Callable[[Change, Slot], None]


class Lease:
    def __init__(self, thread: Thread, slot: Slot, settings: Settings) -> None:
        self.thread, self.token, self.settings = thread, slot.lease, settings
        self.clock = thread.backend.clock
        self.until = slot.due or 0
        self.deadline = self.clock.now() + settings.step_seconds
        self.held = True
        self.unanswered = False
        """It was given up because of the store, so there may be no other worker to carry on."""
        self.journal: Journal | None = None
        self.unsaved: list[FinishedStep] = []
        self.lock = threading.RLock()

    def commit(self, edit: Edit | None = None, mutations: Sequence[Mutation] = ()) -> None:
        """Apply `edit`, with whatever is staged or waits in the journal. Renews the lease if it is kept."""
        with self.lock:
            if not self.held:
                raise LeaseLost
            waiting, mark = self.journal.waiting() if self.journal else ([], 0)
            try:
                self.until = self.thread.change(
                    lambda change: self._apply(change, edit, [*waiting, *mutations])
                )
            except (LeaseLost, Unavailable) as error:
                # After an unanswered write, this worker no longer knows what is stored.
                self.held = isinstance(error, Unavailable) and not (
                    edit or mutations or waiting or self.unsaved
                )
                self.unanswered = isinstance(error, Unavailable) and not self.held
                raise
            self.held, self.unsaved = self.until > 0, []
            if self.journal:
                self.journal.written(waiting, mark)

    def _apply(self, change: Change, edit: Edit | None, mutations: Sequence[Mutation]) -> float:
        run = change.run
        slot = next((slot for slot in run.slots if slot.lease == self.token), None)
        if slot is None:
            raise LeaseLost
        for finished in self.unsaved:
            change.append(finished.changes)
            run.started, run.cursor = True, finished.cursor
        run.journalled |= bool(mutations)
        change.mutations += mutations
        if edit:
            edit(change, slot)
        for slot in change.run.slots:
            if slot.lease == self.token:
                # Moving the due time rewrites an index entry, so quick steps leave it.
                if not slot.due or slot.due < change.now + self.settings.lease_seconds * 0.9:
                    slot.due = change.now + self.settings.lease_seconds
                return slot.due
        return 0

    def save_later(self, finished: FinishedStep) -> None:
        with self.lock:
            # Checkpoints of a large input would not fit in one commit with the step's own.
            if sum(len(value or b"") for value in finished.changes.values()) < MAX_COMMIT_BYTES / 8:
                self.unsaved.append(finished)
                return
            self.commit()
            self.unsaved = [finished]
            self.commit()

    def write(self, mutations: Sequence[Mutation] = ()) -> None:
        self.commit(None, mutations)

    def confirm(self) -> None:
        for _ in range(3):  # a worker can freeze in the renewal too
            if self.held and self.clock.now() <= self.until - self.settings.lease_seconds / 3:
                return
            self.commit()
        if self.clock.now() > self.until:
            raise LeaseLost

    def write_late(self, mutations: Sequence[Put]) -> None:
        thread = Thread(self.thread.backend, self.thread.id)
        while True:
            thread.load()
            if thread.found is None or thread.head.archived:  # nothing may be added to an erased thread
                return None
            with suppress(Conflict):
                return thread.backend.store.commit([Check(thread.part, HEAD, thread.version), *mutations])

    def renew(self) -> None:
        now = self.clock.now()
        if self.held and self.until - now < self.settings.lease_seconds * 2 / 3 and now < self.deadline:
            if not self.lock.acquire(blocking=False):  # the write under way renews it
                return
            try:
                self.commit()
            except LeaseLost:
                pass
            except Exception as error:
                log.warning(
                    "the lease on thread %r was not renewed: %s", self.thread.id, type(error).__name__
                )
            finally:
                self.lock.release()

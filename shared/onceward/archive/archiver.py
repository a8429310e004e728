"""What the app does with the archive: fill it, restore from it, and erase a thread everywhere."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from onceward.archive.erase import delete
from onceward.archive.restore import Deleting, restore
from onceward.archive.table import required
from onceward.errors import NotFound
from onceward.graphs.registry import Graphs
from onceward.runs.model import RunRecord
from onceward.runs.thread import Archived, Thread, checked_id
from onceward.storage.ports import Backend

if TYPE_CHECKING:
    from onceward.archive.job import ArchiveCounts

T = TypeVar("T")


@dataclass(frozen=True)
class Archiver:
    backend: Backend
    erase_dead_letters: Callable[[str], object]

    def archive(self, graphs: Graphs, days: float, dry_run: bool, task: int, tasks: int) -> "ArchiveCounts":
        from onceward.archive.job import Job

        job = Job(self.backend, required(self.backend.services.archive), graphs, days, task, tasks)
        return job.rehearse() if dry_run else job.run()

    def restore(self, thread_id: str) -> bool:
        return restore(self.backend, self.backend.services.archive, checked_id(thread_id, "thread_id"))

    def delete(self, thread_id: str, *, only_if_begun: bool = False) -> None:
        table, thread_id = self.backend.services.archive, checked_id(thread_id, "thread_id")
        delete(self.backend, table, thread_id, self.erase_dead_letters, only_if_begun=only_if_begun)

    def adding_to(self, thread_id: str | None, add: Callable[[], T]) -> T:
        """New input brings an archived thread back first, and finishes a deletion that died halfway."""
        try:
            return add()
        except Archived:
            try:
                self.restore(str(thread_id))
            except Deleting:
                self.delete(str(thread_id), only_if_begun=True)
        return add()

    def run(self, thread: Thread, number: int) -> RunRecord:
        """The run, brought back if need be: a repeat of an old request gets the run that it started."""
        run = thread.run(number)
        if run is None:
            self.restore(thread.id)
            thread.load()
            run = thread.run(number)
        if run is None:
            raise NotFound(f"run {number} of thread {thread.id!r} is archived")
        return run

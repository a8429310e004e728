"""The archive job: finds old history, and ships it in bounded batches."""

import logging
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice
from tempfile import TemporaryFile
from typing import IO, Any

import msgspec
import zstandard

from onceward import telemetry
from onceward.archive.export import Copier, StillNeeded
from onceward.archive.ledger import Standing, standings
from onceward.archive.loads import Load, Shipper, Superseded
from onceward.errors import OncewardError, Refused
from onceward.runs.model import STATUSES
from onceward.storage.layout import run_key, run_lanes, thread_of
from onceward.storage.ports import Backend, Unavailable
from onceward.storage.services import Table
from onceward.storage.transactions import entries

log = logging.getLogger("onceward")

# A table takes 1,500 loads a day, so a batch is as large as a small container's memory allows.
BATCH_THREADS = 5000
BATCH_BYTES = 64 * 2**20
_PAGE = 200


@dataclass
class ArchiveCounts:
    """Counts of threads. One that is too large for a single copy counts as compacted for each earlier one."""

    archived: int = 0
    compacted: int = 0
    held: int = 0
    """Old, but with an open dead letter, an unpublished event or a business key in hand."""
    failed: int = 0
    """Their rows could not be read. The log names them."""
    superseded: bool = False
    """A job that started later took over."""


class Job:
    def __init__(
        self,
        backend: Backend,
        table: Table,
        graphs: Mapping[str, Any],
        days: float,
        task: int,
        tasks: int,
    ) -> None:
        if not 0 <= days <= 36_500:
            raise Refused("the age must be from 0 to 36,500 days")
        if not 0 <= task < tasks:
            raise Refused(f"there is no task {task} among {tasks}: they are numbered from 0")
        self.store, self.clock, self.graphs = backend.store, backend.clock, graphs
        self.cutoff = self.clock.now() - days * 86_400
        self.shipper = Shipper(backend, table, task, tasks)
        self.outcome = ArchiveCounts()
        self._prepare = cache(self._import)
        self._more = True

    def rehearse(self) -> ArchiveCounts:
        """Count what `run` would do, and change nothing."""
        for batch, _ in self._batches():
            whole = sum(move.whole for move in batch.moves)
            self.outcome.archived += whole
            self.outcome.compacted += len(batch.moves) - whole
        return self.outcome

    def run(self) -> ArchiveCounts:
        shipper, outcome = self.shipper, self.outcome
        shipper.take_over()
        shipper.drop_unwanted()
        try:
            while self._more:
                for batch, lines in self._batches():
                    shipper.ship(batch, lines)
                    log.info("archived a batch of %d threads", len(batch.moves))
        except Superseded:
            outcome.superseded = True
        shipper.drop_unwanted()
        outcome.archived, outcome.compacted = shipper.moved["archived"], shipper.moved["compacted"]
        if not (outcome.superseded or outcome.failed):
            telemetry.gauge("onceward_job_last_success_seconds", self.clock.now(), job="archive")
        return outcome

    def _batches(self) -> Iterator[tuple[Load, IO[bytes]]]:
        self._more, self.outcome.held, self.outcome.failed = False, 0, 0
        candidates = self._candidates()
        while True:
            batch, at = Load(uuid.uuid4().hex, 0, []), int(self.clock.now())
            with TemporaryFile() as lines:
                for standing in candidates:
                    self._copy(standing, batch, lines, at)
                    if len(batch.moves) >= BATCH_THREADS or lines.tell() >= BATCH_BYTES:
                        break
                if not batch.moves:
                    return
                yield batch, lines

    def _candidates(self) -> Iterator[Standing]:
        """Each thread with a run that began by the cutoff. It is met at its first stored run."""
        old = entries(self.store, run_lanes(STATUSES), self.cutoff)
        mine = (entry for entry in old if self.shipper.owns(entry.part))
        while page := list(islice(mine, _PAGE)):
            found = standings(self.store, {entry.part for entry in page})
            for entry in page:
                now = found.get(entry.part)
                wanted = now and not now.head.archived and now.ledger.restored_at <= self.cutoff
                if now and wanted and entry.key == run_key(now.ledger.runs + 1):
                    yield now

    def _copy(self, standing: Standing, batch: Load, lines: IO[bytes], at: int) -> None:
        mark = lines.tell()
        copier = Copier(self.store, standing, lines, at, self._prepare)
        try:
            copier.write(self.cutoff)
        except StillNeeded:
            self.outcome.held += 1
        except Unavailable:
            raise
        except (OncewardError, msgspec.DecodeError, zstandard.ZstdError) as error:
            self.outcome.failed += 1
            log.error("thread %r was not archived: %s", thread_of(standing.part), type(error).__name__)
        else:
            if copier.lines:
                batch.moves.append(copier.move)
                batch.lines += copier.lines
                self._more |= copier.cut_short
            return
        lines.seek(mark)
        lines.truncate()

    def _import(self, graph: str) -> None:
        try:
            self.graphs[graph]
        except OncewardError:
            log.warning("graph %r cannot be loaded, so values of its classes will not be readable", graph)

"""Embedded workers have no queue: they ask the store what is due."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from onceward.errors import OncewardError
from onceward.runs.due import lanes
from onceward.runs.head_writes import OlderWorkerBusy
from onceward.runs.model import Head
from onceward.storage.envelope import NewerFormat, unpack
from onceward.storage.layout import HEAD, thread_of
from onceward.storage.ports import KeyRange, Unavailable, Wake
from onceward.storage.transactions import entries
from onceward.workers.worker import Worker

log = logging.getLogger("onceward")

_POLL_SECONDS = 0.05
_CHORES_SECONDS = 5


class Poller:
    """Leaves alone the runs of graphs that this process does not have.

    It scans only its own graphs' lanes. Those of format 1 mix all graphs, so it notes what it passed over.
    """

    def __init__(self, worker: Worker, chores: Callable[[], object]) -> None:
        self.worker, self.store, self.clock = worker, worker.backend.store, worker.backend.clock
        self._chores = chores
        self._foreign: dict[str, int] = {}
        self._broken: set[str] = set()
        self._busy: set[tuple[str, int]] = set()
        self._lock = threading.Lock()

    def step(self) -> bool:
        graphs = self._graphs()
        for entry in entries(self.store, lanes(graphs), self.clock.now(), page=4):
            mark = entry.part, entry.rank
            with self._lock:  # so that this process's own threads do not race for one claim
                if mark in self._busy or self._foreign.get(entry.part) == entry.rank:
                    continue
                self._busy.add(mark)
            free = partial(self._busy.discard, mark)  # a wide step's other batches have the same mark
            ours = partial(self._ours, part=entry.part, rank=entry.rank)
            try:
                if self.worker.invoke(Wake(thread_of(entry.part)), ours, free):
                    return True
            except OlderWorkerBusy:
                continue
            except NewerFormat as error:
                self._foreign[entry.part] = entry.rank
                log.warning("leaving a run alone: %s", error)
            finally:
                free()
            if graphs & self._broken:  # the rest of its lane need not be read
                return self.step()
        return False

    def work(self, until_idle: bool, threads: int, stop: threading.Event) -> None:
        ended = threading.Event()

        def loop(lead: bool) -> None:
            chores_at = 0.0
            while not (stop.is_set() or ended.is_set() or self.worker.stopping):
                try:
                    if lead and self.clock.now() >= chores_at:
                        chores_at = self.clock.now() + _CHORES_SECONDS
                        self._chores()
                    if self.step():
                        continue
                    due = self._next_due()
                except Unavailable as error:
                    log.warning("the store did not answer: %s", error)
                    due = self.clock.now() + 1
                if due is None and until_idle:
                    return
                wait = _POLL_SECONDS if due is None else due - self.clock.now()
                self.clock.sleep(min(max(wait, 0.002), _POLL_SECONDS))

        with ThreadPoolExecutor(max(threads - 1, 1), "onceward-worker") as pool:
            others = [pool.submit(loop, False) for _ in range(threads - 1)]
            for other in others:
                other.add_done_callback(lambda done: ended.set() if done.exception() else None)
            try:
                loop(True)
            finally:
                ended.set()
        for other in others:
            other.result()

    def _graphs(self) -> set[str]:
        return self.worker.graphs.stored_names() - self._broken

    def _ours(self, graph: str, part: str, rank: int) -> bool:
        if graph in self.worker.graphs and graph not in self._broken:
            try:
                return bool(self.worker.prepared(graph))
            except OncewardError as error:  # it spends none of its runs' attempts, and holds up no others
                self._broken.add(graph)
                log.error("leaving alone the runs of graph %r: %s", graph, error)
        self._foreign[part] = rank
        return False

    def _next_due(self) -> float | None:
        for entry in entries(self.store, lanes(self._graphs(), deadlines=False), page=4):
            if self._foreign.get(entry.part) == entry.rank:
                continue
            for row in self.store.read([KeyRange(entry.part, HEAD)]):
                with suppress(NewerFormat):
                    if self._ours(unpack(row.value, Head).run.graph, entry.part, entry.rank):
                        return entry.rank / 1e6
        return None

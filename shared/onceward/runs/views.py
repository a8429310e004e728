"""Runs and effects as users see them."""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from onceward.effects.journal import NOTES
from onceward.effects.model import EffectRecord
from onceward.effects.results import restore
from onceward.errors import NotFound, Refused
from onceward.runs.model import (
    HEAD,
    QUEUED,
    STATUSES,
    Failure,
    Head,
    RunRecord,
    Status,
    number_in,
    rank,
    run_key,
    run_lane,
    thread_of,
    thread_part,
)
from onceward.runs.thread import Thread
from onceward.state.codec import decode, reading_for
from onceward.state.frames import Log, Snapshot, frame_span
from onceward.state.snapshot import output_of
from onceward.stepping.contract import PendingInterrupt
from onceward.storage.envelope import unpack
from onceward.storage.ports import IndexEntry, KeyRange, Store

if TYPE_CHECKING:
    from langgraph.types import Interrupt


def reading(graph: object) -> AbstractContextManager[None]:
    """Decode with this graph's classes, if this process has the graph."""
    return reading_for(graph) if graph else nullcontext()


@dataclass(frozen=True)
class RunSummary:
    thread_id: str
    run_id: str
    request_id: str
    graph: str
    status: Status
    error: str | None
    """Why it is dead, or why its step is being tried again."""
    next: tuple[str, ...]
    steps: int
    metadata: dict[str, Any]
    created_at: datetime
    updated_at: datetime
    behind: str | None
    """The id of the run that this one is queued behind."""
    rolled_back: bool
    dead_letter: str | None
    """The id of its open dead letter."""
    number: int = field(repr=False)
    """Its place among the thread's runs, from 1."""
    position: IndexEntry = field(repr=False)


@dataclass(frozen=True)
class Run(RunSummary):
    _state: Callable[[], Snapshot] = field(repr=False, compare=False)
    _questions: Sequence[PendingInterrupt] = field(repr=False, compare=False)
    _graph: Callable[[], object] = field(repr=False, compare=False)

    @cached_property
    def values(self) -> Any:
        """What `invoke` would have returned by now."""
        with reading(self._graph()):
            return output_of(self._state())

    @cached_property
    def interrupts(self) -> "tuple[Interrupt[Any], ...]":
        """The questions that hold it up: its own, or those of the run that it is queued behind."""
        if not self._questions:
            return ()
        from onceward.stepping.history import interrupt_of

        with reading(self._graph()):
            return tuple(map(interrupt_of, self._questions))


@dataclass(frozen=True)
class EffectView:
    id: str
    name: str
    node: str
    step: int
    state: str
    """sending, unknown, applied, not_applied or undone."""
    key: str
    sends: int
    sent_at: datetime
    reason: str
    undoable: bool
    _record: EffectRecord = field(repr=False)
    _graph: Callable[[], object] = field(repr=False, compare=False)

    @classmethod
    def of(cls, record: EffectRecord, graph: Callable[[], object] = lambda: None) -> "EffectView":
        name, at = record.name.rpartition(".")[2], datetime.fromtimestamp(record.first_sent_at, UTC)
        facts = record.node, record.step, record.state, record.key, record.sends
        return cls(record.id, name, *facts, at, record.reason, record.undoable, record, graph)

    @property
    def arguments(self) -> dict[str, Any]:
        with reading(self._graph()):
            return dict(decode(self._record.arguments, name=self.name))

    @property
    def result(self) -> Any:
        with reading(self._graph()):
            return restore(self._record.result, self.name) if self._record.result else None


def failure_of(run: RunRecord) -> Failure | None:
    given_up = next((slot.failure for slot in run.slots if slot.failure), None)
    text = given_up or (
        run.failures[-1] if run.failures and (run.dead_letter_open or not run.finished) else None
    )
    return cast(Failure, json.loads(text)) if text else None


def _facts(thread_id: str, run: RunRecord, head: Head) -> dict[str, Any]:
    queued = run.status == QUEUED
    failure = failure_of(run)
    return {
        "thread_id": thread_id,
        "run_id": run.id,
        "request_id": run.request_id,
        "graph": run.graph,
        "status": ("running" if head.run.status == "running" else "waiting") if queued else run.status,
        "error": failure and failure["message"],
        "next": tuple(run.cursor.next),
        "steps": run.steps,
        "metadata": json.loads(run.metadata),
        "created_at": datetime.fromtimestamp(run.created_at, UTC),
        "updated_at": datetime.fromtimestamp(run.updated_at, UTC),
        "behind": head.run.id if queued else None,
        "rolled_back": run.rolling_back and run.finished,
        "dead_letter": run.dead_letter_id if run.dead_letter_open else None,
        "number": run.number,
        "position": IndexEntry(rank(run.created_at), thread_part(thread_id), f"{run.number:010d}"),
    }


def view(thread: Thread, run: RunRecord, prepare: Callable[[str], object]) -> Run:
    """`prepare` imports the graph, and with it the classes that its state may hold."""
    head, known, store, part = thread.head, thread.log, thread.backend.store, thread.part

    def state() -> Snapshot:
        if run.frames is None:
            return {}
        if known.last == run.frames[1]:
            return known.snapshot
        log = Log().extend(store.read([frame_span(part, *run.frames)]))
        if log.last != run.frames[1]:
            raise NotFound(f"the state of run {run.id} is archived: restore thread {thread.id!r} to read it")
        return log.snapshot

    shown = head.run if run.status == QUEUED else run
    return Run(
        **_facts(thread.id, run, head),
        _state=state,
        _questions=shown.questions,
        _graph=lambda: prepare(shown.graph),
    )


def find(thread: Thread, run_id: str) -> RunRecord:
    run = thread.run(number_in(run_id))
    if run is None or run.id != run_id:
        raise NotFound(f"thread {thread.id!r} has no run {run_id!r}")
    return run


def notes(thread: Thread, run: RunRecord) -> list[dict[str, Any]]:
    rows = thread.backend.store.read([KeyRange.under(thread.part, f"{NOTES}{run.number:010d}/")])
    return [json.loads(unpack(row.value, str)) for row in rows]


def summaries(
    store: Store, status: str | None, graph: str | None, limit: int, after: IndexEntry | None
) -> list[RunSummary]:
    if status is not None and status not in STATUSES:
        raise Refused(f"status must be one of {', '.join(STATUSES)}")
    stored = (
        [*STATUSES, QUEUED] if status is None else [status, *[QUEUED] * (status in ("running", "waiting"))]
    )
    lanes = [run_lane(each, graph) for each in stored]
    if after:
        after = after._replace(key=("r/" if graph is None else "x/") + after.key)
    found: list[RunSummary] = []
    while len(found) < limit and (
        page := store.scan(lanes, limit=min(limit, 500), after=after, descending=True)
    ):
        wanted = [(entry.part, int(entry.key[2:])) for entry in page]
        spans = [KeyRange(part, key) for part, number in wanted for key in (HEAD, run_key(number))]
        rows = {row[:2]: row.value for row in store.read(spans)}
        for part, number in wanted:
            if (part, HEAD) in rows and (part, run_key(number)) in rows:
                head = unpack(rows[part, HEAD], Head)
                run = (
                    head.run if head.run.number == number else unpack(rows[part, run_key(number)], RunRecord)
                )
                summary = RunSummary(**_facts(thread_of(part), run, head))
                if status in (None, summary.status):
                    found.append(summary)
        if len(page) < min(limit, 500):
            break
        after = page[-1]
    return found[:limit]

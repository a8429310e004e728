"""What is stored about a thread and its runs.

A thread is one part of the store. Every change to it swaps its `head` row, so the head's version orders
them all. Beside the head lie `r/` runs, `x/` their entries by graph, `i/` inputs, `f/` frames of state,
`j/` journals, `n/` notes and `o/` events that are yet to be published.
"""

import re
from hashlib import sha256
from typing import Any, Literal, TypedDict, get_args

from msgspec import Struct, field

from onceward.stepping.contract import Cursor, PendingInterrupt, Suspended
from onceward.storage.envelope import pack
from onceward.storage.ports import Row

Status = Literal["running", "waiting", "done", "dead", "cancelled"]
STATUSES: tuple[Status, ...] = get_args(Status)
QUEUED = "queued"  # stored only: such a run shows as running or waiting, after the one ahead of it

HEAD = "head"
DUE, DEADLINE, IDLE, OUTBOX = "due", "deadline", "idle", "outbox"  # lanes


def thread_part(thread_id: str) -> str:
    return f"t/{thread_id}"


def thread_of(part: str) -> str:
    return part.removeprefix("t/")


def request_part(request_id: str) -> str:
    return "q/" + sha256(request_id.encode()).hexdigest()[:32]


def run_id(nonce: str, number: int) -> str:
    """32 hex digits, so that it serves as a trace id too."""
    return f"{nonce[:24]}{number:08x}"


def number_in(run_id: str) -> int:
    return int(run_id[24:], 16) if re.fullmatch("[0-9a-f]{32}", run_id) else 0


def run_key(number: int) -> str:
    return f"r/{number:010d}"


def input_key(number: int) -> str:
    return f"i/{number:010d}"


def run_lane(status: str, graph: str | None = None) -> str:
    return f"runs/{status}" if graph is None else f"runs/{status}/{graph}"


def rank(at: float) -> int:
    return int(at * 1e6)


class Failure(TypedDict):
    """Stored as JSON text, which can hold any string that an error can."""

    kind: str
    cause: str
    message: str
    node: str | None
    at: float
    traceback: str
    details: dict[str, Any]


class Slot(Struct, omit_defaults=True):
    """Work that one worker can lease: the step, or one batch of a wide step."""

    due: float | None = None
    """When to look at it: while leased, the lease's end. None while it needs a person."""
    batch: int | None = None
    lease: int = 0
    attempts: int = 0
    suspended: Suspended = field(default={}, name="resting")
    woken: list[str] = []
    """Paused tasks that were answered while it was leased."""
    postponed_since: float | None = None
    failure: str | None = None
    """Set once it has given up."""


class RunRecord(Struct, omit_defaults=True):
    number: int
    id: str
    request_id: str
    graph: str
    status: str
    created_at: float
    updated_at: float
    metadata: str
    """JSON text."""
    not_before: float = 0
    started: bool = False
    """Its input is in the thread's state."""
    steps: int = 0
    frames: tuple[int, int] | None = None
    """The frames that hold its latest state."""
    cursor: Cursor = field(default_factory=Cursor)
    slots: list[Slot] = []
    journalled: bool = False
    """The step in hand has rows in its journal."""
    questions: list[PendingInterrupt] = []
    answers: dict[str, bytes] = {}
    """Kept until the step that asked commits."""
    answered: dict[str, bytes] = {}
    """Fingerprints of the latest answers, to tell a repeat from a mistake."""
    failures: list[str] = []
    """Those of the step in hand."""
    dead_letters: int = 0
    dead_letter_open: bool = False
    rolling_back: bool = False

    @property
    def finished(self) -> bool:
        return self.status in ("done", "cancelled")

    @property
    def dead_letter_id(self) -> str:
        return f"{self.id}-{self.dead_letters}"

    def rows(self, part: str) -> list[Row]:
        at = rank(self.created_at)
        return [
            Row(part, run_key(self.number), pack(self), 0, run_lane(self.status), at),
            Row(part, f"x/{self.number:010d}", pack(None), 0, run_lane(self.status, self.graph), at),
        ]


class Head(Struct, omit_defaults=True):
    epoch: int
    """Differs if the thread is deleted and its id used again."""
    run: RunRecord
    """The run whose turn it is. Those numbered after it, up to `last`, are queued."""
    last: int
    frames: tuple[int, int] = (0, 0)
    writers: list[int] = []
    """The versions before this one, so that a writer whose reply was lost can find its own."""
    archived: str | None = None
    """Where the thread's rows went, if only this head is left."""

    def index(self) -> tuple[str | None, int]:
        run = self.run
        if self.archived:
            return None, 0
        if run.finished:
            return IDLE, rank(run.updated_at)
        due = self.due()
        return (None, 0) if due is None else (DUE if run.status == "running" else DEADLINE, rank(due))

    def due(self) -> float | None:
        times = [slot.due for slot in self.run.slots]
        if self.run.status != "dead":
            times += [question.deadline for question in self.run.questions]
        return min((at for at in times if at is not None), default=None)


class RunInput(Struct):
    """A run's encoded input, and its config and context."""

    input: bytes
    options: bytes


class Request(Struct):
    thread_id: str
    run: int
    run_id: str
    fingerprint: bytes
    at: float

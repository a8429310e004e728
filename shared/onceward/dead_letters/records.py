"""What is stored about dead letters and incidents.

A dead letter is a part `dl/ID`: the `letter`, its `document`, a `message` kept whole, `a/` actions, and
rows that only place it in lanes. An incident is a part `di/ID`. Either has `to/` deliveries. Nothing
keeps a count: lanes are counted, so a storm has no row to queue for.
"""

import re
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from msgspec import Struct

from onceward.effects.model import digest
from onceward.errors import NotFound, Refused
from onceward.runs.model import rank
from onceward.storage.envelope import pack, unpack
from onceward.storage.ports import (
    Conflict,
    Insert,
    KeyRange,
    Mutation,
    Put,
    Row,
    Store,
    Swap,
    Unavailable,
    new_version,
)

T = TypeVar("T")
Level = Literal["digest", "notify", "page"]

UNDELIVERABLE = "undeliverable"
LETTER, DOCUMENT, MESSAGE, CORRECTED, ACTIONS = "letter", "document", "message", "corrected", "a/"
INCIDENT, THREADS = "incident", "thread/"
OPEN, CLOSED, ACTIVE, RESOLVED = "letters/open", "letters/closed", "incidents/open", "incidents/resolved"
PASSING = "letters/passing"  # parts that no list shows, kept only to recognise a repeat
MOST = 1_000_000  # counts stop here

_TRIES = 50
_ID = re.compile(r"[\w-]{1,80}", re.ASCII)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: object, limit: int = 4200) -> str:
    """At most `limit` characters. Control characters, other than newline and tab, are spelled out."""
    shown = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text)[: limit + 1])
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."


def one_line(text: object, limit: int = 200) -> str:
    return " ".join(harmless(text, limit).split())


def letter_part(letter_id: str) -> str:
    return f"dl/{letter_id}"


def incident_part(incident_id: str) -> str:
    return f"di/{incident_id}"


def incident_lane(lane: str, incident_id: str) -> str:
    return f"{lane}/{incident_id}"


def thread_lane(thread_id: str) -> str:
    return f"letters/thread/{digest(thread_id)}"


def belongs(part: str, thread_id: str) -> Put:
    """Lets the part be erased with its thread. A corrected message may belong to two."""
    return Put(Row(part, THREADS + digest(thread_id), pack(None), 0, thread_lane(thread_id)))


def write(part: str, key: str, record: object, was: int, lane: str | None, at: float) -> Insert | Swap:
    row = Row(part, key, pack(record), new_version(), lane, rank(at))
    return Swap(row, was) if was else Insert(row)


def read(store: Store, part: str, key: str, shape: type[T]) -> tuple[T | None, int]:
    rows = store.read([KeyRange(part, key)])
    return (unpack(rows[0].value, shape), rows[0].version) if rows else (None, 0)


def transact(store: Store, plan: Callable[[], Sequence[Mutation]]) -> None:
    """Commit what `plan` makes of a fresh read, again until no other writer gets in between."""
    for _ in range(_TRIES):
        try:
            if mutations := plan():
                store.commit(mutations)
        except Conflict:
            continue
        return
    raise Unavailable("too many writers are changing one dead letter or incident")


class Letter(Struct, frozen=True, omit_defaults=True):
    id: str
    incident: str = ""
    """Empty while only the news of its closing has arrived."""
    kind: str = ""
    cause: str = ""
    error: str = ""
    node: str | None = None
    graph: str | None = None
    thread_id: str | None = None
    run_id: str | None = None
    run_number: int = 0
    metadata: str = "{}"
    created_at: float = 0
    closed_at: float | None = None
    how: str = ""
    correction: str = ""
    """The digest of what it was retried with, to tell a repeat from a different request."""

    def writes(self, was: int) -> list[Mutation]:
        part = letter_part(self.id)
        lane, at = (OPEN, self.created_at) if self.closed_at is None else (CLOSED, self.closed_at)
        if not self.incident:
            return [write(part, LETTER, self, was, PASSING, at)]
        member = Row(part, "member", pack(None), 0, incident_lane(lane, self.incident), rank(at))
        return [write(part, LETTER, self, was, lane, at), Put(member)]


def checked(value: str, what: str) -> str:
    """An id as someone typed it."""
    if not isinstance(value, str) or not _ID.fullmatch(value):
        raise NotFound(f"no {what} {one_line(value, 80)!r}")
    return value


def load_letter(store: Store, letter_id: str) -> tuple[Letter, int]:
    letter, version = read(store, letter_part(checked(letter_id, "dead letter")), LETTER, Letter)
    if letter is None or not letter.incident:
        raise NotFound(f"no dead letter {letter_id!r}")
    return letter, version


def too_late(letter: Letter) -> Refused:
    how = letter.how.replace("_", " ") or "dealt with"
    return Refused(f"dead letter {letter.id} was already {how}, by another request")


class Action(Struct, frozen=True):
    """One line of the audit trail."""

    id: str
    action: str
    at: float
    by: str = ""
    why: str = ""
    detail: str = ""


class Incident(Struct, omit_defaults=True):
    """One for each cause. A cause that comes back after it was resolved starts the next episode."""

    id: str
    graph: str | None
    kind: str
    cause: str
    example: str
    """The id of the episode's first dead letter."""
    opened_at: float
    episode: int = 1
    reasons: list[str] = []
    """Why it pages. Like `peak` they only grow, so an incident does not flap as it is worked off."""
    peak: int = 0
    """The highest threshold that its count has reached."""
    paged_at: float | None = None
    raised_again: int = 0
    told: dict[str, str] = {}
    """By channel, the stage that it was last sent."""
    retrying_until: float = 0
    quiet_since: float | None = None
    resolved_at: float | None = None

    def write(self, was: int) -> Mutation:
        lane, at = (ACTIVE, self.opened_at) if self.resolved_at is None else (RESOLVED, self.resolved_at)
        return write(incident_part(self.id), INCIDENT, self, was, lane, at)

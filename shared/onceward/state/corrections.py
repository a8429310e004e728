"""How the corrections of the step in hand are laid out in a snapshot. They go when the step ends."""

from typing import Any, NamedTuple

from onceward.state.codec import decode, encode
from onceward.state.frames import Snapshot
from onceward.state.snapshot import INNER, UNFINISHED

_PREFIX = INNER + "corrections/"


class Correction(NamedTuple):
    writes: list[tuple[str, bytes]]
    asked: dict[str, bytes]
    """By id, a fingerprint of what each of the step's questions asked before the correction."""
    at: float

    def decoded(self) -> list[tuple[str, Any]]:
        return [(key, decode(data, name=key)) for key, data in self.writes]

    def added_to(self, snapshot: Snapshot) -> dict[str, bytes]:
        return {_name(len(corrections_in(snapshot))): encode(tuple(self), name="the correction")}


def corrections_in(snapshot: Snapshot) -> list[Correction]:
    found: list[Correction] = []
    while data := snapshot.get(_name(len(found))):
        found.append(Correction(*decode(data, name="the correction")))
    return found


def made_between(before: Snapshot, after: Snapshot) -> Correction | None:
    """The correction that a frame holds, given the state before it and after it."""
    if _name(0) not in after:
        return None
    made = corrections_in(after)
    return None if _name(len(made) - 1) in before else made[-1]


def has_begun(snapshot: Snapshot) -> bool:
    """Whether it holds any work of the step in hand. A correction is none."""
    return any(name.startswith(UNFINISHED) and not name.startswith(_PREFIX) for name in snapshot)


def _name(number: int) -> str:
    return f"{_PREFIX}{number}"

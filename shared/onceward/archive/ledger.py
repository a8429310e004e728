"""What the store remembers of a thread's archive copies.

A copy counts only while the thread's ledger lists it. The commit that lists it also removes its rows, and
archiving, restoring and deleting all swap the ledger, so its version orders them.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from onceward.runs.head_writes import head_writes
from onceward.runs.model import Head
from onceward.storage.envelope import pack, unpack
from onceward.storage.layout import (
    ARCHIVE_UNWANTED,
    HEAD,
    INPUTS,
    JOURNALS,
    LEDGER,
    NOTES,
    RUNS,
    RUNS_BY_GRAPH,
    run_key,
)
from onceward.storage.ports import Insert, KeyRange, Mutation, Put, Row, Store, Swap, new_version

RUN_PREFIXES = (INPUTS, JOURNALS, NOTES, RUNS, RUNS_BY_GRAPH)


class Copy(Struct, array_like=True):
    id: str
    at: int


class Ledger(Struct, omit_defaults=True):
    copies: list[Copy] = []
    place: str = ""
    runs: int = 0
    """The runs up to this number are in the copies."""
    frames: int = 0
    """And so are the frames up to this one."""
    pieces: int = 0
    digest: bytes = b""
    restored_at: float = 0


class Unwanted(Struct):
    """A copy that no ledger lists, or ever will. The job removes it from the table."""

    at: int
    part: str


class Standing(NamedTuple):
    """A thread's head and ledger, from one snapshot."""

    part: str
    head: Head
    head_version: int
    ledger: Ledger
    ledger_version: int

    def write_ledger(self, ledger: Ledger) -> Insert | Swap:
        row = Row(self.part, LEDGER, pack(ledger), new_version())
        return Swap(row, self.ledger_version) if self.ledger_version else Insert(row)

    def write_head(self, archived: str | None, now: float) -> list[Mutation]:
        head = unpack(pack(self.head), Head)
        head.archived = archived
        return head_writes(self.part, self.head, self.head_version, head, now)[1]


def standings(store: Store, parts: Iterable[str]) -> dict[str, Standing]:
    """Those of the threads that exist."""
    rows = store.read([KeyRange(part, key) for part in parts for key in (HEAD, LEDGER)])
    ledgers = {row.part: (unpack(row.value, Ledger), row.version) for row in rows if row.key == LEDGER}
    return {
        row.part: Standing(
            row.part, unpack(row.value, Head), row.version, *ledgers.get(row.part, (Ledger(), 0))
        )
        for row in rows
        if row.key == HEAD
    }


def copy_prefix(head: Head) -> str:
    """Tells a thread's copies from those of a later thread with the same id."""
    return f"{head.epoch:016x}"


def unwanted(part: str, copy: Copy) -> Put:
    return Put(Row(ARCHIVE_UNWANTED, copy.id, pack(Unwanted(copy.at, part))))


def run_ranges(part: str, first: int, last: int, prefixes: Sequence[str] = RUN_PREFIXES) -> list[KeyRange]:
    return [KeyRange(part, run_key(first, prefix), run_key(last + 1, prefix)) for prefix in prefixes]

"""One versioned record in one row, for features whose records change by compare-and-swap."""

from typing import TypeVar

from onceward.storage.envelope import pack, unpack
from onceward.storage.layout import rank
from onceward.storage.ports import Insert, KeyRange, Row, Store, Swap, new_version

T = TypeVar("T")


def write(part: str, key: str, record: object, was: int, lane: str | None, at: float) -> Insert | Swap:
    """It conflicts unless the row still has version `was`, which is 0 if there was no row."""
    row = Row(part, key, pack(record), new_version(), lane, rank(at))
    return Swap(row, was) if was else Insert(row)


def read(store: Store, part: str, key: str, shape: type[T]) -> tuple[T | None, int]:
    """The record and its version, or None and 0."""
    rows = store.read([KeyRange(part, key)])
    return (unpack(rows[0].value, shape), rows[0].version) if rows else (None, 0)

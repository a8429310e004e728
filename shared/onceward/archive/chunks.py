"""A thread's rows, byte for byte, cut into pieces that are small enough for a query to return."""

from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from itertools import groupby
from tempfile import SpooledTemporaryFile

from msgspec import Struct

from onceward.archive.ledger import Standing
from onceward.errors import OncewardError
from onceward.storage.envelope import pack, unpack
from onceward.storage.layout import thread_of
from onceward.storage.ports import Row
from onceward.storage.services import Table

PIECE_BYTES = 2 * 2**20


class Incomplete(OncewardError):
    """The table does not hold what the ledger says."""


class Fragment(Struct, array_like=True):
    key: str
    lane: str | None
    rank: int
    value: bytes


def chained(digest: bytes, piece: bytes) -> bytes:
    return sha256(digest + piece).digest()[:16]


class Cutter:
    def __init__(self, emit: Callable[[bytes], None]) -> None:
        self._emit = emit
        self._fragments: list[Fragment] = []
        self._size = 0

    def add(self, row: Row) -> None:
        for at in range(0, len(row.value) or 1, PIECE_BYTES):
            value = row.value[at : at + PIECE_BYTES]
            if self._size + len(value) > PIECE_BYTES:
                self.flush()
            self._fragments.append(Fragment(row.key, row.lane, row.rank, value))
            self._size += len(row.key) + len(value)

    def flush(self) -> None:
        if self._fragments:
            self._emit(pack(self._fragments))
        self._fragments, self._size = [], 0


def joined(part: str, pieces: Iterable[bytes]) -> Iterator[Row]:
    fragments = (fragment for piece in pieces for fragment in unpack(piece, list[Fragment]))
    for (key, lane, rank), same in groupby(fragments, lambda each: (each.key, each.lane, each.rank)):
        yield Row(part, key, b"".join(fragment.value for fragment in same), 0, lane, rank)


def archived_rows(table: Table, standing: Standing) -> Iterator[Row]:
    """Every piece is fetched and checked before the first row comes out."""
    ledger, thread_id = standing.ledger, thread_of(standing.part)
    if not ledger.copies:
        return
    times = [copy.at for copy in ledger.copies]
    sizes, digest = [], b""
    with SpooledTemporaryFile(4 * PIECE_BYTES) as spool:
        for piece in table.pieces(thread_id, [copy.id for copy in ledger.copies], min(times), max(times)):
            sizes.append(spool.write(piece))
            digest = chained(digest, piece)
        if digest != ledger.digest:
            raise Incomplete(
                f"thread {thread_id!r} was archived to {ledger.place} in {ledger.pieces} pieces, but "
                f"{table.place} holds {len(sizes)}{', altered' * (len(sizes) == ledger.pieces)}"
            )
        spool.seek(0)
        yield from joined(standing.part, map(spool.read, sizes))

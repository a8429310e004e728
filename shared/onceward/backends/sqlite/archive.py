"""The archive in a SQLite file of its own, with the same columns as in BigQuery."""

import json
import sqlite3
from base64 import b64decode
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

from onceward.backends.sqlite.purge import purge
from onceward.storage.ports import Unavailable

_BUSY_SECONDS = 120
_COPIES = "copy_id IN (SELECT value FROM json_each(?))"


class FileTable:
    def __init__(self, path: Path, name: str, schema: list[dict[str, str]]) -> None:
        self.place = path.name  # the folder may be moved
        self._path, self._name = path.absolute(), name
        self._columns = [column["name"] for column in schema]

    def load(self, batch_id: str, lines: IO[bytes]) -> None:
        lines.seek(0)
        insert = f"INSERT INTO {self._name} VALUES ({','.join('?' * len(self._columns))})"
        with self._open() as db:
            if db.execute("INSERT OR IGNORE INTO batches VALUES (?, 0)", (batch_id,)).rowcount:
                added = db.executemany(insert, map(self._cells, lines)).rowcount
                db.execute("UPDATE batches SET lines=? WHERE id=?", (added, batch_id))

    def settle(self, batch_id: str) -> int:
        with self._open() as db:
            db.execute("INSERT OR IGNORE INTO batches VALUES (?, 0)", (batch_id,))
            return int(db.execute("SELECT lines FROM batches WHERE id=?", (batch_id,)).fetchone()[0])

    def pieces(self, thread_id: str, copy_ids: Sequence[str], since: int, until: int) -> Iterator[bytes]:
        query = (
            f"SELECT data FROM {self._name} WHERE thread_id=? AND kind='data' AND {_COPIES} ORDER BY piece"
        )
        with self._open() as db:
            for (data,) in db.execute(query, (thread_id, json.dumps(copy_ids))):
                yield data

    def drop(self, thread_ids: Sequence[str], copy_ids: Sequence[str], since: int, until: int) -> None:
        with self._open() as db:
            where = f"thread_id IN (SELECT value FROM json_each(?)) AND {_COPIES}"
            db.execute(
                f"DELETE FROM {self._name} WHERE {where}", (json.dumps(thread_ids), json.dumps(copy_ids))
            )

    def erase(self, thread_id: str, copy_prefix: str) -> None:
        if self._path.exists():
            with self._open() as db:
                where = "thread_id=? AND instr(copy_id, ?)=1"
                db.execute(f"DELETE FROM {self._name} WHERE {where}", (thread_id, copy_prefix))

    def purge(self) -> None:
        purge(self._path)

    def _cells(self, line: bytes) -> list[Any]:
        row = json.loads(line)
        if "data" in row:
            row["data"] = b64decode(row["data"])
        return [row.get(column) for column in self._columns]

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self._path, _BUSY_SECONDS)) as db, db:
                db.executescript(
                    f"""PRAGMA synchronous=EXTRA; PRAGMA fullfsync=ON; PRAGMA secure_delete=ON;
                    CREATE TABLE IF NOT EXISTS batches (id TEXT PRIMARY KEY, lines INTEGER);
                    CREATE TABLE IF NOT EXISTS {self._name} ({", ".join(self._columns)});
                    CREATE INDEX IF NOT EXISTS by_thread ON {self._name} (thread_id, piece);"""
                )
                yield db
        except sqlite3.DatabaseError as error:
            raise Unavailable(f"{self._path}: {error}") from error

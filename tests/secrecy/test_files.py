"""After `delete`, a thread's bytes are gone from SQLite's files, or `delete` says that they are not."""

import random
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from onceward import App, OncewardError
from onceward.backends.sqlite import purge
from onceward.backends.sqlite.store import SqliteStore
from onceward.errors import NotFound
from onceward.storage.ports import Delete, KeyRange, Put, Row
from tests.console.visitor import chain

HOLDER = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None)
for line in sys.stdin:
    print(len(db.execute(line).fetchall()), flush=True)
"""


def holding(folder, text):
    """Read by another process, because to close a database's file drops this one's locks on it."""
    found = subprocess.run(["grep", "-rlaF", text, "."], cwd=folder, capture_output=True, text=True)
    return found.stdout.split()


@pytest.fixture
def app():
    app = App({"g": chain(lambda state: {})})
    for thread in ("ann", "bob"):
        app.submit("g", {"value": f"{thread}-lives-here"}, thread_id=thread)
    app.work(until_idle=True)
    return app


@pytest.fixture
def other_process(app):
    command = [sys.executable, "-c", HOLDER, str(app.settings.home / "onceward.db")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def execute(statement):
            print(statement, file=process.stdin, flush=True)
            return int(process.stdout.readline())

        assert execute("SELECT 1 FROM records")
        yield execute


def test_the_bytes_go_while_another_process_has_the_database_open(app, other_process):
    assert app.archive(older_than=0).archived == 2
    assert app.restore("ann")
    assert len(holding(app.settings.home, "ann-lives-here")) >= 2
    app.delete("ann")
    assert holding(app.settings.home, "ann-lives-here") == []
    assert other_process("SELECT 1 FROM records WHERE part = 't/bob'")
    assert app.restore("bob")
    assert app.get("bob").values == {"value": "bob-lives-here"}


def test_a_reader_that_keeps_the_bytes_is_reported_and_a_repeat_finishes(app, other_process, monkeypatch):
    monkeypatch.setattr(purge, "BUSY_SECONDS", 0.2)
    other_process("BEGIN")
    other_process("SELECT 1 FROM records")
    for _ in range(2):
        with pytest.raises(OncewardError, match=r"'ann' is deleted, but its bytes may still be in the files"):
            app.delete("ann")
    assert holding(app.settings.home, "ann-lives-here")
    other_process("COMMIT")
    app.delete("ann")
    assert holding(app.settings.home, "ann-lives-here") == []
    with pytest.raises(NotFound):
        app.delete("ann")


def test_no_copy_is_left_in_a_page_that_a_row_moved_out_of(tmp_path):
    store, draw = SqliteStore(tmp_path / "store.db"), random.Random(1)
    for _ in range(30):
        rows = [(draw.choice(["gone", "kept"]), str(draw.randrange(1500))) for _ in range(200)]
        store.commit([Put(Row(*row, f"<{row[0]}>".encode() * draw.randint(1, 90))) for row in rows])
    store.commit([Delete(KeyRange.under("gone"))])
    with closing(sqlite3.connect(store.path)) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert holding(tmp_path, "gone"), "secure_delete and a checkpoint were enough for this data"
    store.purge()
    assert holding(tmp_path, "gone") == []
    assert holding(tmp_path, "<kept>") == ["./store.db"]

"""The processor time of thread search on SQLite: `python benchmarks/threads.py [THREADS]`."""

import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onceward.backends.sqlite.store import SqliteStore
from onceward.runs import threads
from onceward.storage.ports import Backend, Mutation

SEARCHES: dict[str, dict[str, Any]] = {
    "no filter": {},
    "a status that none has": {"status": "dead"},
    "a value that all have": {"metadata": {"graph": "chat"}},
    "one owner's, with that value and a status": {
        "metadata": {"graph": "chat", "owner": 7},
        "status": "empty",
    },
    "two values that half have each, and none both": {"metadata": {"even": True, "odd": True}},
}


class Loading(SqliteStore):
    """Creating a thread reads nothing, so many can share a commit."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.waiting: list[Mutation] = []

    def commit(self, mutations: Sequence[Mutation]) -> None:
        self.waiting += mutations
        if len(self.waiting) > 50_000 or not mutations:
            super().commit(self.waiting)
            self.waiting = []


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        backend = Backend(Loading(Path(folder) / "onceward.db"))
        for n in range(count):
            threads.create(
                backend, None, {"graph": "chat", "owner": n % 10_000, "odd" if n % 2 else "even": True}
            )
        backend.store.commit([])
        for name, search in SEARCHES.items():
            times = []
            for _ in range(9):
                began = time.process_time()
                found = threads.search(backend, **search)
                times.append(time.process_time() - began)
            print(f"{name}: {len(found)} found in {statistics.median(times) * 1000:.1f} ms")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)

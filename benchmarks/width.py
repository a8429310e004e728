"""Times each command and call on a small store, and with one dimension at a time made large.

    python -m benchmarks.width [--scale 0.1] [--only commands calls saver] [--cpu]

At scale 1 that is 500,000 stored runs, threads of 2,000 steps with an effect in each, and 10 MB of state.
Commands run as processes, once each, so their times include starting Python. The store is embedded,
and takes up to 10 GB of the temporary folder.
"""

import argparse
import base64
import json
import logging
import os
import resource
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

import onceward
from benchmarks.tables import size, table
from onceward.backends.sqlite.store import SqliteStore
from onceward.settings import Settings
from onceward.storage.ports import Backend, Clock, KeyRange, Put

_BROKEN = "WIDTH_BROKEN"
_CONFIG = {"recursion_limit": 100_000}
_SPANNER_SHARE = 100  # the emulator keeps everything in memory, and takes rows slowly
_SECONDS = 300


class State(TypedDict):
    count: int
    until: int
    text: str
    end: str


def unbook(number):
    pass


@onceward.effect(idempotent=True, undo=unbook)
def book(number):
    return number


@onceward.effect
def mail():
    raise TimeoutError("it may have been sent")


def finish(state):
    if state["end"] == "ask":
        interrupt("Go on?")
    elif state["end"] == "doubt":
        mail()
    elif state["end"] == "fail" and os.environ.get(_BROKEN):
        raise ConnectionError("the carrier is down")
    return {"end": "done"}


def build(step):
    builder = StateGraph(State).add_node("step", lambda state: {"count": step(state["count"] + 1)})
    builder.add_node(finish).add_edge(START, "step")
    return builder.add_conditional_edges("step", lambda s: "step" if s["count"] < s["until"] else "finish")


graph = build(book).compile()


class Shape(NamedTuple):
    title: str
    runs: int = 10
    steps: int = 3
    state: int = 1000

    def input(self, end="done", steps=None):
        text = base64.b64encode(os.urandom(self.state * 3 // 4)).decode()
        return {"count": 0, "until": steps or self.steps, "text": text, "end": end}


class LongAgo(Clock):
    def now(self):
        return super().now() - 400 * 86400


def cpu_seconds():
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def timed(clock, action, repeats):
    seconds = []
    for _ in range(repeats):
        began = clock()
        action()
        seconds.append(clock() - began)
    return statistics.median(seconds)


def clone(store, part, copies):
    if isinstance(store, SqliteStore):
        with closing(sqlite3.connect(store.path, isolation_level=None)) as db:
            db.execute(
                "WITH RECURSIVE clones(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM clones WHERE n < ?),"
                " one AS MATERIALIZED (SELECT * FROM records WHERE part = ?)"
                " INSERT INTO records SELECT part || printf('%07d', n), key, version, lane, rank, value"
                " FROM clones CROSS JOIN one",
                (copies, part),
            )
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # or the log stays as large as the store
        return
    rows = store.read([KeyRange.under(part)])
    for first in range(0, copies, 20):
        numbers = range(first, min(first + 20, copies))
        store.commit([Put(row._replace(part=f"{part}{n:07d}")) for n in numbers for row in rows])


def fill(shape, folder):
    """A thread in each condition that some command needs."""
    config = {"dependencies": [str(Path(__file__).parents[1])], "graphs": {"job": "benchmarks.width:graph"}}
    (folder / "langgraph.json").write_text(json.dumps(config))
    os.environ.update(ONCEWARD_HOME=str(folder), ONCEWARD_GRAPHS=str(folder / "langgraph.json"))
    app = onceward.App(settings=Settings(burst_seconds=_SECONDS, retries=0))
    app.start("job", shape.input(steps=3), thread_id="stored")
    clone(app.backend.store, "t/stored", shape.runs - 1)
    past = onceward.App(settings=app.settings, backend=Backend(app.backend.store, clock=LongAgo()))
    past.start("job", shape.input(), thread_id="old", config=_CONFIG)
    ends = {"done": "done", "resume": "ask", "cancel": "ask", "settle": "doubt"}
    os.environ[_BROKEN] = "1"
    for name, end in (ends | dict.fromkeys(("retry", "letter", "roll-back", "dismiss"), "fail")).items():
        app.start("job", shape.input(end), thread_id=name, config=_CONFIG)
    del os.environ[_BROKEN]
    app.work(until_idle=True)
    app.dead_letters.flush()
    return app


def commands(app, shape, folder):
    def letter(thread):
        return app.get(thread).dead_letter

    def run(line):
        command = [sys.executable, "-m", "onceward.cli", *line.split()]
        with subprocess.Popen(
            command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as child:
            if line.startswith("dev"):  # until it is ready
                said = next((text for text in child.stderr if text.startswith(b"Working on")), None)
                child.terminate()
                return None if said else sys.exit("`onceward dev` did not start")
            said = child.communicate(timeout=_SECONDS)[1].decode()
        return sys.exit(f"`onceward {line}` failed: {said}") if child.returncode else None

    for name in ("run", "submit"):
        (folder / f"{name}.jsonl").write_text(json.dumps(shape.input(steps=3)))
    (folder / "project").mkdir()
    (folder / "project/langgraph.json").write_text(
        '{"dependencies": ["."], "graphs": {"job": "./job.py:graph"}}'
    )
    (folder / "project/job.py").write_text("from benchmarks.width import graph")
    lines = {
        "--help": "",
        "run": "job --file run.jsonl",
        "submit": "job --file submit.jsonl",
        "work": "--until-idle",
        "show": "done",
        "show --json": "done",
        "list": "",
        "list --status dead": "",
        "list --graph job": "",
        "resume": f"resume --answer {app.get('resume').interrupts[0].id}=yes",
        "retry": "retry",
        "cancel": "cancel",
        "dead-letters list": "",
        "dead-letters incidents": "",
        "dead-letters show": letter("letter"),
        "dead-letters retry": letter("letter"),
        "dead-letters settle": f"{letter('settle')} not-applied",
        "dead-letters roll-back": letter("roll-back"),
        "dead-letters dismiss": letter("dismiss"),
        "breakers": "",
        "breakers repairs": "",
        "archive --dry-run": "",
        "archive": "",
        "restore": "old",
        "delete": "old --yes",
        "migrate": "",
        "sweep": "",
        "init": "project",
        "dev": "--port 0",
    }
    for name, rest in lines.items():
        yield f"`onceward {name}`", lambda line=f"{name} {rest}": run(line), 1


def calls(app, shape, folder):
    def again():
        assert app.start("job", {"count": 0, "until": 9}, thread_id="done").status == "done"

    yield "`get().values`", lambda: app.get("done").values, 5
    yield "`get_state`", lambda: app.get_state("done"), 5
    yield "`get_state_history(limit=10)`", lambda: app.get_state_history("done", 10), 5
    yield "`effects`", lambda: app.effects("done"), 5
    yield "`runs`", app.runs, 5
    yield "`sweep`", app.sweep, 5
    yield "A further run of 10 steps with effects", again, 5


def saver(title, checkpointer, store, shape, threads):
    from onceward.saver.rows import thread_part

    def on(thread):
        return {**_CONFIG, "configurable": {"thread_id": thread}}

    plain = build(int).compile(checkpointer)
    plain.invoke(shape.input(steps=3), on("stored"), durability="sync")
    clone(store, thread_part("stored"), threads)
    plain.invoke(shape.input(), on("one"), durability="sync")
    repeated = {
        "a further run of 10 steps": lambda: plain.invoke(
            {"count": 0, "until": 9}, on("one"), durability="sync"
        ),
        "`get_state`": lambda: plain.get_state(on("one")),
        "history of 10": lambda: list(plain.get_state_history(on("one"), limit=10)),
        "10 of all threads": lambda: list(checkpointer.list(None, limit=10)),
    }
    for name, action in repeated.items():
        yield f"{title}: {name}", action, 3
    yield f"{title}: `delete_thread`", lambda: checkpointer.delete_thread("one"), 1


def savers(shape, folder):
    from benchmarks.peers.on_google import Database
    from onceward.emulators import servers
    from onceward.saver import StoreSaver

    store = SqliteStore(folder / "saver.db")
    yield from saver("The saver on SQLite", StoreSaver(store), store, shape, shape.runs)
    try:
        emulator = servers.spanner()
    except servers.Missing as error:
        print(f"Leaving out SpannerSaver: {error}", file=sys.stderr)
        return
    with emulator:
        database = Database(Path(f"d{uuid.uuid4().hex[:20]}"), {"spanner": emulator.address})
        checkpointer, threads = onceward.SpannerSaver(database.theirs), shape.runs // _SPANNER_SHARE
        yield from saver("SpannerSaver", checkpointer, database.store, shape, threads)


def actions(shape, only):
    """Each as (name, action, repeats). Do it before asking for the next."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        app = fill(shape, folder) if {"commands", "calls"} & {*only} else None
        for group in (commands, calls):
            if group.__name__ in only:
                yield from group(app, shape, folder)
        if "saver" in only:
            yield from savers(shape, folder)


def main():
    groups = ["commands", "calls", "saver"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument(
        "--cpu", action="store_true", help="CPU time, for a busy machine. Omits the emulator's."
    )
    options = parser.parse_args()
    if not 0.002 <= options.scale <= 2:
        parser.error("--scale must be from 0.002 to 2")
    for name in [name for name in os.environ if name.startswith("ONCEWARD_")]:
        del os.environ[name]  # the benchmark must never reach a real deployment
    os.environ.update(NO_GCE_CHECK="True", SPANNER_DISABLE_BUILTIN_METRICS="true", LANGSMITH_TRACING="false")
    logging.disable(logging.ERROR)
    runs, steps, state = (round(full * options.scale) for full in (500_000, 2000, 10_000_000))
    shapes = [
        Shape("Small"),
        Shape(f"{runs:,} runs", runs=runs),
        Shape(f"{steps:,} steps", steps=steps),
        Shape(f"{size(state)} of state", state=state),
    ]
    found, clock = {}, cpu_seconds if options.cpu else time.perf_counter
    for shape in shapes:
        print(f"Measuring: {shape.title}", file=sys.stderr, flush=True)
        for name, action, repeats in actions(shape, options.only):
            found.setdefault(name, []).append(timed(clock, action, repeats) * 1000)
    rows = [[name, *(f"{each:,.1f}" for each in ms), f"{max(ms) / ms[0]:.1f}x"] for name, ms in found.items()]
    print(
        table(
            ["CPU ms" if options.cpu else "ms", *(shape.title for shape in shapes), "Worst against small"],
            rows,
        )
    )
    if "saver" in options.only:
        print(f"\nThe Spanner emulator holds {runs // _SPANNER_SHARE:,} threads in the second column.")


if __name__ == "__main__":
    main()

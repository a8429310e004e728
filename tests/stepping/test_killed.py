"""Each graph is killed at every boundary. It must repeat no more work than `SqliteSaver`, and end the same.

A kill leaves nothing but the database, so a graph is run once, its database is copied at each boundary,
and a new process carries on from each copy. No clean-up code gets a chance to run, as after SIGKILL.

The boundaries that both runtimes share are the starts of the bodies of nodes, tasks, tools and models.
There, whatever has finished is first given its 100 ms. Onceward is also killed before and after each of its
commits, and is then held to what `SqliteSaver` does when it is killed at the last shared boundary.
"""

import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver

from onceward import App
from onceward.settings import Settings
from onceward.storage.ports import Backend
from onceward.testing.parts import MemoryStore
from tests.simulation.in_order import in_order
from tests.stepping.stories import ALL_CASES, THREAD, by_invoke, by_onceward
from tests.support.graphs import Tally
from tests.support.world import FakeClock, Watched

MODES = {"stepped": {}, "burst": {"burst_seconds": 60}}
STORED_WITHIN = 0.1
FLAKY = "f"
CRASHED = "the worker died, froze or passed the step deadline"
UNTRACKED = {"untracked_value", "untracked_value_across_a_pause", "model_call_limit", "human_in_the_loop"}
"""An `UntrackedValue` does not outlive its process in LangGraph either, so these may end as they do there."""
TWINS = {
    "awkward_values": "ephemeral_value",
    "transcript_channel": "delta_channel",
    "transcript_in_a_paused_subgraph": "delta_channel_in_a_paused_subgraph",
}
"""`SqliteSaver` cannot store the state of these, so it runs a graph with the same nodes and edges."""


class Starts(Tally):
    """Calls `on_start` as a body starts, with its name and the number of this start."""

    on_start = None

    def begin(self, failures):
        """A flaky node reads its own count to know when to stop failing, so that count outlives a kill."""
        self.clear()
        self.update({FLAKY: failures})
        self.carried = Counter(self)

    def since_begun(self):
        return Counter(self) - self.carried

    def __setitem__(self, name, count):
        if count > self[name] and self.on_start:
            self.on_start((name, count))
        super().__setitem__(name, count)


class Timers(FakeClock):
    def __init__(self):
        super().__init__()
        self.timers = {}

    def later(self, seconds, function):
        self.timers[key := object()] = self.time + seconds, function
        return SimpleNamespace(cancel=lambda: self.timers.pop(key, None))

    def sleep(self, seconds):
        self.time += seconds
        self.fire(self.time)

    def fire(self, until):
        for key, (at, function) in list(self.timers.items()):
            if at <= until and self.timers.pop(key, None):
                function()


class Saver(SqliteSaver):
    """For async graphs too. It writes at once, so it keeps all that `AsyncSqliteSaver` could."""

    async def aget_tuple(self, *args, **kwargs):
        return self.get_tuple(*args, **kwargs)

    async def aput(self, *args, **kwargs):
        return self.put(*args, **kwargs)

    async def aput_writes(self, *args, **kwargs):
        return self.put_writes(*args, **kwargs)

    async def aget_delta_channel_history(self, *args, **kwargs):
        return self.get_delta_channel_history(*args, **kwargs)


@dataclass
class Ending:
    story: list
    runs: Counter


class Reference:
    """LangGraph with `SqliteSaver`, at `durability="sync"`."""

    def __init__(self, case, run):
        self.case, self.run, self.kills = case, run, {}
        self.whole = self._play(None, [], 0)
        self.killed_at = cache(self._killed_at)

    def _killed_at(self, start):
        database, story, before = self.kills[start]
        ending = self._play(database, list(story), before[FLAKY])
        return Ending(ending.story, before + ending.runs)

    def _play(self, database, story, failures):
        runs = Starts()
        runs.begin(failures)
        with closing(sqlite3.connect(":memory:", check_same_thread=False)) as db:
            if database:
                db.deserialize(database)
            else:
                runs.on_start = lambda start: self.kills.update(
                    {start: (db.serialize(), list(story), Counter(runs) + Counter(start[:1]))}
                )
            graph = self.case.build(runs).copy({"checkpointer": Saver(db)})
            # At "sync", LangGraph fails in a subgraph with no checkpointer. Here "async" saves as promptly.
            durability = "async" if self.case is ALL_CASES["subgraph_without_checkpoints"] else "sync"
            by_invoke(self.case, graph, story, killed=bool(database), run=self.run, durability=durability)
        return Ending(story, runs.since_begun())


@dataclass
class Kill:
    where: str
    commits: int
    """How many of the commits had been made."""
    start: tuple | None
    """The last shared boundary."""
    before: Counter


class Onceward:
    def __init__(self, case, clock, settings):
        self.case, self.clock, self.settings, self.runs = case, clock, settings, Starts()
        self.graph, self.commits, self.kills = case.build(self.runs), [], []
        self.after = cache(self._after)
        self.whole = self._record()

    def _record(self):
        store, story = Watched(MemoryStore()), []

        def kill(where, start=None):
            start = start or (self.kills[-1].start if self.kills else None)
            self.kills.append(Kill(where, len(self.commits), start, Counter(self.runs)))

        def on_start(start):
            # Only the timers are moved on: a node's own timeout must not fire because of this.
            self.clock.fire(self.clock.time + STORED_WITHIN)
            kill(f"at start {start[1]} of {start[0]!r}", start)
            self.kills[-1].before[start[0]] += 1

        def on_commit(commit, mutations):
            if self.commits:
                kill(f"before commit {len(self.commits) + 1}")
            commit(mutations)
            self.commits.append((list(mutations), list(story)))
            kill(f"after commit {len(self.commits)}")

        self.runs.on_start, store.on_commit = on_start, on_commit
        ending = self._play(store, story, 0, lambda app: False)
        self.runs.on_start = None
        return ending

    def _after(self, commits, failures):
        """What a new process does, given the first so many commits."""
        store = MemoryStore()
        for mutations, _ in self.commits[:commits]:
            store.commit(mutations)
        return self._play(store, list(self.commits[commits - 1][1]), failures, self._settle)

    def _settle(self, app):
        """An approved tool call that a kill cut off goes to a person, who here has it sent again."""
        doubts = [effect for effect in app.effects(THREAD) if effect.state in ("sending", "unknown")]
        for effect in doubts:
            assert any("action_requests" in str(each[2]) for each in self.whole.story if each[0] == "pause")
            app.settle(THREAD, "not_applied", effect_id=effect.id)
        # The tool around the call was entered once more, only to find that. It did not finish.
        if doubts and self.runs["delegate"]:
            self.runs["delegate"] -= 1
        return doubts and app.retry(THREAD)

    def _play(self, store, story, failures, rescue):
        self.runs.begin(failures)
        self.clock.timers.clear()
        app = App({"g": self.graph}, settings=self.settings, backend=Backend(store, clock=self.clock))
        app.worker.keep_leases = lambda: None

        def step(app):
            """A dead worker's lease must run out, and a failed step waits before it is tried again."""
            return app.step() or self.clock.sleep(60) or app.step()

        by_onceward(self.case, lambda: app, THREAD, story, step=step, rescue=rescue)
        return Ending(story, self.runs.since_begun())


def faults(name, ours, reference):
    for kill in ours.kills:
        after = ours.after(kill.commits, kill.before[FLAKY])
        theirs = reference.killed_at(kill.start) if kill.start in reference.kills else None
        # The body that was cut off had not finished, so it may always run again.
        allowed = ours.whole.runs + Counter(kill.start[:1] if kill.start else ())
        if more := kill.before + after.runs - (allowed | theirs.runs if theirs else allowed):
            yield f"killed {kill.where}, it ran {dict(more)} more than SqliteSaver"
        endings = [ours.whole.story]
        if ours.whole.story[-1][0] == "error":  # the kill may have ended the last of its attempts
            endings.append([*ours.whole.story[:-1], ("error", CRASHED)])
        if theirs and name in UNTRACKED:
            endings.append(theirs.story)
        if after.story not in endings:
            yield f"killed {kill.where}, its story was {after.story}, not {ours.whole.story}"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ALL_CASES)
def test_a_kill_repeats_no_more_than_sqlite_saver(name, mode):
    case, clock = ALL_CASES[name], Timers()
    with in_order(clock.now, clock.sleep) as run:
        ours = Onceward(case, clock, Settings(retries=1, **MODES[mode]))
        found = list(faults(name, ours, Reference(ALL_CASES[TWINS.get(name, name)], run)))
    assert ours.kills
    if found:
        pytest.fail("\n".join(found), pytrace=False)

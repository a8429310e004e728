"""A simulated process: the production `App`, over ports at which anything may go wrong."""

import json
from contextlib import suppress

from onceward import App
from onceward.storage.ports import Backend, Conflict, Unavailable
from onceward.testing.parts import Killed

MOST_SKEW = 10
LONGEST_FREEZE_BEFORE_A_SEND = 20


class Process:
    """It is its own store, queue, topics and clock."""

    def __init__(self, world):
        self.world, self.alive = world, True
        self._skew = world.rng.uniform(-1, 1) * world.skew
        backend = Backend(self, None if world.embedded else self, self, self, self)
        self.app = App(world.graphs, settings=world.settings, backend=backend)
        self.app.worker.keep_leases = world.keep_leases

    def boundary(self, name, *, weight=1):
        """Here the process may die, freeze, or let others get ahead."""
        world = self.world
        if self.alive:
            world.passing(name)
            if world.fault("crash", weight):
                self.alive = False
            elif world.clock.current and world.fault("freeze", weight):
                # The guarantee's one condition on freezes: see docs/effects.md.
                longest = LONGEST_FREEZE_BEFORE_A_SEND if name == "before send" else 1500
                world.clock.pause(min(world.rng.choice([4, 7, 20, 40, 200, 1500]), longest), frozen=True)
                world.keep_leases()
            elif world.clock.current and world.fault("overtaken"):
                world.clock.pause(world.rng.random() ** 3)
        if not self.alive:
            raise Killed

    def _call(self, name):
        self.boundary(f"before {name}")
        if self.world.fault("outage"):
            raise Unavailable(f"no answer to {name}")

    def read(self, spans, **options):
        self._call("read")
        rows = self.world.store.read(spans, **options)
        self.boundary("after read", weight=0.5)
        return rows

    def scan(self, lanes, **options):
        self._call("scan")
        return self.world.store.scan(lanes, **options)

    def count(self, lanes, **options):
        self._call("count")
        return self.world.store.count(lanes, **options)

    def commit(self, mutations):
        world = self.world
        self._call("commit")
        if world.fault("delayed commit"):
            world.clock.after(world.rng.random() ** 3 * 8, lambda: self._commit_late(mutations))
            raise Unavailable("the commit is still on its way")
        world.store.commit(mutations)
        self.boundary("after commit", weight=2)
        if world.fault("lost reply"):
            raise Unavailable("the commit's reply was lost")

    def _commit_late(self, mutations):
        with suppress(Conflict):
            self.world.store.commit(mutations)

    def send(self, wake, at):
        self._call("enqueue")
        self.world.enqueue(wake, at)
        self.boundary("after enqueue")

    def publish(self, data, attributes):
        self._call("publish")
        self.world.published(json.loads(data))
        self.boundary("after publish")

    def now(self):
        return self.world.clock.now + (self._skew if self.world.stormy else 0)

    def sleep(self, seconds):
        if self.world.clock.current:
            # Longer than asked, as a real sleep may be: polling loops then take fewer turns.
            self.world.clock.pause(max(seconds, 0.5))

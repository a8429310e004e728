"""Watches, from the outside, that work which must have been stored is never done again.

A unit of work is one node, `@task`, tool call or model call. Each time one finishes it gives a new number,
which goes into the run's log as `("#name", number)`. It must have been stored once later work has been given
that number, or once it has been finished for 100 ms in a healthy worker.
"""

from itertools import count

from onceward.runs.thread import Thread
from onceward.storage.ports import Backend


def is_unit(entry):
    return entry[0].startswith("#")


class Progress:
    def __init__(self, world):
        self.world, self.given, self._stored, self._numbers = world, {}, {}, count(1)

    def start(self, actor, name):
        # A worker that froze and lost its lease cannot know what others have stored since. It may run a
        # unit again, but its result must never be seen, which `stored` checks.
        if f"#{name}" in self._stored:
            thread = Thread(Backend(self.world.store), actor.lease.thread.id)
            thread.load()
            holds = any(slot.lease == actor.lease.token for slot in thread.head.run.slots)
            self.world.require(not holds, "repeated", f"{name} was stored, and has started again")
            self.world.counts["stored units started by a worker that had lost its lease"] += 1

    def finish(self, actor, name):
        entry = f"#{name}", next(self._numbers)
        self.given[entry[1]] = entry[0]
        actor.finished.append(entry)
        return entry

    def stored(self, entries, how="by later work"):
        for name, number in filter(is_unit, entries):
            if name not in self._stored:
                self._stored[name] = number
                self.world.counts[f"units seen stored {how}"] += 1
            first = self._stored[name]
            self.world.require(self.given.get(number) == name, "lost", f"{name[1:]} never gave {number}")
            self.world.require(first == number, "repeated", f"{name[1:]} gave {first}, and then {number}")

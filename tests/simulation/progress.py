"""Watches, from the outside, that work which must have been stored is never done again.

A unit of work is one node, `@task`, tool call or model call. Each time one finishes it gives a new number,
which goes into the run's log as `("#name", number)`. It must have been stored once later work has been given
that number, or once it has been finished for 100 ms in a healthy worker.
"""

from itertools import count


def is_unit(entry):
    return entry[0].startswith("#")


class Progress:
    def __init__(self, world):
        self.world, self.given, self._stored, self._numbers = world, {}, {}, count(1)

    def start(self, actor, name):
        _, since = self._stored.get(f"#{name}", (None, None))
        # A worker that claimed its step earlier may have lost its lease, and cannot know.
        repeated = since is not None and since < actor.claimed_at
        self.world.require(not repeated, "repeated", f"{name} was stored, and has started again")

    def finish(self, actor, name):
        entry = f"#{name}", next(self._numbers)
        self.given[entry[1]] = entry[0]
        actor.finished.append(entry)
        return entry

    def stored(self, entries, how="by later work"):
        for name, number in filter(is_unit, entries):
            if name not in self._stored:
                self._stored[name] = number, len(self.world.trace)
                self.world.counts[f"units seen stored {how}"] += 1
            first = self._stored[name][0]
            self.world.require(self.given.get(number) == name, "lost", f"{name[1:]} never gave {number}")
            self.world.require(first == number, "repeated", f"{name[1:]} gave {first}, and then {number}")

"""Runs actors one at a time on a fake clock. Only one thread ever moves, so a seed fixes the order.

Switching threads is slow on a busy machine. So an actor runs on the thread that drives the timers, and only
if it must wait for others does another thread take over the driving.
"""

import heapq
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from itertools import count

_threads = ThreadPoolExecutor(1000, "simulation")
acting = ContextVar("acting")
"""The actor on whose behalf this code runs. Unlike `Scheduler.current`, it is set in its timers too."""


class Actor:
    def __init__(self, process, number):
        self.process, self.number = process, number
        self.frozen = False
        self.turn = threading.Semaphore(0)
        self.held_up = False
        """It waits inside the runtime, perhaps with a lock, so its timers must wait too."""
        self.overdue = []
        self.lease = None
        self.finished = []
        """The units of work that it has finished under this lease."""


class Scheduler:
    def __init__(self):
        self.now = 1_800_000_000.0
        self.current = None
        self.actors = []
        self._timers = []
        self._ties = count()
        self._error = None
        self._ended = threading.Semaphore(0)

    @property
    def busy(self):
        return bool(self._timers)

    def after(self, seconds, action):
        heapq.heappush(self._timers, (self.now + max(seconds, 0), next(self._ties), action))

    def run(self, go_on):
        """Fire timers for as long as there are any and `go_on()` holds."""
        self._go_on = go_on
        _threads.submit(self._drive)
        self._ended.acquire()
        if error := self._error:
            self._error = None
            raise error

    def unwind(self):
        """Let the actors that are waiting run to their ends, and do nothing else."""

        def only_actors():
            self._timers = sorted(timer for timer in self._timers if isinstance(timer[2], Actor))
            return self.busy

        self.run(only_actors)

    def spawn(self, process, work):
        """Call it last in a timer's action: it returns when the actor has ended."""
        self.current = actor = Actor(process, next(self._ties))
        self.actors.append(actor)
        try:
            context = Context()
            context.run(acting.set, actor)
            context.run(work)
        finally:
            self.actors.remove(actor)
            self.current = None

    def pause(self, seconds, *, frozen=False):
        """Let others move for this long. Outside an actor, what is being done is atomic."""
        actor = self.current
        if actor is None:
            return
        if not self._timers or self._timers[0][0] > self.now + seconds:
            self.now += seconds
        else:
            actor.frozen, self.current = frozen, None
            self.after(seconds, actor)
            _threads.submit(self._drive)
            actor.turn.acquire()

    def _drive(self):
        try:
            while self._timers and self._go_on():
                self.now, _, action = heapq.heappop(self._timers)
                if isinstance(action, Actor):  # its thread drives on once it has ended
                    self.current, action.frozen = action, False
                    return action.turn.release()
                action()
        except BaseException as error:
            self._error = error
        return self._ended.release()

"""Values that must not cross a fork: connections, channels, threads and event loops."""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Call it for a value that is made on first use in each process. If making it fails, the next call tries.

    gunicorn loads a function and then forks, and so may a user's program. The parent's value is kept
    alive in the child, because closing a connection there would close it for the parent too.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made: dict[int, T] = {}
        # One for each process: a lock that another thread held at the fork is never released in the child.
        self._locks: dict[int, threading.Lock] = {}

    def __call__(self) -> T:
        process = os.getpid()
        if process not in self._made:
            with self._locks.setdefault(process, threading.Lock()):
                if process not in self._made:
                    self._made[process] = self._make()
        return self._made[process]

    def peek(self) -> T | None:
        """This process's value, if it has been made."""
        return self._made.get(os.getpid())

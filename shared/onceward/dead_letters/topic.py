"""The dead-letter topic where there is no Pub/Sub: it is consumed in the process that publishes."""

import logging
import math
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from onceward.backends.connect import connect, settings_of
from onceward.dead_letters.attributes import DIGEST, TICK, TYPE
from onceward.errors import OncewardError
from onceward.runs.views import Prepare
from onceward.storage.ports import Backend, Unavailable

if TYPE_CHECKING:
    from onceward.dead_letters.consumer import Consumer

log = logging.getLogger("onceward")


_PAUSE_SECONDS = 0.2  # between passes, so that a storm does not keep one going
_PATIENCE_SECONDS = 20  # enough for three more tries, before a program that has ended is let go


def in_process(backend: Backend, prepare: Prepare = lambda *_: None) -> Backend:
    """`backend` with this topic, unless it has one. `prepare` imports a graph, so its state can be read."""
    if backend.dead_letters is not None:
        return backend
    backend = connect(given=backend)
    return replace(backend, dead_letters=LocalTopic(backend, prepare))


class LocalTopic:
    """Records a message before it returns, and sends on another thread, so no step waits for a channel.

    That thread is not a daemon: a program that ends with a dead run still tells someone.
    """

    def __init__(self, backend: Backend, prepare: Prepare) -> None:
        self._arguments = backend, prepare, settings_of(backend)
        self._lock = threading.Condition()
        self._sender: threading.Thread | None = None
        self._again = False
        self._flushing = 0

    @cached_property
    def consumer(self) -> "Consumer":
        from onceward.dead_letters.consumer import Consumer

        return Consumer(*self._arguments)

    def publish(self, data: bytes, attributes: Mapping[str, str]) -> None:
        if attributes.get(TYPE) == DIGEST:
            return self.consumer.consume(data, attributes)
        if attributes.get(TYPE) != TICK:
            try:
                parts, letter = self.consumer.record(data, attributes)
            except OncewardError as error:  # such as a bad setting: the event stays in the outbox
                raise Unavailable(str(error)) from error
            if not letter and (not parts or attributes[TYPE] == "dead_letter_closed"):
                return None
        consumer = self.consumer
        with self._lock:
            self._again = True
            self._lock.notify_all()
            if not (self._sender and self._sender.is_alive()):  # none survives a fork
                self._sender = threading.Thread(target=self._send, args=[consumer], name="onceward-alerts")
                self._sender.daemon = False
                self._sender.start()
        return None

    def check(self) -> None:
        """Raise now if a channel is badly set up, rather than when it is needed."""
        self.consumer  # noqa: B018

    def flush(self) -> None:
        """Wait for the sending that has been started, but not for tries that are still to come."""
        with self._lock:
            self._flushing, sender = self._flushing + 1, self._sender
            self._lock.notify_all()
        if sender:
            sender.join()
        with self._lock:
            self._flushing -= 1

    def _send(self, consumer: "Consumer") -> None:
        next_try, leave_at = math.inf, 0.0
        while True:
            with self._lock:
                wait = next_try - time.monotonic()
                due = next_try < leave_at and not self._lock.wait_for(self._called, max(wait, _PAUSE_SECONDS))
                if self._again:
                    self._again, leave_at = False, time.monotonic() + _PATIENCE_SECONDS
                elif not due:
                    self._sender = None
                    return
            try:
                consumer.tend(digest=True)
                next_try = time.monotonic() + max(consumer.seconds_to_next_try(), 0)
            except (Unavailable, OncewardError) as error:
                next_try = math.inf
                log.warning("alerts wait for the next sweep: %s", error)
            if self._again:
                time.sleep(_PAUSE_SECONDS)

    def _called(self) -> bool:
        return self._again or self._flushing > 0

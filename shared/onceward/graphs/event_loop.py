"""The event loop on which every async graph, factory and checkpointer of this process runs."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from onceward.errors import Refused
from onceward.util.per_process import PerProcess

T = TypeVar("T")

_THREAD = "onceward-async"


def start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Run it as a task of its own, with a copy of the caller's context variables."""
    if threading.current_thread().name == _THREAD:
        coroutine.close()
        raise Refused("this call would block every async graph: in an async node, use asyncio.to_thread")
    return asyncio.run_coroutine_threadsafe(coroutine, _loop())


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    return start(coroutine).result()


def _start_loop() -> asyncio.AbstractEventLoop:
    """One per process, because a graph's async clients belong to the loop that first used them."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(256, "onceward-blocking"))

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # one node's exit must not stop every other run
                loop.run_forever()

    threading.Thread(target=serve, name=_THREAD, daemon=True).start()
    return loop


_loop = PerProcess(_start_loop)

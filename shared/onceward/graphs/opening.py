"""Calls a user's function that makes something: a plain or async function, or a context manager."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from contextvars import Context, ContextVar, copy_context
from typing import Any

from onceward.graphs import event_loop

log = logging.getLogger("onceward")

_CLOSE_SECONDS = 30


class Opened:
    """What a function made. If it came from a context manager, that stays entered until `close`."""

    def __init__(self, make: Callable[[], Any], what: str) -> None:
        self.what = what
        self.value: Any = None
        self.awaited = False
        """It was made on the graphs' event loop."""
        self.managed = False
        """A context manager yielded it."""
        self._variables: dict[ContextVar[Any], Any] = {}
        self._stack = ExitStack()
        self._holder: Future[None] | None = None
        # A variable can be reset only in the context where it was set, and another thread may do the closing.
        self._context = copy_context()
        self._context.run(self._open, make, copy_context())

    @property
    def broken(self) -> bool:
        """The context manager left by itself, as an MCP session does when its server dies."""
        return self.managed and self._holder is not None and self._holder.done()

    @contextmanager
    def variables(self) -> Iterator[None]:
        """Set the context variables that the function set, such as a tracing context, for the nodes."""
        with ExitStack() as stack:
            for variable, value in self._variables.items():
                stack.callback(variable.reset, variable.set(value))
            yield

    def close(self) -> None:
        """A failure here is only logged: the work that was done inside is committed already."""
        try:
            if self.managed:
                self._context.run(self._stack.close)
        except Exception as error:
            log.warning("%s raised %s as it was closed", self.what, type(error).__name__)

    def _open(self, make: Callable[[], Any], before: Context) -> None:
        made = make()
        if inspect.isawaitable(made) or inspect.isasyncgen(made) or _is_async_manager(made):
            self.awaited = True
            ready: Future[Context] = Future()
            self._holder = event_loop.start(self._hold(made, ready))
            after = ready.result()
        else:
            self.value, after = self._enter(made, self._stack), copy_context()
        self._variables = {
            variable: value
            for variable, value in after.items()
            if variable not in before or before[variable] is not value
        }

    def _enter(self, made: Any, stack: ExitStack | AsyncExitStack) -> Any:
        if inspect.isgenerator(made):
            made = contextmanager(lambda generator: generator)(made)
        if not isinstance(made, AbstractContextManager):
            return made
        self.managed = True
        return stack.enter_context(made)

    async def _hold(self, made: Any, ready: "Future[Context]") -> None:
        """One task enters, waits and leaves, as anyio's cancel scopes and so MCP sessions require."""
        try:
            async with AsyncExitStack() as stack:
                made = await made if inspect.isawaitable(made) else made
                if inspect.isasyncgen(made):
                    made = asynccontextmanager(lambda generator: generator)(made)
                if _is_async_manager(made):
                    self.managed, self.value = True, await stack.enter_async_context(made)
                else:
                    self.value = self._enter(made, stack)
                loop, closing = asyncio.get_running_loop(), asyncio.Event()
                if self.managed:
                    self._stack.callback(self._release, lambda: loop.call_soon_threadsafe(closing.set))
                ready.set_result(copy_context())
                if self.managed:
                    await closing.wait()
        except BaseException as error:
            if ready.done():
                raise
            cancelled = isinstance(error, asyncio.CancelledError)
            ready.set_exception(RuntimeError("it was cancelled") if cancelled else error)

    def _release(self, signal: Callable[[], object]) -> None:
        assert self._holder
        signal()
        self._holder.result(_CLOSE_SECONDS)


def _is_async_manager(made: Any) -> bool:
    return isinstance(made, AbstractAsyncContextManager)

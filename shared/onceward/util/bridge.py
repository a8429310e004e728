"""Lets logic be written once, as a coroutine, and serve sync and async callers.

The coroutine waits only through its `Bridge`. Under `INLINE` nothing suspends, so `finish` runs it with
no event loop.
"""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from onceward.storage.ports import Clock

P = ParamSpec("P")
T = TypeVar("T")


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Bridge:
    async def blocking(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call something that blocks, such as the store."""
        return function(*args, **kwargs)

    async def sleep(self, clock: Clock, seconds: float) -> None:
        await self.blocking(clock.sleep, seconds)

    async def settle(self, result: Any) -> Any:
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a user's function, whether it is sync or async."""
        if is_async(function):
            return await self.settle(function(*args, **kwargs))
        return await self.settle(await self.blocking(function, *args, **kwargs))


class _Awaited(Bridge):
    async def blocking(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(function, *args, **kwargs)

    async def settle(self, result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result


INLINE: Bridge = Bridge()
AWAITED: Bridge = _Awaited()


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that was given `INLINE`."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("a coroutine that runs inline waited on something other than its Bridge")

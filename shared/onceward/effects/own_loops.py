"""Tells when a user's own retry loop makes a call again.

Onceward does not see an error that the user's code catches. But it can see that an equal call comes
from the very line that made the last, inside a loop that goes round after an error. That may be a retry,
or be meant as a second call. Neither may be guessed, so the task stops and is replayed from its top.
"""

import ast
import asyncio
import linecache
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

from onceward.errors import OncewardError

# The retries of these are replays already.
_FRAMEWORKS = {"onceward", "langchain", "langchain_core", "langgraph", "asyncio", "concurrent", "threading"}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Repeated(OncewardError):
    """It is not final: the next attempt replays the first call, and may not come to the second."""

    def __init__(self, label: str) -> None:
        super().__init__(
            f"{label} had happened, and what looks like a retry loop called it again with the same "
            "arguments. Nothing new was sent. Move it out of the loop, or if two calls are meant, give them "
            "different arguments"
        )


class CallSite(NamedTuple):
    lines: tuple[tuple[str, int, int], ...]
    """The file, line and instruction of each of the user's frames that led to the call."""
    handling: BaseException | None

    def repeats(self, earlier: "CallSite") -> bool:
        if self.handling is not None and self.handling is not earlier.handling:
            return True  # it is made by the handler of an error that came after the first
        return self.lines == earlier.lines and any(
            line in _retried_lines(file) for file, line, _ in self.lines
        )


def runner() -> "asyncio.Task[Any] | int":
    """The asyncio task that is running, or else the thread's id."""
    with suppress(RuntimeError):
        return asyncio.current_task() or threading.get_ident()
    return threading.get_ident()


def call_site(owner: "asyncio.Task[Any] | int | None") -> CallSite:
    """`owner` runs the node. It may be waiting for this call, as in `gather` or `to_thread`."""
    frames = list(_callers(sys._getframe()))
    if owner != runner():
        frames += _callers(sys._current_frames().get(owner)) if isinstance(owner, int) else _awaiting(owner)
    own = [each for each in frames if _module(each).partition(".")[0] not in _FRAMEWORKS]
    return CallSite(
        tuple((each.f_code.co_filename, each.f_lineno, each.f_lasti) for each in own), sys.exception()
    )


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    """As far up as the task that they run in."""
    while frame and not _module(frame).startswith(("onceward.stepping.tracked_task", "asyncio.events")):
        yield frame
        frame = frame.f_back


def _awaiting(task: Any) -> Iterator[FrameType]:
    while isinstance(task, asyncio.Task):
        coroutine: Any = task.get_coro()
        while frame := getattr(coroutine, "cr_frame", None):
            yield frame
            coroutine = coroutine.cr_await
        task = getattr(task, "_fut_waiter", None)


@lru_cache(maxsize=256)
def _retried_lines(file: str) -> frozenset[int]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return frozenset()
    lines: set[int] = set()
    for loop in ast.walk(tree):
        if isinstance(loop, ast.For | ast.AsyncFor | ast.While):
            for block in _inside(loop):
                if isinstance(block, ast.Try | ast.TryStar | ast.With) and _is_retried(block, loop):
                    lines.update(range(block.body[0].lineno, (block.body[-1].end_lineno or 0) + 1))
    return frozenset(lines)


def _is_retried(block: ast.Try | ast.TryStar | ast.With, loop: ast.For | ast.AsyncFor | ast.While) -> bool:
    if isinstance(block, ast.With):
        managers = [ast.unparse(item.context_expr) for item in block.items]
        if not isinstance(loop, ast.While) and ast.unparse(loop.target) in managers:
            return True  # tenacity and stamina: `for attempt in ...: with attempt:`
        catches = any("suppress(" in manager for manager in managers)
    else:
        catches = any(
            not isinstance(handler.body[-1], ast.Raise | ast.Return | ast.Break)
            or any(isinstance(each, ast.Continue) for each in _inside(handler))
            for handler in block.handlers
        )
    # A `for` loop that nothing ends early makes its calls whether or not they fail.
    ends_early = any(isinstance(each, ast.Break | ast.Return) for each in _inside(loop))
    return catches and (ends_early or isinstance(loop, ast.While))


def _inside(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _SCOPES):
            yield child
            yield from _inside(child)

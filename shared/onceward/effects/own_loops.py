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
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

from onceward.errors import OncewardError

# The retries of these are replays already.
_FRAMEWORKS = {"onceward", "langchain", "langchain_core", "langgraph", "asyncio", "concurrent", "threading"}
_FRAMEWORKS |= {"_pytest", "pluggy", "unittest"}  # a test that uses `testing.effects` runs under these
_PATIENCE_MS = 50
_Catching = ast.Try | ast.TryStar | ast.With
_Loop = ast.For | ast.AsyncFor | ast.While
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
    """The file, line and instruction of each of the user's frames that led to the call, innermost first."""
    handling: BaseException | None

    def repeats(self, earlier: "CallSite") -> bool:
        if self.handling is not None and self.handling is not earlier.handling:
            return True  # it is made by the handler of an error that came after the first
        if len(self.lines) > len(earlier.lines) and set(earlier.lines) <= set(self.lines):  # by recursion
            return any(line in _blocks(file).caught for file, line, _ in earlier.lines)
        return self.lines == earlier.lines and self.is_retried

    @property
    def is_retried(self) -> bool:
        """Whether an error here is caught, and a loop further out then goes round again."""
        caught = False
        for file, line, _ in self.lines:
            blocks = _blocks(file)
            if line in blocks.retried or (caught and line in blocks.looped):
                return True
            caught |= line in blocks.caught
        return False


def runner() -> "asyncio.Task[Any] | int":
    """The asyncio task that is running, or else the thread's id."""
    with suppress(RuntimeError):
        return asyncio.current_task() or threading.get_ident()
    return threading.get_ident()


def call_site(owner: "asyncio.Task[Any] | int | None", *, whole: bool = False) -> CallSite:
    """`owner` runs the node. It may be waiting for this call, as in `gather` or `to_thread`.

    The frames end at the nearest task, or with `whole` at the step.
    """
    top = "onceward.stepping.stepper" if whole else "onceward.stepping.tracked_task"
    frames = list(_callers(sys._getframe(), top))
    if isinstance(owner, int) and owner != threading.get_ident():
        frames += _callers(sys._current_frames().get(owner), top)
    elif isinstance(owner, asyncio.Task) and owner is not runner():
        frames += _awaiting(owner)
    own = [each for each in frames if _module(each).partition(".")[0] not in _FRAMEWORKS]
    lines = tuple((each.f_code.co_filename, each.f_lineno, each.f_lasti) for each in own)
    return CallSite(lines, sys.exception())


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _callers(frame: FrameType | None, top: str) -> Iterator[FrameType]:
    while frame and _module(frame) not in (top, "asyncio.events"):
        yield frame
        frame = frame.f_back


def _awaiting(task: Any) -> list[FrameType]:
    """Innermost first, as a stack is walked."""
    frames, in_thread = [], isinstance(runner(), int)
    while isinstance(task, asyncio.Task):
        coroutine: Any = task.get_coro()
        # A thread can start before the task that started it has begun to wait.
        for _ in range(_PATIENCE_MS if in_thread else 0):
            if task.done() or getattr(task, "_fut_waiter", None):
                break
            time.sleep(0.001)
        while frame := getattr(coroutine, "cr_frame", None):
            frames.append(frame)
            coroutine = coroutine.cr_await
        task = getattr(task, "_fut_waiter", None)
    return frames[::-1]


class _Blocks(NamedTuple):
    """Lines of one file."""

    caught: set[int]
    """An error there is caught, and the code goes on."""
    looped: set[int]
    """In a loop that can end early."""
    retried: set[int]
    """Both, with the loop on the outside."""


@lru_cache(maxsize=256)
def _blocks(file: str) -> _Blocks:
    blocks = _Blocks(set(), set(), set())
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return blocks
    for node in ast.walk(tree):
        if isinstance(node, _Catching) and _catches(node):
            blocks.caught.update(_body_lines(node))
        elif isinstance(node, _Loop):
            # A `for` loop that nothing ends early makes its calls whether or not they fail.
            ends = isinstance(node, ast.While) or any(
                isinstance(it, ast.Break | ast.Return) for it in _inside(node)
            )
            blocks.looped.update(_body_lines(node) if ends else ())
            if isinstance(node, ast.While):
                blocks.looped.add(node.lineno)
            for block in _inside(node):
                if isinstance(block, _Catching) and (
                    (ends and _catches(block, loops=True)) or _is_attempt(block, node)
                ):
                    blocks.retried.update(_body_lines(block))
    return blocks


def _body_lines(block: _Catching | _Loop) -> range:
    return range(block.body[0].lineno, (block.body[-1].end_lineno or 0) + 1)


def _catches(block: _Catching, *, loops: bool = False) -> bool:
    """With `loops`, the loop around it must go on too."""
    if isinstance(block, ast.With):
        return any("suppress(" in ast.unparse(item.context_expr) for item in block.items)
    leaves = (ast.Raise, ast.Return, ast.Break) if loops else ast.Raise
    return any(
        not isinstance(handler.body[-1], leaves)
        or any(isinstance(it, ast.Continue) for it in _inside(handler))
        for handler in block.handlers
    )


def _is_attempt(block: _Catching, loop: _Loop) -> bool:
    """As tenacity and stamina have it: `for attempt in ...: with attempt:`."""
    if not isinstance(block, ast.With) or isinstance(loop, ast.While):
        return False
    return any(ast.unparse(item.context_expr) == ast.unparse(loop.target) for item in block.items)


def _inside(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _SCOPES):
            yield child
            yield from _inside(child)

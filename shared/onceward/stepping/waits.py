"""Waits that hold no worker."""

from datetime import timedelta
from typing import Any

from langgraph import types

from onceward.effects.position import here
from onceward.errors import Fatal, Postponed
from onceward.state.codec import encode
from onceward.stepping.interrupts import deadline
from onceward.util.durations import seconds as in_seconds


def sleep(seconds: timedelta | float) -> None:
    """Wait durably. The run stays "running", and the node starts again from its top when the time is up.

    Call it the same way in sync and async nodes, without `await`.
    """
    position = here.get()
    if position is None:
        raise Fatal("onceward.sleep() works only inside a run")
    now = position.backend.clock.now()
    memo = position.memo("sleep", None)
    if memo.value is None:
        memo.save(now + in_seconds(seconds, "seconds"))
    if now < memo.value:
        position.stop(Postponed(memo.value, "sleeping"))


def interrupt(value: Any, *, timeout: timedelta | float, default: Any, **options: Any) -> Any:
    """LangGraph's `interrupt`, answered with `default` if nobody has answered within `timeout`."""
    token = deadline.set((in_seconds(timeout, "timeout"), encode(default, name="the default answer")))
    try:
        return types.interrupt(value, **options)
    finally:
        deadline.reset(token)

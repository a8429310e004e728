"""Counts the HTTP requests by which an effect or a tool may have changed something.

A refusal shows that nothing happened only if no such request came before it in the same call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from onceward.effects.failures import SendStatus, meaning_of, send_status
from onceward.effects.position import here

if TYPE_CHECKING:
    from onceward.stepping.patches import PatchedCall

_READS = {"GET", "HEAD", "OPTIONS"}
_PASSING, _ELSEWHERE = {401, 403, 408, 425, 429, 499}, {307, 308}
_asking_model: ContextVar[bool] = ContextVar("onceward_asking_model", default=False)


@contextmanager
def asking_model() -> Iterator[None]:
    """A model is asked with a POST, which changes nothing."""
    token = _asking_model.set(True)
    try:
        yield
    finally:
        _asking_model.reset(token)


@contextmanager
def sent(call: "PatchedCall") -> Iterator[None]:
    """Around `send` of httpx and of requests, which most SDKs use."""
    position, request = here.get(), call.args[1] if len(call.args) > 1 else call.kwargs.get("request")
    if position is None or _asking_model.get() or getattr(request, "method", "GET") in _READS:
        yield
        return
    may_have_acted, status = True, 0
    try:
        yield
        status = getattr(call.result, "status_code", 200)
        may_have_acted = status < 400 or meaning_of(status) is SendStatus.UNKNOWN
    except Exception as error:
        may_have_acted = send_status(error) is not SendStatus.NOT_SENT
        raise
    finally:
        for each in position.lineage():
            each.requests += may_have_acted
            each.succeeded |= 0 < status < 400 and status not in _ELSEWHERE
            passing = status >= 500 or status in _PASSING | _ELSEWHERE
            each.turned_away = status if passing and not each.succeeded else None
            if each.effect or each.tool_call:  # which answers for its own requests
                break

"""How far a call has come, as plain data: a journal or a graph's state carries it between processes."""

from typing import Any, Literal

from msgspec import Struct

from onceward.heal.responses import SourceResponse
from onceward.heal.results import Problem

BUDGET = 3

Strategy = Literal["first", "parameters", "backup", "cache", "retry"]
Blame = Literal["reply", "service", "request", "caller", "throttled", "declined"]


class Choice(Struct, frozen=True):
    strategy: Strategy
    source: str
    parameters: dict[str, Any] = {}
    by: str = "rule"
    reason: str = ""
    not_before: float = 0
    turn: int = 0
    """How many times this source has been sent these parameters before."""


class Answer(Struct):
    reply: SourceResponse
    sent_at: float
    applied: bool = False
    """An effect happened, or may have."""
    cached_at: float | None = None


class FailedChoice(Struct):
    choice: Choice
    problems: list[Problem]
    blame: Blame
    at: float
    until: float = 0
    """When its `Retry-After` ends."""

    def record(self) -> dict[str, Any]:
        return {
            "tool": self.choice.source,
            "parameters": self.choice.parameters,
            "strategy": self.choice.strategy,
            "by": self.choice.by,
            "reason": self.choice.reason,
            "error": "; ".join(map(str, self.problems)),
            "errors": [
                {"error_type": each.kind, "field": each.field, "message": each.message, "got": each.got}
                for each in self.problems
            ],
            "at": self.at,
        }


class CallProgress(Struct):
    choice: Choice | None = None
    """Made, and not yet known to have failed."""
    failures: list[FailedChoice] = []
    critic_failed: bool = False
    first_turn: int = 0
    version: Literal[1] = 1

    @property
    def repairs_left(self) -> int:
        """Counting the next call. Being told to wait spends none."""
        return BUDGET + 1 - sum(failure.blame != "throttled" for failure in self.failures)


def blame_for(reply: SourceResponse, wait: float) -> Blame:
    if reply.raised:
        return "declined" if reply.declined else "service"
    if wait and reply.status >= 400:
        return "throttled"
    if reply.status in (408, 429) or reply.status >= 500:
        return "service"
    if reply.status >= 400:
        return "request" if reply.status in (400, 406, 415, 422) else "caller"
    return "reply"

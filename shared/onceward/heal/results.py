"""What a healing tool hands back or raises."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar

import msgspec

from onceward.errors import Fatal

T = TypeVar("T")

_SHOWN = 120


@dataclass(frozen=True)
class Repair:
    """One change: to a field of the reply by rule, or to the call (`parameters`, `backup`, `cache`)."""

    kind: str
    field: str
    before: Any
    after: Any
    by: str = "rule"
    """Or "critic", or "learned"."""


@dataclass(frozen=True)
class Problem:
    """Why a reply was refused. The reply's own text is in `got`, and stays out of `str()` and so of logs."""

    kind: str
    field: str
    message: str
    got: str = ""

    def __str__(self) -> str:
        return f"{self.kind}{f' at {self.field}' if self.field else ''}: {self.message}"


@dataclass(frozen=True)
class Result(Generic[T]):
    value: T
    source: str
    """The name of the function that answered, or "cache"."""
    cached_at: datetime | None = None
    repairs: Sequence[Repair] = ()


class Unhealed(Fatal):
    """No source gave a reply that could be trusted."""

    kind = "unhealed"

    @property
    def history(self) -> list[dict[str, Any]]:
        """Each failed attempt: its `tool`, `parameters`, `strategy` and `errors`."""
        return list(self.details.get("failure_history", ()))


def shorten(value: Any, length: int = _SHOWN) -> str:
    text = value if isinstance(value, str) else str(msgspec.to_builtins(value))
    return (text if len(text) <= length else text[:length] + "…").encode(errors="replace").decode()

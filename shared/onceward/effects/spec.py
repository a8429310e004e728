"""What was declared about an effect and its receiver."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# The rest is left for the request's way to the receiver, and for clocks that differ.
_SAFE_SHARE_OF_LIFETIME = 0.9


@dataclass(frozen=True)
class EffectSpec:
    name: str
    function: Callable[..., Any]
    key_lifetime: float | None = None
    """None if the receiver does not honour keys."""
    lookup: Callable[..., Any] | None = None
    settle_after: float | None = None
    not_applied: tuple[type[BaseException], ...] = ()
    undo: Callable[..., Any] | None = None
    keyed: bool = False
    """It has a business key."""

    def key_holds(self, age: float) -> bool:
        """Whether a key that was first sent this many seconds ago may be sent again."""
        return self.key_lifetime is not None and age < self.key_lifetime * _SAFE_SHARE_OF_LIFETIME

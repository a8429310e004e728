"""What code inside a node can reach of the run around it."""

from contextvars import ContextVar
from typing import Any, Protocol

from onceward.storage.ports import Backend


class Memo(Protocol):
    """A journalled value of one call. It outlives crashes, retries and pauses until the step commits."""

    @property
    def value(self) -> Any:
        """What was last saved, or None."""

    def save(self, value: Any, *, now: bool = False) -> None:
        """Stored with the worker's next write, so before any later effect is sent; or `now`, which blocks."""


class Scope(Protocol):
    """One attempt of one task."""

    @property
    def backend(self) -> Backend: ...

    def memo(self, name: str, identity: Any) -> Memo:
        """The memo of this call. The task's nth call with this name and identity gets the same one again."""

    def note(self, kind: str, **fields: Any) -> None:
        """Add plain JSON data to the run's timeline, with the worker's next write."""


running: ContextVar[Scope | None] = ContextVar("onceward_scope", default=None)


def current() -> Scope | None:
    """The task that is running here, or None outside a run."""
    return running.get()

"""Who is writing to long-term memory. Inside a run it is a task, whose writes need its worker's lease."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Protocol

from langchain_core.runnables.config import var_child_runnable_config

from onceward.storage.ports import Mutation, Store

CONFIG_KEY = "__onceward_memory_writer"


class Writer(Protocol):
    @property
    def database(self) -> Store:
        """Where the lease is stored."""

    def commit(self, mutations: Sequence[Mutation]) -> None:
        """Commit to `database`, atomically with the check that the task may still write."""

    def check(self) -> None:
        """Raise unless the task may still write. This is the best that another database allows."""


writing: ContextVar[Writer | None] = ContextVar("onceward_memory_writer", default=None)


def current() -> Writer | None:
    """A background executor, such as langmem's, carries a task's config to its thread, but no context."""
    config = var_child_runnable_config.get() or {}
    return writing.get() or config.get("configurable", {}).get(CONFIG_KEY)


def commit(database: Store, mutations: Sequence[Mutation]) -> None:
    writer = current()
    if writer and writer.database is database:
        return writer.commit(mutations)
    if writer:
        writer.check()
    return database.commit(mutations)

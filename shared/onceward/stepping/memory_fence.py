"""Ties a task's writes to long-term memory to its worker's lease."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, cast

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.store.base import BaseStore, Op, PutOp
from langgraph.store.memory import InMemoryStore

from onceward.effects.position import Position
from onceward.errors import LeaseLost, Refused
from onceward.state.memory import writer
from onceward.state.memory.store import DurableStore
from onceward.storage.ports import Delete, KeyRange, Mutation, Store
from onceward.upstream import CONF, CONFIG_KEY_RUNTIME
from onceward.util.bridge import AWAITED

# The lease skips a commit of nothing, and so would not notice that its run was cancelled.
_NO_CHANGE = [Delete(KeyRange("memory-fence", "none"))]


class _Lease(Protocol):
    held: bool

    def write(self, mutations: Sequence[Mutation]) -> None: ...

    def write_background(self, mutations: Sequence[Mutation]) -> None: ...


class _TaskWriter:
    def __init__(self, position: Position, caller: "_TaskWriter | None") -> None:
        self._position, self._caller = position, caller
        self._lease = cast(_Lease, position.task.journal.fence)
        self._finished = False

    @property
    def database(self) -> Store:
        return self._position.backend.store

    def commit(self, mutations: Sequence[Mutation]) -> None:
        try:
            (self._lease.write_background if self._in_background() else self._lease.write)(mutations)
        except LeaseLost as lost:
            if not self._position.over:
                self._position.stop(lost, block=True)
            # There is no task left to stop, and a halt would end the thread of a background executor.
            raise Refused(
                "the memory was not written: its step failed, was cancelled or taken over"
            ) from None

    def check(self) -> None:
        self.commit(_NO_CHANGE)

    def finish(self) -> None:
        """Work that the task leaves running may go on writing, if the task itself kept the lease."""
        self._finished = self._lease.held

    def _in_background(self) -> bool:
        return self._finished or (self._caller is not None and self._caller._in_background())


@contextmanager
def fenced_memory(config: RunnableConfig, position: Position) -> Iterator[None]:
    """Around one attempt of a task. It changes `config` in place."""
    values = config[CONF]
    caller = values.get(writer.CONFIG_KEY) if position.parent else None
    if caller and caller._position.path == position.path:  # an earlier attempt left it in the config
        caller = caller._caller
    task = values[writer.CONFIG_KEY] = _TaskWriter(position, caller)
    runtime = values[CONFIG_KEY_RUNTIME]
    store = runtime.store._wrapped if type(runtime.store) is _TaskStore else runtime.store
    if store is not None and not isinstance(store, InMemoryStore):
        values[CONFIG_KEY_RUNTIME] = runtime.override(store=_TaskStore(store, task))
    token = writer.writing.set(task)
    try:
        yield
    except (GraphInterrupt, ParentCommand):
        task.finish()
        raise
    else:
        task.finish()
    finally:
        writer.writing.reset(token)


class _TaskStore:
    """A store as one task is given it. It knows its task even in a bare thread, which has no context.

    It passes for the store that it wraps, whose other methods and attributes it leaves as they are.
    """

    __slots__ = ("_task", "_wrapped")

    def __init__(self, wrapped: BaseStore, task: _TaskWriter) -> None:
        self._wrapped, self._task = wrapped, task

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._wrapped)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_wrapped"), name)

    def __eq__(self, other: Any) -> bool:
        return bool(self._wrapped == (other._wrapped if type(other) is _TaskStore else other))

    def __hash__(self) -> int:
        return hash(self._wrapped)

    def __deepcopy__(self, memo: object) -> "_TaskStore":
        return self

    def put(self, *args: Any, **kwargs: Any) -> Any:
        return self._write("put", *args, **kwargs)

    def delete(self, *args: Any, **kwargs: Any) -> Any:
        return self._write("delete", *args, **kwargs)

    def batch(self, ops: Iterable[Op]) -> Any:
        ops = list(ops)
        return self._write("batch", ops) if _has_put(ops) else self._wrapped.batch(ops)

    async def aput(self, *args: Any, **kwargs: Any) -> Any:
        return await self._awrite("aput", *args, **kwargs)

    async def adelete(self, *args: Any, **kwargs: Any) -> Any:
        return await self._awrite("adelete", *args, **kwargs)

    async def abatch(self, ops: Iterable[Op]) -> Any:
        ops = list(ops)
        return await (self._awrite("abatch", ops) if _has_put(ops) else self._wrapped.abatch(ops))

    def _write(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._writing() as task:
            if not isinstance(self._wrapped, DurableStore):
                task.check()
            return getattr(self._wrapped, method)(*args, **kwargs)

    async def _awrite(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._writing() as task:
            if not isinstance(self._wrapped, DurableStore):
                await AWAITED.blocking(task.check)
            return await getattr(self._wrapped, method)(*args, **kwargs)

    @contextmanager
    def _writing(self) -> Iterator[writer.Writer]:
        # A library may keep the store of its first run for all later ones, so the task that calls wins.
        task = writer.current() or self._task
        token = writer.writing.set(task)
        try:
            yield task
        finally:
            writer.writing.reset(token)


def _has_put(ops: list[Op]) -> bool:
    return any(isinstance(op, PutOp) for op in ops)

"""Reads the checkpointer that a graph used before Onceward, whether that is sync or async."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from onceward.errors import OncewardError
from onceward.graphs import event_loop
from onceward.graphs.opening import Opened
from onceward.stepping.prepared_graph import PreparedGraph
from onceward.util.bridge import AWAITED, INLINE, Bridge, finish
from onceward.util.text import describe

T = TypeVar("T")

_READ_SECONDS = 60
_THREADS = "SELECT DISTINCT thread_id FROM checkpoints"


class CheckpointerUnreadable(OncewardError):
    """The old database may hold the thread, so nothing may be done as if it did not.

    The request is not at fault, so a message that carried it comes again.
    """

    def __init__(self, graph: str, error: BaseException) -> None:
        super().__init__(
            f"cannot read the checkpointer of graph {graph!r} ({' '.join(describe(error).split())}). "
            "Mend it, or take it out of the graph if none of its threads is needed any more"
        )


class OldCheckpointer(BaseCheckpointSaver[Any]):
    """It has only the methods that read. Those that write raise, as they do in the base class."""

    def __init__(self, saver: BaseCheckpointSaver[Any], graph: str) -> None:
        self._saver, self._graph = saver, graph
        # The sync methods of LangGraph's async savers only hand over to the loop that made them.
        self._home: asyncio.AbstractEventLoop | None = getattr(saver, "loop", None)
        self._awaited = self._home is not None or type(saver).get_tuple is BaseCheckpointSaver.get_tuple

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        found: CheckpointTuple | None = self._call("get_tuple", config)
        return found

    def get_transcript(self, **arguments: Any) -> Any:
        return self._call("get_transcript", **arguments)

    def get_delta_channel_history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Any:
        return self._call("get_delta_channel_history", config=config, channels=channels)

    def at(self, thread_id: str, namespace: str = "", checkpoint_id: str = "") -> CheckpointTuple | None:
        """That checkpoint, or else the namespace's latest."""
        where = {"thread_id": thread_id, "checkpoint_ns": namespace}
        return self.get_tuple(
            {"configurable": where | ({"checkpoint_id": checkpoint_id} if checkpoint_id else {})}
        )

    def visit(self, thread_id: str | None, take: Callable[[CheckpointTuple], object]) -> None:
        """Pass on each checkpoint of a thread, or of all. `take` must not read: the saver holds its lock."""
        config: Any = None if thread_id is None else {"configurable": {"thread_id": thread_id}}

        async def each(bridge: Bridge) -> None:
            if self._awaited:
                async for found in self._saver.alist(config):
                    take(found)
            else:
                for found in self._saver.list(config):
                    take(found)

        self._run(each, seconds=None if thread_id is None else 10 * _READ_SECONDS)

    def thread_ids(self) -> Sequence[str]:
        """Listing decodes every checkpoint there is, so LangGraph's SQL savers are asked in SQL."""
        packages = {
            cls.__module__.removeprefix("langgraph.checkpoint.").split(".")[0]
            for cls in type(self._saver).mro()
        }
        if packages & {"sqlite", "postgres"}:
            self.at("")  # it makes its tables on first use
            return sorted(self._run(self._select_threads, seconds=None))
        found: set[str] = set()
        self.visit(None, lambda each: found.add(str(each.config["configurable"]["thread_id"])))
        return sorted(found)

    async def _select_threads(self, bridge: Bridge) -> Sequence[str]:
        saver: Any = self._saver

        async def select(connection: Any) -> Sequence[str]:
            rows = await bridge.settle((await bridge.settle(connection.execute(_THREADS))).fetchall())
            return [row["thread_id"] if isinstance(row, Mapping) else row[0] for row in rows]

        if not hasattr(saver.conn, "getconn"):  # it is one connection, not a pool
            return await select(saver.conn)
        connection = await bridge.settle(saver.conn.getconn())
        try:
            return await select(connection)
        finally:
            await bridge.settle(saver.conn.putconn(connection))

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        method = getattr(self._saver, "a" + name if self._awaited else name)
        return self._run(lambda bridge: bridge.settle(method(*args, **kwargs)))

    def _run(
        self, read: Callable[[Bridge], Coroutine[Any, Any, T]], seconds: float | None = _READ_SECONDS
    ) -> T:
        try:
            if not self._awaited:
                return finish(read(INLINE))
            future = (
                asyncio.run_coroutine_threadsafe(read(AWAITED), home)
                if (home := self._usable_home())
                else event_loop.start(read(AWAITED))
            )
            try:
                return future.result(seconds)
            finally:
                future.cancel()
        except Exception as error:
            raise CheckpointerUnreadable(self._graph, error) from error

    def _usable_home(self) -> asyncio.AbstractEventLoop | None:
        """The saver's own loop, unless that has stopped or this very call blocks it."""
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is self._home:
                return None
        return self._home if self._home and self._home.is_running() else None


@contextmanager
def old_checkpointers(prepared: PreparedGraph) -> Iterator[list[OldCheckpointer]]:
    """The one that langgraph.json names, and the one that the graph was compiled with."""
    with ExitStack() as stack:
        savers = []
        if path := prepared.graphs.checkpointer:
            try:
                named = prepared.graphs.variable(path)
                if not isinstance(named, BaseCheckpointSaver):
                    opened = Opened(named if callable(named) else lambda: named, "the checkpointer")
                    stack.callback(opened.close)
                    named = opened.value
                if not isinstance(named, BaseCheckpointSaver):
                    raise TypeError(f"{path} gives a {type(named).__name__}, not a checkpointer")
            except Exception as error:
                raise CheckpointerUnreadable(prepared.name, error) from error
            savers.append(named)
        if isinstance(own := prepared.graph.checkpointer, BaseCheckpointSaver) and own not in savers:
            savers.append(own)
        yield [OldCheckpointer(saver, prepared.name) for saver in savers]

"""The checkpointer that LangGraph sees during one invocation. It reads an image and writes to memory."""

import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    PendingWrite,
)

from onceward.errors import Unstorable
from onceward.state.codec import decode, encode
from onceward.state.frames import Snapshot
from onceward.state.snapshot import STATEFUL, SUBGRAPH, VALUE, WRITES, header_of, section
from onceward.stepping.task_tracking import whereabouts
from onceward.upstream import (
    ERROR,
    LATEST_VERSION,
    NS_END,
    NS_SEP,
    RESUME,
    DeltaSnapshot,
    TranscriptWrite,
    copy_checkpoint,
)
from onceward.util.text import describe

_COUNTERS = "counters_since_delta_snapshot"


@dataclass
class _Saved:
    checkpoint: Checkpoint
    metadata: CheckpointMetadata
    parent: str | None


@dataclass
class _Namespace:
    latest: str | None = None
    saved: dict[str, _Saved] = field(default_factory=dict)
    writes: dict[str, dict[tuple[str, int], tuple[str, str, Any]]] = field(default_factory=dict)
    task: str | None = None
    """The step's task that wrote to it in this invocation."""

    def pending(self, checkpoint_id: str) -> list[PendingWrite]:
        writes = self.writes.get(checkpoint_id, {})
        order = sorted(writes, key=lambda key: (writes[key][0], key))
        return [(key[0], *writes[key][1:]) for key in order]


def encode_writes(writes: Sequence[PendingWrite]) -> list[tuple[str, str, bytes]]:
    encoded = []
    for task, channel, value in writes:
        try:
            encoded.append((task, channel, encode(value, name=channel)))
        except Unstorable:
            if channel != ERROR:
                raise
            encoded.append((task, channel, encode(RuntimeError(describe(value)), name=channel)))
    return encoded


def decode_writes(writes: Sequence[tuple[str, str, bytes]]) -> list[PendingWrite]:
    return [(task, channel, decode(data, name=channel)) for task, channel, data in writes]


def _name(namespace: str) -> str:
    # Only a subgraph compiled with checkpointer=True has no task id in its namespace.
    return (SUBGRAPH if NS_END in namespace else STATEFUL) + namespace


class StepCheckpointer(BaseCheckpointSaver[int]):
    def __init__(self, snapshot: Snapshot, *, with_writes: bool = False) -> None:
        self.snapshot = snapshot
        self._with_writes = with_writes
        self._spaces: dict[str, _Namespace] = {}
        self._lock = threading.RLock()

    def with_allowlist(self, *_: Any, **__: Any) -> "StepCheckpointer":
        return self  # LangGraph's serializer is not in use

    def keep(self, finished: Collection[str], suspended: Collection[str]) -> dict[str, bytes]:
        """The subgraph state to store. A failed task's is dropped: its retry would pass a breakpoint."""
        with self._lock:
            return {
                _name(namespace): self._encode(namespace, space)
                for namespace, space in self._spaces.items()
                if namespace
                and (space.task in suspended or (space.task in finished and NS_END not in namespace))
            }

    def paused(self) -> set[str]:
        """The namespaces of the step's tasks that have a subgraph stored."""
        stored = (name.removeprefix(SUBGRAPH) for name in self.snapshot if name.startswith(SUBGRAPH))
        return {namespace.partition(NS_SEP)[0] for namespace in stored}

    def reset(self, snapshot: Snapshot) -> None:
        self.snapshot, self._spaces = snapshot, {}

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        given = config["configurable"]
        namespace = given.get("checkpoint_ns", "")

        def at(checkpoint_id: str) -> RunnableConfig:
            where = {"thread_id": given.get("thread_id"), "checkpoint_ns": namespace}
            return {"configurable": {**where, "checkpoint_id": checkpoint_id}}

        with self._lock:
            space = self._space(namespace)
            wanted = given.get("checkpoint_id") or space.latest
            if wanted is None or (saved := space.saved.get(wanted)) is None:
                return None
            parent = at(saved.parent) if saved.parent else None
            checkpoint = copy_checkpoint(saved.checkpoint)
            return CheckpointTuple(
                at(wanted), checkpoint, saved.metadata.copy(), parent, space.pending(wanted)
            )

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        given = config["configurable"]
        with self._lock:
            space = self._touch(config)
            parent = space.saved.get(given.get("checkpoint_id") or "")
            values = checkpoint["channel_values"] = dict(checkpoint["channel_values"])
            for channel, value in values.items():
                if isinstance(value, DeltaSnapshot):
                    values[channel] = value.value
                elif isinstance(value, TranscriptWrite):
                    before = parent.checkpoint["channel_values"].get(channel, []) if parent else []
                    values[channel] = [*before[: value.base], *(entry.value for entry in value.entries)]
            space.saved[checkpoint["id"]] = _Saved(checkpoint, metadata, given.get("checkpoint_id"))
            space.latest = checkpoint["id"]
        where = {"thread_id": given.get("thread_id"), "checkpoint_ns": given.get("checkpoint_ns", "")}
        return {"configurable": {**where, "checkpoint_id": checkpoint["id"]}}

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        with self._lock:
            stored = self._touch(config).writes.setdefault(config["configurable"]["checkpoint_id"], {})
            for index, (channel, value) in enumerate(writes):
                key = task_id, WRITES_IDX_MAP.get(channel, index)
                if channel != RESUME and (key[1] < 0 or key not in stored):  # answers live with the run
                    stored[key] = task_path, channel, value

    def list(self, config: RunnableConfig | None, **_: Any) -> Iterator[CheckpointTuple]:
        while config and (found := self.get_tuple(config)):
            yield found
            config = found.parent_config

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def aput(self, *args: Any, **kwargs: Any) -> RunnableConfig:
        return self.put(*args, **kwargs)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.put_writes(config, writes, task_id, task_path)

    def _touch(self, config: RunnableConfig) -> _Namespace:
        space = self._space(config["configurable"].get("checkpoint_ns", ""))
        if position := whereabouts(config)[1]:
            space.task = position.task.name
        return space

    def _space(self, namespace: str) -> _Namespace:
        if namespace not in self._spaces:
            self._spaces[namespace] = self._decode(namespace) if namespace else self._root()
        return self._spaces[namespace]

    def _root(self) -> _Namespace:
        head = header_of(self.snapshot)
        if head is None:
            return _Namespace()
        checkpoint = Checkpoint(
            v=LATEST_VERSION,
            id=head.id,
            ts=head.ts,
            channel_values=section(self.snapshot, VALUE),
            channel_versions=head.versions,
            versions_seen=head.seen,
            updated_channels=head.updated,
        )
        metadata: Any = {"source": head.source, "step": head.step, "parents": {}}
        space = _Namespace(head.id, {head.id: _Saved(checkpoint, metadata, head.parent)})
        if self._with_writes:
            batches = section(self.snapshot, WRITES).values()
            space.writes[head.id] = _indexed([write for batch in batches for write in decode_writes(batch)])
        return space

    def _encode(self, namespace: str, space: _Namespace) -> bytes:
        """The latest checkpoint, and the ancestors that its delta channels are rebuilt from."""
        chain = []
        saved = space.saved.get(space.latest or "")
        unseeded = set(saved.metadata.get(_COUNTERS) or ()) if saved else set()  # type: ignore[call-overload]
        while saved:
            values = saved.checkpoint["channel_values"]
            checkpoint = {
                **saved.checkpoint,
                "channel_values": {k: encode(v, name=k) for k, v in values.items()},
            }
            writes = encode_writes(space.pending(saved.checkpoint["id"]))
            chain.append((checkpoint, saved.metadata, saved.parent, writes))
            unseeded -= values.keys()
            saved = space.saved.get(saved.parent or "") if unseeded else None
        return encode(chain[::-1], name=namespace)

    def _decode(self, namespace: str) -> _Namespace:
        space = _Namespace()
        data = self.snapshot.get(_name(namespace))
        for checkpoint, metadata, parent, writes in decode(data, name=namespace) if data else ():
            checkpoint["channel_values"] = {
                k: decode(v, name=k) for k, v in checkpoint["channel_values"].items()
            }
            space.latest = checkpoint["id"]
            space.saved[checkpoint["id"]] = _Saved(checkpoint, metadata, parent)
            space.writes[checkpoint["id"]] = _indexed(decode_writes(writes))
        return space


def _indexed(writes: Sequence[PendingWrite]) -> dict[tuple[str, int], tuple[str, str, Any]]:
    """Stored writes keep their order through a made-up path."""
    return {
        (task, WRITES_IDX_MAP.get(channel, index)): (f"{index:09d}", channel, value)
        for index, (task, channel, value) in enumerate(writes)
    }

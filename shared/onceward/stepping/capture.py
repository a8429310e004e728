"""Turns LangGraph's live channels into an image."""

from collections.abc import Iterable, Mapping
from typing import Any

from langgraph.channels import BaseChannel, DeltaChannel, UntrackedValue
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata

from onceward.state.codec import encode
from onceward.state.frames import Snapshot
from onceward.state.snapshot import HEADER, SHOWN, SUBGRAPH, UNTRACKED, VALUE, WRITES, Header
from onceward.upstream import MISSING

Channels = Mapping[str, BaseChannel[Any, Any, Any]]

_OF_ONE_STEP = (SHOWN, WRITES, SUBGRAPH)
# These expect a saver to rebuild them from history. The log stores only what changed anyway, so it
# takes their whole values, and no load depends on old checkpoints.
_REBUILT = {DeltaChannel, TranscriptChannel}


def header(
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
    parent: str | None,
    output: str | Iterable[str],
    run: int,
    ran: Iterable[str],
) -> Header:
    return Header(
        checkpoint["id"],
        checkpoint["ts"],
        parent,
        metadata["source"],
        metadata["step"],
        checkpoint["channel_versions"],
        checkpoint["versions_seen"],
        checkpoint.get("updated_channels"),
        output if isinstance(output, str) else list(output),
        run,
        list(dict.fromkeys(ran)),
    )


def capture(previous: Snapshot, head: Header, channels: Channels) -> dict[str, bytes | None]:
    """Every value is encoded again, since a node may have changed one in place."""
    changes: dict[str, bytes | None] = {
        name: None
        for name in previous
        # A key that the deployed graph lacks stays, for the deploy that brings it back.
        if name.startswith(_OF_ONE_STEP)
        or (name.startswith((VALUE, UNTRACKED)) and (name[2:] in channels or ":" in name[2:]))
    }
    changes[HEADER] = head.encode()
    output = {head.output} if isinstance(head.output, str) else set(head.output)
    for name, channel in channels.items():
        if name not in head.versions and name not in output:
            continue
        bases = type(channel).__mro__  # isinstance is slow on these abstract classes
        if UntrackedValue in bases:
            if channel.is_available():
                changes[UNTRACKED + name] = encode(channel.get(), name=name)
            continue
        value = MISSING
        if name in head.versions:
            value = channel.checkpoint() if _REBUILT.isdisjoint(bases) else channel.get()
        if value is not MISSING:
            changes[VALUE + name] = encode(value, name=name)
        if name in output and (channel.get() if channel.is_available() else MISSING) is not value:
            changes.update(shown(channels, [name]))
    return changes


def shown(channels: Channels, names: Iterable[str]) -> dict[str, bytes]:
    return {
        SHOWN + name: encode(channels[name].get(), name=name) if channels[name].is_available() else b""
        for name in names
    }

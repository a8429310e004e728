"""Adds a checkpoint to its line, in one commit."""

from collections.abc import Mapping
from typing import Any

from langgraph.checkpoint.base import ChannelVersions, Checkpoint
from msgspec.structs import replace

from onceward.errors import Unstorable
from onceward.saver import transcripts
from onceward.saver.lines import Lines, Tip, again_if_moved
from onceward.saver.rows import (
    CHECKPOINT,
    INHERITED,
    MARK,
    VALUE,
    CheckpointRow,
    FrameRange,
    Line,
    LineHead,
)
from onceward.state import codec
from onceward.state.frames import MAX_STATE_BYTES, Snapshot, size
from onceward.storage.envelope import pack, unpack
from onceward.storage.layout import SAVER_THREADS_LANE, saver_run_lane
from onceward.storage.ports import Conflict, Insert, Mutation, Put, Row, Swap, new_version
from onceward.upstream import TranscriptRef, TranscriptWrite


def refuse_large(values: Mapping[str, bytes]) -> None:
    if (total := size(values)) > MAX_STATE_BYTES:
        largest = sorted(values, key=lambda name: -len(values[name]))[:3]
        names = ", ".join(f"{name.removeprefix(VALUE)!r} ({len(values[name]):,} bytes)" for name in largest)
        raise Unstorable(
            f"state of {total:,} bytes is over the limit of {MAX_STATE_BYTES:,}; largest: {names}"
        )


def put(
    lines: Lines,
    line: Line,
    parent: str | None,
    checkpoint: Checkpoint,
    metadata: Mapping[str, Any],
    changed: ChannelVersions,
) -> None:
    # A line's first checkpoint has no parent, so that is worth trying without a read.
    tip = lines.recall(line) or (again_if_moved(lambda: lines.latest(line))[0] if parent else Tip())
    values = dict(checkpoint["channel_values"])
    appends: list[Mutation] = []
    for channel, value in values.items():
        if isinstance(value, TranscriptWrite):
            appends += transcripts.mutations(line, channel, value)
            values[channel] = TranscriptRef(value.transcript_id, value.head)
    snapshot, inherits = _image(lines, line, tip, parent, checkpoint, values, changed)
    refuse_large(snapshot)
    entry = CheckpointRow(
        FrameRange(checkpoint["id"], 0, 0, 0),
        parent,
        codec.encode(metadata, name="metadata"),
        size(snapshot),
        [name.removeprefix(VALUE) for name in snapshot if name.startswith(VALUE)],
        {channel: (ref[0], ref[1]) for channel, ref in values.items() if isinstance(ref, TranscriptRef)},
        saver_run_lane(metadata["run_id"]) if metadata.get("run_id") else None,
        inherits,
    )
    token, where = new_version(), line.location(checkpoint["id"])
    existing: Row | None = None
    while True:
        try:
            return _commit(lines, line, tip, entry, snapshot, token, existing, [] if existing else appends)
        except Conflict:
            existing = lines.read(where).get(where.start)
        if existing and existing.version == token:
            return None  # the reply to an earlier try was lost
        if not existing:
            transcripts.refuse_rivals(lines.store, appends)
        tip = again_if_moved(lambda: lines.latest(line))[0]


def _image(
    lines: Lines,
    line: Line,
    tip: Tip,
    parent: str | None,
    checkpoint: Checkpoint,
    values: dict[str, Any],
    changed: ChannelVersions,
) -> tuple[Snapshot, bool]:
    """A channel whose version is its parent's keeps the parent's bytes, as in LangGraph's own savers."""
    before: Snapshot = {}
    snapshot = {CHECKPOINT: codec.encode({**checkpoint, "channel_values": None}, name="checkpoint")}
    inherits = False
    if tip.entry and tip.entry.location.id == parent:
        before = tip.log.snapshot
    elif parent and (saved := lines.get(line, parent)):
        before = saved.snapshot
    elif parent:
        # LangGraph copies a checkpoint by making a sibling, whose parent may have been pruned.
        siblings = (entry for entry in lines.entries(line) if entry.inherits and entry.parent == parent)
        if sibling := next(lines.load(line, siblings), None):
            snapshot |= {name: data for name, data in sibling.snapshot.items() if name.startswith(INHERITED)}
            inherits = True
    versions = checkpoint["channel_versions"]
    was = codec.decode(before[CHECKPOINT], name="checkpoint")["channel_versions"] if before else {}
    for channel in {**versions, **values}:
        name = VALUE + channel
        same = channel not in changed and channel in was and was[channel] == versions.get(channel)
        if same and name in before and not isinstance(values.get(channel), TranscriptRef):
            snapshot[name] = before[name]
        elif channel in values:
            snapshot[name] = codec.encode(values[channel], name=channel)
    return snapshot, inherits


def _commit(
    lines: Lines,
    line: Line,
    tip: Tip,
    entry: CheckpointRow,
    snapshot: Snapshot,
    token: int,
    existing: Row | None,
    appends: list[Mutation],
) -> None:
    log, frame = tip.extended(line, snapshot)
    # Putting a checkpoint again replaces it where it stands, and does not make it the latest.
    order = unpack(existing.value, FrameRange).order if existing else log.last
    location = FrameRange(entry.location.id, order, log.first, log.last)
    latest = tip.head.latest if existing and tip.head and tip.head.latest.id != location.id else location
    entry, head = replace(entry, location=location), LineHead(latest, log.first, log.last)
    where = Row(line.part, line.location(location.id).start, pack(location), token)
    guard = tip.moved_to(line, head)
    mutations: list[Mutation] = [
        guard,
        Swap(where, existing.version) if existing else Insert(where),
        frame,
        Put(line.entry_row(entry)),
        *appends,
    ]
    if not tip.head:
        mutations.append(Put(Row(line.part, MARK, pack(None), lane=SAVER_THREADS_LANE)))
    lines.commit(mutations)
    lines.remember(line, Tip(guard.row.version, head, log, entry if latest is location else None))

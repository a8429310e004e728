"""Changes values in the middle of a step, and leaves its routing and its finished work as they are.

The root graph's values change at once, in the checkpoint that the step began from. That keeps its id, from
which the ids of tasks and questions derive. The correction is also kept until the step ends, so that each
subgraph that was part way can take it in when it goes on.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from langgraph.channels import BinaryOperatorAggregate, DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.base import Checkpoint
from langgraph.constants import START
from langgraph.types import Overwrite
from pydantic import BaseModel

from onceward.errors import Refused
from onceward.stepping.call_numbers import call_fingerprint
from onceward.stepping.capture import Channels
from onceward.stepping.routing import Writes
from onceward.upstream import INTERRUPT, ensure_message_ids

WHOLE_STATE = "__root__"  # LangGraph's one channel for a state that has no keys


def has_reducer(channel: object) -> bool:
    return isinstance(channel, BinaryOperatorAggregate | DeltaChannel | TranscriptChannel)


def overwrites(value: Any) -> bool:
    return isinstance(value, Overwrite) or (isinstance(value, dict) and value.keys() == {"__overwrite__"})


def by_key(values: Any) -> dict[str, Any]:
    if isinstance(values, Mapping):
        return dict(values)
    if isinstance(values, BaseModel):
        return {name: getattr(values, name) for name in values.model_fields_set}
    if dataclasses.is_dataclass(values):
        return {field.name: getattr(values, field.name) for field in dataclasses.fields(values)}
    return {} if values is None else {WHOLE_STATE: values}


def as_writes(values: Any, channels: Channels) -> Writes:
    whole = WHOLE_STATE in channels and values is not None
    writes = [(WHOLE_STATE, values)] if whole else list(by_key(values).items())
    ensure_message_ids(channels, writes)
    return writes


def mark_of(channels: Channels, key: str) -> bytes:
    return call_fingerprint(channels[key].get()) if channels[key].is_available() else b"unset"


def write(checkpoint: Checkpoint, channels: Channels, writes: Writes) -> dict[str, bytes]:
    """Returns the old fingerprints of the keys that changed. No node is triggered."""
    was = {key: mark_of(channels, key) for key, _ in writes}
    versions, start = checkpoint["channel_versions"], channels.get(START)
    for key, value in writes:
        bare = overwrites(value) and not (has_reducer(channels[key]) and channels[key].is_available())
        whole = value.value if isinstance(value, Overwrite) else value["__overwrite__"] if bare else value
        channels[key].update([whole if bare else value])
        if key not in versions:  # only a channel that has a version is stored
            versions[key] = max(versions.values())
            checkpoint["versions_seen"].setdefault(INTERRUPT, {})[key] = versions[key]
        # The entry router failed, so the input has yet to be applied, and would undo the correction.
        pending = start and start.is_available() and (overwrites(value) or not has_reducer(channels[key]))
        if start and pending and key in (given := by_key(start.get())):
            start.update([{name: it for name, it in given.items() if name != key}])
            was[key] = b"in the input"
    return {key: mark for key, mark in was.items() if mark != mark_of(channels, key)}


def require_lasting(
    channels: Channels, keys: Collection[str], finished: Iterable[tuple[str, Writes]]
) -> None:
    """The writes of the step's finished tasks are applied when it ends, so after the correction."""
    for node, writes in finished:
        for key, value in writes:
            if key in keys and (overwrites(value) or not has_reducer(channels[key])):
                raise Refused(
                    f"node {node} has finished in this step and set {key!r}, which would undo the correction"
                )

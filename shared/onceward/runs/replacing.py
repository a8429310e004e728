"""Lets an update replace a stored value that its class, changed by a deploy, now refuses.

LangGraph reads every channel before it applies an update, so one such value would block the very update
that mends it. The value is therefore taken out first.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from langgraph.channels import BinaryOperatorAggregate, DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.types import Overwrite
from pydantic import BaseModel

from onceward.errors import OncewardError, Refused
from onceward.runs.views import values_in
from onceward.state.codec import decode, encode
from onceward.state.frames import Snapshot
from onceward.state.progress import TaskRecord, record_name
from onceward.state.snapshot import VALUE, WRITES
from onceward.stepping.checkpointer import decode_writes
from onceward.stepping.progress import StepProgress

_WHOLE_STATE = "__root__"  # LangGraph's one channel for a state that has no keys
_WITH_A_REDUCER = (BinaryOperatorAggregate, DeltaChannel, TranscriptChannel)


def without_refused(snapshot: Snapshot, channels: Mapping[str, object], values: Any) -> Snapshot:
    """The snapshot without the refused values. `values` must replace them all, so none is lost unasked.

    Call it inside `reading_for` the graph.
    """
    refused = _refused(snapshot)
    # The rest of what is refused is work that the update routes afresh: a pending `Send`, or the writes of a
    # finished task. That task runs again, and meets its effects in the journal.
    keys, given = [key for key in values_in(snapshot) if VALUE + key in refused], _by_key(values)
    if left := [key for key in keys if key not in given]:
        raise Refused(
            f"the update must also replace {', '.join(map(repr, left))}: {refused[VALUE + left[0]]}"
        )
    for key in keys:
        # An ordinary update would mean "add this", and yet all that came before would be gone.
        if isinstance(channels.get(key), _WITH_A_REDUCER) and not _overwrites(given[key]):
            raise Refused(
                f"{key!r} has a reducer, so give its whole new value as Overwrite(value), or in JSON as "
                f'{{"__overwrite__": value}}: {refused[VALUE + key]}'
            )
    kept = {name: data for name, data in snapshot.items() if name not in refused}
    # An empty channel of this kind would take the `Overwrite` itself for its first value.
    aggregates = [key for key in keys if isinstance(channels.get(key), BinaryOperatorAggregate)]
    return kept | {VALUE + key: encode(None, name=key) for key in aggregates}


def _refused(snapshot: Snapshot) -> dict[str, OncewardError]:
    """Of what LangGraph's update reads, the entries that cannot be decoded, each with the reason."""
    progress = StepProgress(snapshot)
    tasks = {record_name(it.path): it for it in progress.records.values() if isinstance(it, TaskRecord)}
    refused = {}
    for name, data in snapshot.items():
        try:
            if name.startswith(VALUE):
                decode(data, name=name.removeprefix(VALUE))
            elif name.startswith(WRITES):
                decode_writes(decode(data, name="a task's writes"))
            elif name in tasks:
                progress.writes(tasks[name])
        except OncewardError as error:
            refused[name] = error
    return refused


def _overwrites(value: Any) -> bool:
    return isinstance(value, Overwrite) or (isinstance(value, dict) and value.keys() == {"__overwrite__"})


def _by_key(values: Any) -> Mapping[str, Any]:
    named: Mapping[str, Any] = {}
    if isinstance(values, Mapping):
        named = values
    elif isinstance(values, BaseModel):
        named = {name: getattr(values, name) for name in values.model_fields_set}
    elif dataclasses.is_dataclass(values):
        named = {field.name: getattr(values, field.name) for field in dataclasses.fields(values)}
    return {} if values is None else {_WHOLE_STATE: values, **named}

"""Lets an update replace a stored value that its class, changed by a deploy, now refuses.

LangGraph reads every channel before it applies an update, so one such value would block the very update
that mends it. The value is therefore taken out first.
"""

from collections.abc import Mapping
from typing import Any

from langgraph.channels import BinaryOperatorAggregate

from onceward.errors import OncewardError, Refused
from onceward.runs.views import values_in
from onceward.state.codec import decode, encode
from onceward.state.frames import Snapshot
from onceward.state.progress import TaskRecord, record_name
from onceward.state.snapshot import VALUE, WRITES
from onceward.stepping.checkpointer import decode_writes
from onceward.stepping.corrections import WHOLE_STATE, by_key, has_reducer, overwrites
from onceward.stepping.progress import StepProgress


def without_refused(snapshot: Snapshot, channels: Mapping[str, object], values: Any) -> Snapshot:
    """The snapshot without the refused values. `values` must replace them all, so none is lost unasked.

    Call it inside `reading_for` the graph.
    """
    refused = _refused(snapshot)
    # The rest of what is refused is work that can be done afresh: a pending `Send`, or the writes of a
    # finished task. That task runs again, and meets its effects in the journal.
    keys, given = [key for key in values_in(snapshot) if VALUE + key in refused], by_key(values)
    if values is not None:
        given[WHOLE_STATE] = values
    if left := [key for key in keys if key not in given]:
        raise Refused(
            f"the update must also replace {', '.join(map(repr, left))}: {refused[VALUE + left[0]]}"
        )
    for key in keys:
        # An ordinary update would mean "add this", and yet all that came before would be gone.
        if has_reducer(channels.get(key)) and not overwrites(given[key]):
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

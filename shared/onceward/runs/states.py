"""A thread's states as LangGraph's `StateSnapshot`s. Unlike the other queries, these need the graph."""

from langgraph.types import StateSnapshot

from onceward.errors import Refused
from onceward.runs import history
from onceward.runs.thread import Thread
from onceward.stepping.history import state_snapshot
from onceward.stepping.prepared_graph import PreparedGraphs


def state(thread: Thread, graphs: PreparedGraphs, checkpoint_id: str | None) -> StateSnapshot:
    prepared = graphs(thread.head.run.graph)
    questions = () if checkpoint_id else thread.head.run.questions
    return state_snapshot(prepared, thread.id, history.snapshot_at(thread, checkpoint_id), questions)


def past(thread: Thread, graphs: PreparedGraphs, limit: int | None, before: object) -> list[StateSnapshot]:
    if limit is not None and (type(limit) is not int or limit < 0):
        raise Refused("limit must be a whole number, at least 0")
    prepared = graphs(thread.head.run.graph)
    snapshots = history.checkpoints(thread, limit=limit, before=_checkpoint_id(before))
    return [state_snapshot(prepared, thread.id, snapshot) for snapshot in snapshots]


def _checkpoint_id(before: object) -> str | None:
    """LangGraph's own `before` is a config, so that is taken too."""
    match before.config if isinstance(before, StateSnapshot) else before:
        case None:
            return None
        case str(found) | {"configurable": {"checkpoint_id": str(found)}}:
            return found
    raise Refused("before must be a checkpoint's id, its config or its StateSnapshot")

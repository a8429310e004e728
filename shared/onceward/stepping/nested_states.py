"""Gives the subgraphs' states in a `StateSnapshot` what a checkpoint of ours does not hold.

Questions live with the run, and a subgraph's parents are the graphs that it is found inside.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import Interrupt, PregelTask, StateSnapshot

from onceward.state.frames import Snapshot
from onceward.state.progress import SubgraphRecord, records
from onceward.stepping.adopted_pause import AdoptedPause
from onceward.upstream import CONF, CONFIG_KEY_CHECKPOINT_MAP, patch_configurable

_Asked = Mapping[str, tuple[Interrupt[Any], ...]]


def with_nested_states(
    root: StateSnapshot, snapshot: Snapshot, pending: Sequence[Interrupt[Any]]
) -> StateSnapshot:
    ids = dict(adopted.asked) if pending and (adopted := AdoptedPause.of(snapshot)) else {}
    for record in records(snapshot) if pending else ():
        ids |= record.asked if isinstance(record, SubgraphRecord) else {}
    by_id = {each.id: each for each in pending}
    asked = {task: tuple(by_id[each] for each in some if each in by_id) for task, some in ids.items()}
    parents = _with_own({}, root.config)
    return root._replace(tasks=tuple(_completed(task, parents, asked) for task in root.tasks))


def _completed(task: PregelTask, parents: dict[str, str], asked: _Asked) -> PregelTask:
    state = task.state
    if not isinstance(state, StateSnapshot) or state.metadata is None:  # no subgraph, or it has not started
        return task
    around = _with_own(parents, state.config)
    tasks = tuple(
        _completed(each, around, asked)._replace(interrupts=asked.get(each.id, ())) for each in state.tasks
    )
    state = state._replace(
        config=_mapped(state.config, parents),
        parent_config=state.parent_config and _mapped(state.parent_config, parents),
        metadata={**state.metadata, "parents": parents},
        tasks=tasks,
        interrupts=tuple(question for each in tasks for question in each.interrupts),
    )
    return task._replace(state=state)


def _with_own(parents: dict[str, str], config: RunnableConfig) -> dict[str, str]:
    given = config[CONF]
    return {**parents, given.get("checkpoint_ns", ""): given.get("checkpoint_id", "")}


def _mapped(config: RunnableConfig, parents: dict[str, str]) -> RunnableConfig:
    return patch_configurable(config, {CONFIG_KEY_CHECKPOINT_MAP: _with_own(parents, config)})

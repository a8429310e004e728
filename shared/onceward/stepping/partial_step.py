"""Decides, once a step's tasks have come to rest, whether the step is over, and what to keep if it is not."""

from typing import Any

from langgraph.checkpoint.base import PendingWrite
from langgraph.errors import GraphInterrupt

from onceward.effects.position import Blocked, in_doubt
from onceward.errors import LeaseLost, Postponed, is_final
from onceward.state.codec import encode
from onceward.state.snapshot import WRITES
from onceward.stepping.capture import shown
from onceward.stepping.checkpointer import StepCheckpointer, encode_writes
from onceward.stepping.contract import StepOwner, Suspended, UnfinishedStep
from onceward.stepping.task_tracking import StepTasks
from onceward.upstream import ERROR, ERROR_SOURCE_NODE, INTERRUPT, RESUME, apply_writes, increment


def unfinished(
    step: StepTasks, loop: Any, checkpointer: StepCheckpointer, owner: StepOwner, idle: Suspended
) -> UnfinishedStep | None:
    result = UnfinishedStep(suspended=dict(idle), rejected=step.questions.rejected)
    paused = [name for name, ending in step.ended.items() if _sort(result, step, owner, name, ending)]
    if not (any(step.ended.values()) or idle or owner.batch is not None):
        if doubts := step.journal.doubts():
            return UnfinishedStep(error=in_doubt(doubts[0], "its node ended without settling it"))
        return None
    finished = {name for name, ending in step.ended.items() if ending is None}
    writes = _finished_writes(step, loop)
    changes: dict[str, bytes | None] = {**checkpointer.keep(finished, paused)}
    if owner.batch is None:  # these writes include those of any batches
        changes |= {name: None for name in owner.snapshot if name.startswith(WRITES)}
    changes[f"{WRITES}{owner.batch}"] = encode(encode_writes(writes), name="pending writes")
    if owner.batch is None and not result.error and writes:
        changes |= _preview(loop, {task for task, _, _ in writes})
    step.journal.close(path for path, in_root in step.finished if in_root or path[0] in paused)
    result.changes = changes
    return result


def _sort(
    result: UnfinishedStep, step: StepTasks, owner: StepOwner, name: str, ending: BaseException | None
) -> bool:
    """Enter how a task ended. Returns whether it stopped at a point that it can go on from."""
    task = step.tasks[name]
    if ending is None:
        return False
    if isinstance(ending, LeaseLost):
        raise ending
    if isinstance(ending, GraphInterrupt):
        result.suspended[name] = None
        result.questions += step.questions.pending(name, ending, owner.journal.backend.clock.now())
        return True
    if isinstance(ending, Postponed):
        if not result.postponed or (ending.patience and not result.postponed.patience):
            result.postponed = ending
        if not task.blocked:
            result.suspended[name] = None if name in step.at_breakpoint else ending.until
            return True
        result.wake_at = min(result.wake_at or ending.until, ending.until)
    elif not result.rejected:
        error = ending.error if isinstance(ending, Blocked) else ending
        if result.error is None or (is_final(error) and not is_final(result.error)):
            result.error, result.node = error, task.node
    if name in owner.suspended:  # it goes on from its last pause, not from the top
        result.suspended[name] = ending.until if isinstance(ending, Postponed) else 0
    return False


def _finished_writes(step: StepTasks, loop: Any) -> list[PendingWrite]:
    writes: list[PendingWrite] = []
    for task in list(loop.tasks.values()):
        channels = {channel for channel, _ in task.writes}
        earlier = task.id not in step.visited
        if ERROR in channels and (earlier or task.id in step.handled):
            error = next(value for channel, value in task.writes if channel == ERROR)
            writes += [(task.id, ERROR, error), (task.id, ERROR_SOURCE_NODE, task.name)]
        elif earlier or task.id in step.returned:
            writes += [(task.id, *write) for write in task.writes if write[0] not in (INTERRUPT, RESUME)]
    # The results of `@task` calls that this invocation did not come by
    return writes + [write for write in loop.checkpoint_pending_writes if write[0] not in loop.tasks]


def _preview(loop: Any, finished: set[str]) -> dict[str, bytes]:
    """A paused run's values include the writes of the tasks that finished, as they do after `invoke`."""
    tasks = [task for task in loop.tasks.values() if task.id in finished]
    updated = apply_writes(loop.checkpoint, loop.channels, tasks, increment, loop.trigger_to_nodes)
    output = [loop.output_keys] if isinstance(loop.output_keys, str) else loop.output_keys
    return shown(loop.channels, updated.intersection(output))

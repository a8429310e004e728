"""Drives LangGraph's own loop for one step, or for as many as its host wants."""

import math
import weakref
from collections.abc import Sequence
from contextvars import copy_context
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import START
from langgraph.errors import EmptyInputError, GraphInterrupt, InvalidUpdateError
from langgraph.types import PregelExecutableTask

from onceward.effects.position import here
from onceward.errors import Fatal
from onceward.state.codec import decode
from onceward.state.frames import Changes, Snapshot
from onceward.state.snapshot import OPTIONS, SUBGRAPH, UNTRACKED, WRITES, Header, header_of, section
from onceward.stepping import partial_step
from onceward.stepping.capture import capture, header
from onceward.stepping.checkpointer import StepCheckpointer, decode_writes
from onceward.stepping.contract import Cursor, FinishedStep, StepOwner, UnfinishedStep
from onceward.stepping.interrupts import StepInterrupts
from onceward.stepping.loops import ASYNC, SYNC, asks_for_async
from onceward.stepping.missing_nodes import MissingNode, require_nodes
from onceward.stepping.prepared_graph import PreparedGraph
from onceward.stepping.task_tracking import StepTasks, Stopped, is_handler, stepping, task_name
from onceward.upstream import CONF, CONFIG_KEY_CHECKPOINT_NS, CONFIG_KEY_RESUMING, INTERRUPT, PregelRunner
from onceward.util.text import describe

_MOST_BATCHES = 64  # each invocation prepares every task, so more batches would cost quadratic time


class RecursionLimit(Fatal):
    kind = "recursion_limit"


def run_steps(
    prepared: PreparedGraph, owner: StepOwner, start: tuple[bytes, bytes] | None
) -> UnfinishedStep | None:
    """Returns None if the last step was committed. `start` is a new run's encoded input and options."""
    stepper, owner.loaded_loop = owner.loaded_loop, None
    if isinstance(stepper, _Stepper) and not start and stepper.stands_at(owner):
        stepper.owner, stepper.start = owner, None
    else:
        stepper = _Stepper(prepared, owner, start)
    context = copy_context()
    for inherited in (var_child_runnable_config, here, stepping):  # the caller may be inside a graph itself
        context.run(inherited.set, None)
    unfinished = context.run(stepper.driver.run, stepper.run())
    if unfinished and unfinished.error and stepper.driver is SYNC:
        unfinished.needs_async = asks_for_async(unfinished.error)
    if stepper.ready_at and not unfinished:
        owner.loaded_loop = stepper
        del stepper.owner
    return unfinished


class _Stepper:
    def __init__(self, prepared: PreparedGraph, owner: StepOwner, start: tuple[bytes, bytes] | None) -> None:
        self.prepared, self.graph, self.owner, self.start = prepared, prepared.graph, owner, start
        self.driver = ASYNC if prepared.is_async or owner.cursor.is_async else SYNC
        self.settle = self.driver.bridge.settle
        self.checkpointer = StepCheckpointer(owner.snapshot)
        self.head = header_of(owner.snapshot)
        self.parent = self.head.id if self.head else None
        self.loop: Any = None
        self.manager: Any = None
        self.ready_at: tuple[Snapshot, Cursor] | None = None
        """Set if the loop has the tasks of the step after this committed state ready."""

    def stands_at(self, owner: StepOwner) -> bool:
        return bool(self.ready_at and self.ready_at[0] is owner.snapshot and self.ready_at[1] == owner.cursor)

    async def run(self) -> UnfinishedStep | None:
        unfinished: UnfinishedStep | None
        try:
            unfinished = await (self._go_on() if self.ready_at else self._begin())
        except (EmptyInputError, InvalidUpdateError) as error:
            unfinished = UnfinishedStep(
                error=Fatal(describe(error), cause=type(error).__name__), suspended=self.owner.suspended
            )
        except Exception as error:
            unfinished = UnfinishedStep(error=error, suspended=self.owner.suspended)
        finally:
            if self.loop is not None:  # waits for any task that is still running
                await self.settle(getattr(self.loop, self.driver.exit)(Stopped, Stopped(), None))
        if self.manager is not None:
            ending = (
                self.manager.on_chain_error if unfinished and unfinished.error else self.manager.on_chain_end
            )
            await self.settle(ending(unfinished.error if unfinished and unfinished.error else {}))
        return unfinished

    async def _enter(self) -> None:
        graph, owner = self.graph, self.owner
        options = self.start[1] if self.start else owner.snapshot[OPTIONS]
        given = decode(self.start[0], name="the input") if self.start else None
        config = self.prepared.configure(owner.thread_id, *decode(options, name="the config and context"))
        callbacks = self.driver.callbacks(config)
        if callbacks.handlers:  # with none, each task is spared the cost of a child manager
            name = config.get("run_name", graph.get_name())
            self.manager = await self.settle(callbacks.on_chain_start(None, given, name=name))
        loop = self.loop = self.driver.loop(
            given,
            stream=None,
            config=config,
            store=self.prepared.store,
            cache=self.prepared.cache,
            checkpointer=None,
            nodes=graph.nodes,
            specs=graph.channels,
            output_keys=graph.output_channels,
            input_keys=graph.input_channels,
            stream_keys=graph.stream_channels_asis,
            interrupt_before=graph.interrupt_before_nodes,
            interrupt_after=graph.interrupt_after_nodes,
            manager=self.manager,
            durability="async",
            trigger_to_nodes=graph.trigger_to_nodes,
            migrate_checkpoint=graph._migrate_checkpoint,
            retry_policy=graph.retry_policy,
            cache_policy=graph.cache_policy,
        )
        # Set late, so that the loop reads from it and hands it to subgraphs, but saves nothing itself.
        loop.checkpointer = self.checkpointer
        await self.settle(getattr(loop, self.driver.enter)())
        self._make_runner()
        loop.config[CONF].pop(CONFIG_KEY_RESUMING, None)
        if owner.cursor.stop is not None:
            loop.stop = owner.cursor.stop
        same = self.head if self.head and loop.checkpoint["id"] == self.head.id else None
        if self.start:
            changes = self._amend(same) if same and given is not None else self._capture(())
            owner.save_later(self._finished(changes | {OPTIONS: options}, resumed=same is not None))
        if same:
            self._carry_on(same.seen.get(INTERRUPT))

    def _make_runner(self) -> None:
        loop, handler = self.loop, self.driver.schedule_handler
        self.runner = PregelRunner(
            submit=weakref.WeakMethod(loop.submit),
            put_writes=weakref.WeakMethod(loop.put_writes),
            node_error_handler_map=self.graph.node_error_handler_map,
            **{handler: getattr(loop, handler)},
        )

    def _amend(self, head: Header) -> dict[str, bytes | None]:
        """A `Command` as input changes the checkpoint that it finds, and keeps its unfinished step."""
        loop, owner = self.loop, self.owner
        loop.checkpoint_pending_writes.clear()
        loop.checkpoint["updated_channels"] = sorted(loop.updated_channels or ()) or None
        head = header(
            loop.checkpoint, loop.checkpoint_metadata, head.parent, head.output, owner.run_number, ()
        )
        changes = capture(owner.snapshot, head, loop.channels)
        return {name: data for name, data in changes.items() if not name.startswith((WRITES, SUBGRAPH))}

    def _carry_on(self, seen: dict[str, Any] | None) -> None:
        """Undo what LangGraph does on entry, which it takes for a person resuming."""
        loop, cursor = self.loop, self.owner.cursor
        values = loop.checkpoint["channel_values"]
        require_nodes({k: v for k, v in values.items() if ":" in k}, loop.specs, loop.nodes)
        if missing := [node for node in cursor.next if node not in loop.nodes]:
            raise MissingNode(missing[0])
        if not cursor.resumed:
            loop.checkpoint["versions_seen"][INTERRUPT] = seen or {}
        if cursor.stop is not None:
            for name, value in section(self.owner.snapshot, UNTRACKED).items():
                if name in loop.channels:
                    loop.channels[name].update([value])

    async def _go_on(self) -> UnfinishedStep | None:
        self.ready_at = None
        await self.driver.reopen(self.loop)
        self._make_runner()
        return await self._steps("more")

    async def _begin(self) -> UnfinishedStep | None:
        await self._enter()
        loop, owner = self.loop, self.owner
        status = self._prepare()
        if status == "more" and [task.name for task in loop.tasks.values()] == [START]:
            if unfinished := await self._run_tasks(step := self._new_step()):  # a router can run here
                return unfinished
            finished_step, status = self._finish_step(step, counts=False)
            if status == "more" and not (finished_step.batches or owner.suspended or owner.journal.used):
                owner.save_later(finished_step)
            elif not await self.driver.bridge.blocking(owner.commit, finished_step):
                return None
        elif status != "more" and status != "exhausted":
            await self.driver.bridge.blocking(owner.commit, self._finished({}, status))
            return None
        return await self._steps(status)

    async def _steps(self, status: str) -> UnfinishedStep | None:
        loop, owner = self.loop, self.owner
        while True:
            if status == "exhausted":
                limit = loop.config["recursion_limit"]
                raise RecursionLimit(
                    f"GraphRecursionError: the recursion limit of {limit} was reached. "
                    f"A retry allows {limit} more steps",
                    cause="recursion limit",
                )
            if unfinished := await self._run_tasks(step := self._new_step()):
                return unfinished
            finished_step, status = self._finish_step(step)
            go_on = await self.driver.bridge.blocking(owner.commit, finished_step)
            self.checkpointer.reset(owner.snapshot)
            if not go_on or status == "broken":
                if status == "more" and not finished_step.batches and self.manager is None:
                    self.ready_at = owner.snapshot, finished_step.cursor
                return None

    def _new_step(self) -> StepTasks:
        questions = StepInterrupts(self.loop.checkpoint["id"], self.owner.answers)
        return StepTasks(self.owner.journal, questions, self.runner.node_error_handler_map, self.prepared)

    def _prepare(self) -> str:
        try:
            if self.loop.tick():
                return "more"
        except GraphInterrupt:
            return "paused"
        return "done" if self.loop.status == "done" else "exhausted"

    async def _run_tasks(self, step: StepTasks) -> UnfinishedStep | None:
        loop, owner = self.loop, self.owner
        tasks = self._restore()
        for task in await self.settle(getattr(loop, self.driver.match_cached)()):
            loop.put_writes(task.id, task.writes, cached=True)
        now = owner.journal.backend.clock.now()
        idle = {name: until for name, until in owner.suspended.items() if until is None or until > now}
        ready = [task for task in tasks if not task.writes and task_name(task) not in idle]
        paused = self.checkpointer.paused()  # perhaps in a cancelled run, which this one continues
        for task in ready:
            # Only then may its subgraphs go on from where they were.
            if task_name(task) in owner.suspended or task.config[CONF][CONFIG_KEY_CHECKPOINT_NS] in paused:
                task.config[CONF][CONFIG_KEY_RESUMING] = True
        token = stepping.set(step)
        try:
            await self.driver.tick(loop, self.runner, ready, self.graph.step_timeout)
        except Stopped:
            pass
        except Exception as error:  # a handler's failure can surface as that of the node that it handled
            if not any(step.ended.values()):
                return UnfinishedStep(error=error, suspended=owner.suspended)
        finally:
            stepping.reset(token)
        lost = [task.name for task in ready if task_name(task) not in step.ended]
        if lost:  # a step with a task unaccounted for must never commit
            return UnfinishedStep(
                error=RuntimeError("the task was cancelled"), node=lost[0], suspended=owner.suspended
            )
        return partial_step.unfinished(step, loop, self.checkpointer, owner, idle)

    def _restore(self) -> list[PregelExecutableTask]:
        """This invocation's share of the tasks, with the writes of those that finished earlier."""
        loop, owner = self.loop, self.owner
        if owner.batch is not None:
            size = owner.cursor.batch_size
            loop.tasks = dict(list(loop.tasks.items())[owner.batch * size : (owner.batch + 1) * size])
        for name, data in owner.snapshot.items():
            if name.startswith(WRITES) and (owner.batch is None or name == f"{WRITES}{owner.batch}"):
                loop.checkpoint_pending_writes += decode_writes(decode(data, name="pending writes"))
        if loop.checkpoint_pending_writes:
            loop._reapply_writes_to_succeeded_nodes(loop.tasks)
            loop._resume_error_handlers_if_applicable()
            # LangGraph would run a handler that has finished again.
            loop._reapply_writes_to_succeeded_nodes({t.id: t for t in loop.tasks.values() if is_handler(t)})
        return list(loop.tasks.values())

    def _finish_step(self, step: StepTasks, *, counts: bool = True) -> tuple[FinishedStep, str]:
        loop = self.loop
        ran = [task.name for task in loop.tasks.values()]
        status = None
        try:
            loop.after_tick()
        except GraphInterrupt:
            status = "paused"
        changes = self._capture(ran) | self.checkpointer.keep(step.ended, ())
        try:
            status = status or self._prepare()
        except Exception:  # the next step's fault, which it will meet again
            status, loop.tasks = "broken", {}
        return self._finished(changes, status, ran if counts else ()), status

    def _capture(self, ran: Sequence[str]) -> dict[str, bytes | None]:
        loop = self.loop
        if loop.checkpoint["id"] == self.parent:
            return {}
        head = header(
            loop.checkpoint,
            loop.checkpoint_metadata,
            self.parent,
            loop.output_keys,
            self.owner.run_number,
            ran,
        )
        self.parent = head.id
        return capture(self.owner.snapshot, head, loop.channels)

    def _finished(
        self, changes: Changes, status: str = "more", ran: Sequence[str] = (), *, resumed: bool = False
    ) -> FinishedStep:
        tasks = getattr(self.loop, "tasks", {})
        names = list(dict.fromkeys(task.name for task in tasks.values()))
        cursor = Cursor(self.loop.stop, names, resumed, is_async=self.owner.cursor.is_async)
        finished_step = FinishedStep(
            changes, "paused" if status == "paused" else "done" if status == "done" else "more", cursor, ran
        )
        # A limit on concurrency could not be kept across workers.
        if len(tasks) > self.owner.batch_limit and not self.loop.config.get("max_concurrency"):
            cursor.batch_size = max(self.owner.batch_limit, math.ceil(len(tasks) / _MOST_BATCHES))
            finished_step.batches = math.ceil(len(tasks) / cursor.batch_size)
        return finished_step

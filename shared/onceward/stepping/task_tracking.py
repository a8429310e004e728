"""Follows every task of a step, at any depth, so that the code in it knows its place."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from langchain_core.callbacks import CallbackManager
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import PregelExecutableTask, PregelTask

from onceward.effects.journal import Journal
from onceward.effects.model import Path
from onceward.effects.position import Blocked, Position, RootTask, diverged, here
from onceward.errors import Halt, is_final
from onceward.stepping.interrupts import StepInterrupts
from onceward.upstream import CONF, CONFIG_KEY_CHECKPOINT_NS, CONFIG_KEY_SCRATCHPAD, NS_SEP, PULL, RunnableSeq
from onceward.util.bridge import AWAITED, INLINE, finish

if TYPE_CHECKING:
    from onceward.stepping.prepared_graph import PreparedGraph

OURS = "__onceward"
"""In the config of every graph that runs as part of ours; one with a thread of its own lacks it.

Inside a task it holds the step and the place, for a subgraph that a node runs in a bare thread.
"""
_UNOBSERVED = uuid4()


class Stopped(GraphBubbleUp):
    """Carries a halt or a failure past LangGraph's retry policies and error handlers."""


@dataclass
class StepTasks:
    """What the tasks of the step in hand have come to."""

    journal: Journal
    questions: StepInterrupts
    handlers: Mapping[str, str]
    prepared: "PreparedGraph"
    tasks: dict[str, RootTask] = field(default_factory=dict)
    ended: dict[str, BaseException | None] = field(default_factory=dict)
    """By task name: None if it finished."""
    visited: set[str] = field(default_factory=set)
    """The ids of the tasks that started, `@task` calls included."""
    returned: set[str] = field(default_factory=set)
    handled: set[str] = field(default_factory=set)
    """The ids of the tasks that failed and went to their error handlers."""
    finished: list[tuple[Path, bool]] = field(default_factory=list)
    """The places that finished, and whether the root graph holds the result."""
    at_breakpoint: set[str] = field(default_factory=set)


stepping: ContextVar[StepTasks | None] = ContextVar("onceward_step", default=None)


def whereabouts(config: RunnableConfig) -> tuple[StepTasks | None, Position | None]:
    carried = config[CONF].get(OURS)
    return carried if stepping.get() is None and isinstance(carried, tuple) else (stepping.get(), here.get())


def task_name(task: PregelExecutableTask | PregelTask) -> str:
    """The same for a task and its error handler, and in every replay of the step."""
    return f"{'node' if task.path[0] == PULL else 'send'} {task.path[1]}"


def is_call(task: PregelExecutableTask) -> bool:
    return task.path[-1] is True


def is_handler(task: PregelExecutableTask) -> bool:
    return task.path[-2] == "node_error_handler" and task.path[-1] is False


class TaskPosition(Position):
    """A place, with what it needs to number the subgraphs, `@task` calls and tool calls that it starts."""

    def __init__(
        self, task: RootTask, path: Path, parent: Position | None, first_subgraph: int | None = None
    ) -> None:
        super().__init__(task, path, parent)
        self.first_subgraph = first_subgraph
        self.attempt = 0
        self.tool_calls: dict[int, int] = {}
        # LangGraph's own numbers run on through a retry policy's attempts. Ours start again.
        self.ordinals: dict[tuple[str, int], int] = {}


def nearest(position: Position | None) -> TaskPosition:
    while not isinstance(position, TaskPosition):
        assert position is not None
        position = position.parent
    return position


@contextmanager
def inside(step: StepTasks, position: Position) -> Iterator[None]:
    """Run code at a place. Nothing that it returns or raises counts if it was halted."""
    token = stepping.set(step)
    try:
        with position.entered():
            position.check()
            try:
                yield
            except Exception as error:
                step.questions.leaving(position, error)
                if isinstance(error, GraphInterrupt) and not error.args[0]:
                    step.at_breakpoint.add(position.task.name)
                position.check()
                raise
            except BaseExceptionGroup:  # a task group wraps a halt
                position.check()
                raise
            position.check()
    except Halt as halt:
        position.mark(halt)
        raise Stopped from None
    finally:
        stepping.reset(token)


def _invoke_unobserved(runnable: Runnable[Any, Any], input: Any, config: RunnableConfig) -> Any:
    """A node and its writers in turn. With no callback listening, reporting them costs more than they do."""
    if type(runnable) is not RunnableSeq:
        return runnable.invoke(input, config)
    # Code in a node may still expect to be inside a run, as `dispatch_custom_event` does.
    config = {**config, "callbacks": CallbackManager([], parent_run_id=_UNOBSERVED)}
    config.pop("run_name", None)
    context, (node, *writers) = copy_context(), runnable.steps
    context.run(var_child_runnable_config.set, config)
    result = context.run(node.invoke, input, config)
    for writer in writers:
        result = writer.invoke(result, config)
    return result


class _Answers:
    """Stands in for a scratchpad's list of answers. It holds only the answer to the question being asked."""

    def __init__(self, questions: StepInterrupts) -> None:
        self._questions = questions

    def ask(self) -> int:
        self._questions.ask(nearest(here.get()))
        return 0

    def __len__(self) -> int:
        return len(self[:])

    def __getitem__(self, index: Any) -> Any:
        return self._questions.answer(nearest(here.get()))[index]


class TrackedTask:
    """One task through all its attempts. It stands in for the task's runnable."""

    def __init__(self, step: StepTasks, task: PregelExecutableTask, parent: Position | None) -> None:
        self._step, self._task, self._parent = step, task, parent
        self._ours = OURS in task.config[CONF]
        self._position: TaskPosition | None = None
        if self._parent:
            self._root, self._path = self._parent.task, (*self._parent.path, self._segment(self._parent))
        else:
            name = task_name(task)
            fresh = RootTask(name, task.name, step.journal, step.journal.backend.clock.now())
            self._root = step.tasks.setdefault(name, fresh)
            self._path = (name, "handler" if is_handler(task) else "")
        pad = task.config[CONF][CONFIG_KEY_SCRATCHPAD]
        self._counters = {"call": pad.call_counter, "subgraph": pad.subgraph_counter}
        # The runner numbers `@task` calls from this scratchpad, whichever attempt makes them.
        object.__setattr__(pad, "call_counter", lambda: self._number("call"))
        self._runnable = task.proc
        object.__setattr__(task, "proc", self)

    def _segment(self, parent: Position) -> str:
        task, task_position = self._task, nearest(parent)
        if is_call(task):
            return f"call {task_position.ordinals.get(('call', task.path[2]))} {task.name}"  # type: ignore[arg-type]
        where = task_name(task), task.name, is_handler(task)
        if not self._ours:
            return f"graph {where} {parent.nth(*where)}"
        graph = task.config[CONF][CONFIG_KEY_CHECKPOINT_NS].split(NS_SEP)[-2]
        ordinal = task_position.ordinals.get(("subgraph", int(graph) if graph.isdigit() else 0))
        return f"subgraph {ordinal} step {task.config['metadata']['langgraph_step']} {where}"

    def _number(self, kind: str) -> int:
        task_position = nearest(here.get() or self._position)
        ordinal = task_position.nth(kind)
        if kind == "subgraph" and task_position.first_subgraph is not None:
            number = task_position.first_subgraph + ordinal
        else:
            number = self._counters[kind]()
        task_position.ordinals[kind, number] = ordinal
        return int(number)

    @contextmanager
    def _attempt(self, config: RunnableConfig) -> Iterator[Position]:
        position = TaskPosition(self._root, self._path, self._parent)
        position.attempt = self._position.attempt + 1 if self._position else 0
        self._position = position
        if self._ours:
            config[CONF][OURS] = self._step, position
            pad, answers = config[CONF][CONFIG_KEY_SCRATCHPAD], _Answers(self._step.questions)
            object.__setattr__(pad, "subgraph_counter", lambda: self._number("subgraph"))
            object.__setattr__(pad, "interrupt_counter", answers.ask)
            object.__setattr__(pad, "resume", answers)
        try:
            with inside(self._step, position):
                yield position
        except Exception as error:
            if not isinstance(error, GraphBubbleUp):
                self._root.release(error, final=False)
            raise

    def invoke(self, input: Any, config: RunnableConfig) -> Any:
        with self._attempt(config) as position:
            try:
                if self._parent is None and config.get("callbacks") is None:
                    return _invoke_unobserved(self._runnable, input, config)
                return self._runnable.invoke(input, config)
            finally:
                finish(position.drain(INLINE))

    async def ainvoke(self, input: Any, config: RunnableConfig) -> Any:
        with self._attempt(config) as position:
            try:
                return await self._runnable.ainvoke(input, config)
            except Exception as error:
                # Its subgraph will cancel the nodes beside it, which would leave their sends in doubt.
                if self._parent and not is_call(self._task) and not isinstance(error, GraphBubbleUp):
                    await self._parent.drain(AWAITED)
                raise
            finally:
                await position.drain(AWAITED)

    async def astream(self, input: Any, config: RunnableConfig) -> AsyncIterator[Any]:
        with self._attempt(config):
            async for chunk in self._runnable.astream(input, config):
                yield chunk

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Around all the attempts."""
        step, root = self._step, self._root
        step.visited.add(self._task.id)
        try:
            yield
            if not self._parent and (unmet := root.unmet()):
                root.blocked = Blocked(diverged(unmet, "this time it ended without that call"))
                raise Stopped
        except Exception as error:
            halt = root.blocked or (self._position.halt if self._position else None)
            if self._parent:
                if halt:
                    raise Stopped from None
                raise
            if not halt and self._is_handled(error):
                step.finished.append((self._path, True))
                step.handled.add(self._task.id)
                raise
            step.ended[root.name] = halt or error
            if not halt and not isinstance(error, GraphBubbleUp):
                root.release(error, final=is_final(error))
            # The other tasks go on: cancelling one could leave its effect in doubt.
            raise Stopped from None
        in_root = not self._parent or (is_call(self._task) and self._in_root_graph())
        step.finished.append((self._path, in_root))
        step.returned.add(self._task.id)
        if not self._parent:
            step.ended[root.name] = None

    def _in_root_graph(self) -> bool:
        return self._ours and not any(segment.startswith("subgraph ") for segment in self._path)

    def _is_handled(self, error: Exception) -> bool:
        if isinstance(error, GraphBubbleUp) or is_handler(self._task):
            return False
        if self._root.calls:  # it timed out during a send, which only its own replay can settle
            return False
        return self._task.name in self._step.handlers and not self._step.questions.rejected

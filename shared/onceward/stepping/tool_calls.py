"""Gives each tool call a position, stores its result, and decides what follows when it fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from langgraph.errors import GraphBubbleUp, ParentCommand

from onceward.effects import tools
from onceward.effects.delegation import only_delegates
from onceward.effects.failures import SendStatus, send_status
from onceward.effects.position import Position, here, require_hooks
from onceward.effects.spec import EffectSpec
from onceward.effects.tool_effect import has_no_sync_form, not_run_again
from onceward.errors import NotApplied, OncewardError, make_final, why_final
from onceward.graphs.tool_names import ToolNames
from onceward.stepping.task_tracking import (
    StepTasks,
    TaskPosition,
    inside,
    nearest,
    restart,
    stepping,
)
from onceward.stepping.tool_kinds import ToolKind, kind_of, needing_approval, uses_mcp, warn_of_unknown
from onceward.stepping.tool_results import StoredResult, is_error

if TYPE_CHECKING:
    from onceward.stepping.patches import PatchedCall

# LangGraph numbers a task's subgraphs in the order in which they start, and puts that number in their
# namespaces. Tool calls start in any order, so each has a range of numbers to itself:
#
#     (attempt of the task * 10**6 + index of the call) * 10**6 + replayed tries * 1000 + nth subgraph
#
# Stored subgraph state is found by namespace, so these numbers must not change. The first call keeps
# LangGraph's own numbers, on which a subgraph that keeps its state between calls depends.
_CALLS_PER_ATTEMPT = _NUMBERS_PER_CALL = 10**6
_NUMBERS_PER_TRY = 1000


@contextmanager
def number_calls(call: "PatchedCall") -> Iterator[None]:
    """A tool call's position is its index in the model's reply, not when its thread happened to start."""
    if stepping.get() and (position := here.get()):
        task_position = nearest(position)
        task_position.tool_calls.update({id(each): task_position.nth("tool") for each in call.args[1]})
    yield


@contextmanager
def whole_call(call: "PatchedCall") -> Iterator[None]:
    """One tool call of a ToolNode, with its middleware. Once it has finished, it never runs again."""
    step, outer = stepping.get(), here.get()
    node, asked = call.args[:2]
    index = nearest(outer).tool_calls.get(id(asked)) if step and outer else None
    if step is None or outer is None or index is None:
        yield
        return
    first = (nearest(outer).attempt * _CALLS_PER_ATTEMPT + index) * _NUMBERS_PER_CALL if index else None
    position = TaskPosition(outer.task, (*outer.path, f"tool {index}"), outer, first)
    position.tool_call = asked["name"]
    result = StoredResult(position, asked)
    with position.awaited(), inside(step, position):
        if asked["name"] in needing_approval(node):
            require_hooks(position)  # only `one_try` makes it an effect, so that cannot be left to check
        call.result = result.recall()
        try:
            yield
        except ParentCommand as hand_off:
            result.store(hand_off.args[0], raised=True)
            raise
        except Exception as error:
            if why_final(error):
                position.unrepeatable[position.path] = error
            raise
        result.store(call.result)


@contextmanager
def one_try(call: "PatchedCall") -> Iterator[None]:
    """One try of a tool, inside any middleware. A try that follows a failure after an effect is a replay."""
    position, (node, request) = here.get(), call.args[:2]
    if stepping.get() is None:
        yield
        return
    # A reviewer may have put another tool in the place of the one that the model asked for.
    names = {request.tool_call["name"], position.tool_call if position else None}
    guarded = not names.isdisjoint(needing_approval(node))
    if request.tool and (spec := _spec_for(request.tool, _kind(request.tool, guarded))):
        require_hooks(position)
        request = request.override(tool=tools.stand_in(request.tool, spec))
        call.args = (node, request, *call.args[2:])
    if not (isinstance(position, TaskPosition) and position.tool_call is not None):
        yield
        return
    # To move to a new invocation from inside an effect would leave it in doubt.
    position.pinned |= bool(request.tool and tools.is_effect(request.tool))
    # Only now, not when the last try failed: if no other follows, its sub-agents go on from where they were.
    if position.replays(name := request.tool_call["name"]):
        restart(position)
        if position.first_subgraph:
            position.first_subgraph += _NUMBERS_PER_TRY
    failed, error = position.begin_try(name), None
    try:
        yield
    except Exception as raised:
        error = None if isinstance(raised, GraphBubbleUp) else raised
        raise
    finally:
        if error or is_error(call.result):
            failed(error)


@contextmanager
def tool_run(call: "PatchedCall") -> Iterator[None]:
    """A tool itself, whether a ToolNode or a node's own code calls it."""
    tool, position = call.args[0], here.get()
    # A tool that an effect's body calls is a part of that effect.
    if stepping.get() is None or tools.is_effect(tool) or (position and position.is_part_of_effect):
        yield
        return
    kind = _kind(tool, needs_approval=False)  # `one_try` has seen to those that do
    if spec := _spec_for(tool, kind):
        given = call.args[1] if len(call.args) > 1 else call.kwargs["tool_input"]
        call.args = (tools.guarded(tool, spec, given, call.kwargs.get("tool_call_id")), *call.args[1:])
    try:
        yield
    except Exception as error:
        if kind is ToolKind.UNMARKED and position and not _may_run_again(tool, error, position):
            make_final(error, not_run_again(tool.name))
        raise


def check_task(step: StepTasks) -> None:
    """A node may call a named or an MCP tool itself. If `tool_run` were bypassed, nothing would see that."""
    if ToolNames.of(step.prepared.graphs.config).effects or uses_mcp():
        require_hooks(None)


def _kind(tool: Any, needs_approval: bool) -> ToolKind:
    step = stepping.get()
    names = ToolNames.of(step.prepared.graphs.config if step else {})
    warn_of_unknown(names)
    return kind_of(tool, names, needs_approval=needs_approval)


def _spec_for(tool: Any, kind: ToolKind) -> EffectSpec | None:
    if kind not in (ToolKind.NAMED_EFFECT, ToolKind.CONSEQUENTIAL) or tools.is_effect(tool):
        return None
    return EffectSpec(tools.effect_name(tool), tool._run, tool=True, inferred=kind is ToolKind.CONSEQUENTIAL)


def _may_run_again(tool: Any, error: Exception, position: Position) -> bool:
    """Whether the runtime's own retries may repeat an unmarked tool that raised this."""
    if isinstance(error, GraphBubbleUp | NotApplied | OncewardError) or has_no_sync_form(error):
        return True  # each of these says for itself what should follow
    if _came_from(error, position.failures_inside):
        return True  # its sub-agent failed, and goes on from where it was
    return send_status(error) is SendStatus.NOT_SENT or only_delegates(tool)


def _came_from(error: BaseException, failures: list[Exception]) -> bool:
    """An error that was only raised while one of these was being handled is the tool's own."""
    if isinstance(error, BaseExceptionGroup):
        return all(_came_from(member, failures) for member in error.exceptions)
    return any(failure is error or failure is error.__cause__ for failure in failures)

"""Wraps the few LangGraph and LangChain functions that have no public hook. Outside a run they are inert."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, aclosing, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatResult
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import tool_node

from onceward.effects.model_replay import ModelCall
from onceward.effects.position import here
from onceward.stepping import subgraphs
from onceward.stepping.task_tracking import (
    OURS,
    TaskPosition,
    TrackedTask,
    inside,
    nearest,
    stepping,
    whereabouts,
)
from onceward.upstream import CONF, runner_module


@dataclass
class _Call:
    """A call of a wrapped function. A hook may answer for it."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None


_Hook = Callable[[_Call], AbstractContextManager[None]]


def _wrap(owner: Any, sync_name: str, async_name: str, hook: _Hook) -> None:
    function, coroutine = getattr(owner, sync_name), getattr(owner, async_name)

    @wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        call = _Call(args, kwargs)
        with hook(call):
            if call.result is None:
                call.result = function(*args, **kwargs)
        return call.result

    @wraps(coroutine)
    async def awrapped(*args: Any, **kwargs: Any) -> Any:
        call = _Call(args, kwargs)
        with hook(call):
            if call.result is None:
                call.result = await coroutine(*args, **kwargs)
        return call.result

    setattr(owner, sync_name, wrapped)
    setattr(owner, async_name, awrapped)


def _task(call: _Call) -> AbstractContextManager[None]:
    task = call.args[0]
    step, parent = whereabouts(task.config)
    if step is None or (parent is None and OURS not in task.config[CONF]):
        return nullcontext()
    return TrackedTask(step, task, parent).watched()


def _tool(call: _Call) -> AbstractContextManager[None]:
    """A tool call is placed by its index in the model's reply, not by when its thread happened to start."""
    step, position = stepping.get(), here.get()
    if step is None or position is None:
        return nullcontext()
    outer = nearest(position)
    index = outer.tool_calls.get(id(call.args[1]))
    if index is None:
        return nullcontext()
    # The first call's subgraphs keep LangGraph's own namespaces, which a stateful one depends on.
    first = (outer.attempt * 10**6 + index) * 10**6 if index else None
    return inside(step, TaskPosition(position.task, (*position.path, f"tool {index}"), position, first))


@contextmanager
def _try(call: _Call) -> Iterator[None]:
    """One try of a tool, inside any middleware."""
    position = here.get()
    if not isinstance(position, TaskPosition) or not position.path[-1].startswith("tool "):
        yield
        return
    failed, error = position.begin_try(call.args[1].tool_call["name"]), None
    try:
        yield
    except Exception as raised:
        error = None if isinstance(raised, GraphBubbleUp) else raised
        raise
    finally:
        went_wrong = error or getattr(call.result, "status", None) == "error"
        if went_wrong and failed(error) and position.first_subgraph:
            position.first_subgraph += 1000  # the next try's subgraphs start afresh


@contextmanager
def _model(call: _Call) -> Iterator[None]:
    position = here.get()
    reply = ModelCall(position, "whole", call.args[1], call.kwargs) if position else None
    if reply and reply.recorded:
        call.result = ChatResult(generations=reply.recorded[0], llm_output=reply.recorded[1])
    yield
    if reply and not reply.recorded:
        reply.keep((call.result.generations, call.result.llm_output))


def _wrap_streams(owner: Any) -> None:
    stream, astream = owner.stream, owner.astream

    def reply_to(model: Any, input: Any, options: dict[str, Any], *, awaited: bool) -> ModelCall | None:
        position = here.get()
        if position is None or not model._should_stream(async_api=awaited, **{**options, "stream": True}):
            return None  # a model that cannot stream is invoked
        return ModelCall(position, "chunks", model._convert_input(input).to_messages(), options)

    @wraps(stream)
    def wrapped(model: Any, input: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        reply, chunks = reply_to(model, input, kwargs, awaited=False), []
        if reply and reply.recorded:
            yield from reply.recorded
            return
        with closing(stream(model, input, *args, **kwargs)) as live:
            for chunk in live:
                chunks += [chunk] if reply else []
                yield chunk
        if reply:
            reply.keep(chunks)

    @wraps(astream)
    async def awrapped(model: Any, input: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        reply, chunks = reply_to(model, input, kwargs, awaited=True), []
        if reply and reply.recorded:
            for chunk in reply.recorded:
                yield chunk
            return
        async with aclosing(astream(model, input, *args, **kwargs)) as live:
            async for chunk in live:
                chunks += [chunk] if reply else []
                yield chunk
        if reply:
            reply.keep(chunks)

    owner.stream, owner.astream = wrapped, awrapped


@cache
def install() -> None:
    _wrap(runner_module, "run_with_retry", "arun_with_retry", _task)
    _wrap(tool_node.ToolNode, "_run_one", "_arun_one", _tool)
    _wrap(tool_node.ToolNode, "_execute_tool_sync", "_execute_tool_async", _try)
    _wrap_streams(BaseChatModel)
    _wrap(BaseChatModel, "_generate_with_cache", "_agenerate_with_cache", _model)
    configs_for = tool_node._configs_for_tool_calls

    def number_calls(config: Any, tool_calls: Any) -> Any:
        if stepping.get() and (position := here.get()):
            task_position = nearest(position)
            task_position.tool_calls.update({id(call): task_position.nth("tool") for call in tool_calls})
        return configs_for(config, tool_calls)

    tool_node._configs_for_tool_calls = number_calls
    subgraphs.install()

"""Makes a call of a LangChain tool an effect.

The effect is the tool's `_run` or `_arun`, which is where a subclass does its work. So arguments are
validated before any intent is stored, and an error is seen before the tool or a ToolNode words it for
the model. Each call runs on a copy of the tool, in which those two methods are wrapped.
"""

import inspect
import json
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any, NoReturn

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, ToolException
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.types import Command
from msgspec.structs import replace

from onceward.effects import results
from onceward.effects.arguments import is_injected_value
from onceward.effects.call import EffectCall
from onceward.effects.failures import Delivery, delivery_of
from onceward.effects.journal import under
from onceward.effects.model import EffectRecord
from onceward.effects.position import Blocked, Position
from onceward.effects.spec import EffectSpec
from onceward.errors import NotApplied, Postponed, Unstorable, make_final
from onceward.util.bridge import AWAITED, INLINE, Bridge, finish
from onceward.util.text import describe, storable

_SPEC = "__onceward_effect__"
_RAISED = "__onceward_parent_command__"


class NotDone(ToolException):
    """A tool's refusal, or its recorded failure, in words for the model."""


def effect_name(tool: BaseTool) -> str:
    return f"tool.{tool.name}"


def not_run_again(name: str) -> str:
    return f"the tool {name} may have acted before it failed, so it is not run again unless you retry"


def is_effect(tool: BaseTool) -> bool:
    """Whether its calls are effects already, through `onceward.effect`."""
    parts = (tool, getattr(tool, "func", None), getattr(tool, "coroutine", None))
    return any(hasattr(part, _SPEC) for part in parts)


def declare(tool: BaseTool, spec: EffectSpec) -> BaseTool:
    """A copy of the tool, each of whose calls is an effect. It depends on no patch."""
    copy = tool.model_copy()
    object.__setattr__(copy, "__class__", _declared_class(type(tool)))
    vars(copy)[_SPEC] = spec
    return copy


@cache
def _declared_class(base: Any) -> type:
    def run(self: BaseTool, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        return base.run(guarded(self, vars(self)[_SPEC], tool_input), tool_input, *args, **kwargs)

    async def arun(self: BaseTool, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        return await base.arun(guarded(self, vars(self)[_SPEC], tool_input), tool_input, *args, **kwargs)

    def invoke(self: BaseTool, input: Any, *args: Any, **kwargs: Any) -> Any:
        return finish(_invoke_whole(self, base, INLINE, input, args, kwargs))

    async def ainvoke(self: BaseTool, input: Any, *args: Any, **kwargs: Any) -> Any:
        return await _invoke_whole(self, base, AWAITED, input, args, kwargs)

    methods: dict[str, Any] = {"run": run, "arun": arun, "__module__": base.__module__}
    if _works_elsewhere(base):
        methods |= {"invoke": invoke, "ainvoke": ainvoke}
    return type(base.__name__, (base,), methods)


def _works_elsewhere(kind: type) -> bool:
    """Whether the class replaces a method that leads to `_run`, so that `_run` may never be called."""
    methods = [inspect.unwrap(getattr(kind, name)) for name in ("invoke", "ainvoke", "run", "arun")]
    own = [each for each in methods if not each.__module__.startswith("langchain_core.")]
    return any("super" not in each.__code__.co_names for each in own)


async def _invoke_whole(
    tool: BaseTool, base: Any, bridge: Bridge, given: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """For such a class, the effect is all of `invoke`."""
    plain = tool.model_copy()
    object.__setattr__(plain, "__class__", base)
    send = partial(bridge.call, plain.invoke if bridge is INLINE else plain.ainvoke, given, *args, **kwargs)
    is_call = isinstance(given, dict) and given.get("type") == "tool_call"
    arguments = _arguments(tool, given["args"] if is_call else given)
    value = await ToolEffect(vars(tool)[_SPEC], bridge, arguments, send).perform()
    if is_call and not isinstance(value, ToolMessage | Command | list):  # from a look-up or a person
        return ToolMessage(_text(value), tool_call_id=given["id"], name=tool.name)
    return value


def guarded(tool: BaseTool, spec: EffectSpec, tool_input: Any) -> BaseTool:
    """A copy of the tool for one call with this input, which it makes as an effect."""

    async def perform(bridge: Bridge, send: Callable[[], Awaitable[Any]]) -> Any:
        value = await ToolEffect(spec, bridge, _arguments(tool, tool_input), send).perform()
        if tool.response_format == "content_and_artifact" and not isinstance(value, tuple):
            return value, None  # from a look-up or a person
        return value

    @wraps(tool._run)
    def run(*args: Any, **kwargs: Any) -> Any:
        async def send() -> Any:
            return tool._run(*args, **kwargs)

        return finish(perform(INLINE, send))

    @wraps(tool._arun)
    async def arun(*args: Any, **kwargs: Any) -> Any:
        return await perform(AWAITED, partial(tool._arun, *args, **kwargs))

    def word(error: ToolException) -> Any:
        handler = tool.handle_tool_error
        if isinstance(error, NotDone) or handler is True:
            return error.args[0] if error.args else "Tool execution error"
        if not handler:
            raise error
        return handler if isinstance(handler, str) else handler(error)

    copy = tool.model_copy()
    vars(copy).update({"_run": run, "_arun": arun, _SPEC: spec})
    if not spec.inferred or callable(tool.handle_tool_error):
        copy.handle_tool_error = word
    return copy


def _arguments(tool: BaseTool, tool_input: Any) -> dict[str, Any]:
    """What the model chose. Not the validated values, whose defaults may be drawn afresh in a replay."""
    if not isinstance(tool_input, Mapping):
        return {next(iter(tool.args), "tool_input"): tool_input}
    injected: set[str] = set()
    if (shown := getattr(tool.tool_call_schema, "model_fields", None)) is not None:
        injected = set(getattr(tool.get_input_schema(), "model_fields", ())) - set(shown)
    return {k: v for k, v in tool_input.items() if k not in injected and not is_injected_value(v)}


def has_no_sync_form(error: BaseException) -> bool:
    """An async-only tool was called by the sync loop, so the step will run again on the async one."""
    frames = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, NotImplementedError) and frames[-1:] == ["_run"]


class ToolEffect(EffectCall):
    """Unlike a function that was written as an effect, a tool does not know to raise `NotApplied`."""

    def __init__(
        self, spec: EffectSpec, bridge: Bridge, arguments: dict[str, Any], send: Callable[[], Awaitable[Any]]
    ) -> None:
        key = spec.business_key(lambda key: key(**arguments))
        super().__init__(spec, bridge, (), arguments, arguments, key)
        self._send_tool = send
        self._in_tool_node = self.position.tool_call is not None and not self.position.effect

    async def perform(self) -> Any:
        value = await super().perform()
        if type(value) is dict and _RAISED in value:
            raise ParentCommand(value[_RAISED])
        return value

    async def _call(self) -> Any:
        try:
            return await self._send_tool()
        except ParentCommand as hand_off:  # the tool has finished, and this is its result
            return {_RAISED: hand_off.args[0]}

    @contextmanager
    def _body(self, effect: str) -> Iterator[Position]:
        if not self._in_tool_node:
            with super()._body(effect) as body:
                yield body
            return
        # The effects and interrupts inside a tool have ids that derive from its position. Those must not
        # depend on whether the tool is itself an effect, so the body has no position of its own.
        self.position.effect = self.id
        try:
            yield self.position
        finally:
            self.position.effect = None

    def _is_inside(self, other: EffectRecord, effect: str) -> bool:
        if not self._in_tool_node:
            return super()._is_inside(other, effect)
        path = self.position.path
        return under(other.path, path) and not (other.tool and other.path == path)

    def _skip_body(self, record: EffectRecord) -> None:
        with self.journal.lock:
            inside = [other for other in self.task.records_ahead() if self._is_inside(other, record.id)]
            self.task.ahead.difference_update(other.id for other in inside)

    def _meet(self) -> EffectRecord | None:
        record = super()._meet()
        if record is None or record.state != "not_applied":
            return record
        # The graph's own retry runs a failed tool again, as under `invoke`. And nothing can have relied
        # on a refusal in a ToolNode unless its tool call finished, in which case it is not replayed.
        again = record.id in self.task.failed_tools or (record.retryable and self._in_tool_node)
        return replace(record, released=True) if again else record

    def _replay(self, record: EffectRecord) -> Any:
        try:
            return super()._replay(record)
        except NotApplied as refusal:
            make_final(refusal, not_run_again(self.label))
            raise self._tagged(NotDone(record.reason), record) from refusal

    async def _failed(self, record: EffectRecord, error: BaseException, *, again: bool) -> NoReturn:
        if self.spec.inferred and self._stopped_itself(error):
            await self._land(replace(record, state="not_applied", retryable=True, released=True))
            raise error
        if isinstance(error, NotApplied):
            retryable, refused = error.retryable, True
        else:
            delivery = delivery_of(error)
            retryable = delivery is Delivery.NOT_SENT or isinstance(error, self.spec.not_applied)
            retryable = retryable or has_no_sync_form(error)
            ordinary = isinstance(error, Exception if self.spec.inferred else ToolException)
            ordinary = ordinary and not (self.position.halt or isinstance(error, GraphBubbleUp))
            refused = retryable or (ordinary and delivery is Delivery.OTHER)
        if not refused or (again and retryable):
            self._doubt(record, error)
        if isinstance(error, NotApplied) and not self.spec.inferred:
            error, cause = NotDone(f"Not done: {error}"), error
            error.__cause__ = cause
        reason = str(error) if isinstance(error, ToolException) else describe(error)
        await self._land(replace(record, state="not_applied", reason=storable(reason), retryable=retryable))
        # A further try is the same call, so that a replay meets only how the last one ended.
        self.task.failed_tools.add(record.id)
        self.position.uncount("effect", self.spec.name, self.fingerprint)
        if not retryable:
            make_final(error, not_run_again(self.label))
        raise self._tagged(error, record)

    def _stopped_itself(self, error: BaseException) -> bool:
        """A tool that asks a question, sleeps or calls effects is written to be run again from its top."""
        halt = self.position.halt
        if isinstance(error, GraphInterrupt) or isinstance(halt, Postponed):
            return True
        path = self.position.path
        calls_effects = any(each.path == path and not each.tool for each in self.journal.within(path))
        return self._in_tool_node and calls_effects and isinstance(halt, Blocked)

    def _result(self, record: EffectRecord, value: Any) -> bytes:
        try:
            return results.store(value, f"the result of {self.label}")
        except Unstorable:
            # A tool may return any object, since the model gets only its text.
            pair = isinstance(value, tuple) and len(value) == 2
            return super()._result(record, (_text(value[0]), value[1]) if pair else _text(value))


def _text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        return str(value)

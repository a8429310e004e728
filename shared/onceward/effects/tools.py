"""Makes a call of a LangChain tool an effect.

The effect is the tool's `_run` or `_arun`, which is where a subclass does its work. So arguments are
validated before any intent is stored, and an error is seen before the tool or a ToolNode words it for
the model. Each call runs on a copy of the tool, in which those two methods are wrapped.
"""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import cache, partial, wraps
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, ToolException
from langgraph.types import Command

from onceward.effects.arguments import is_injected_value
from onceward.effects.spec import EffectSpec
from onceward.effects.tool_effect import NotDone, ToolEffect, as_text
from onceward.effects.traits import injected_traits
from onceward.util.bridge import AWAITED, INLINE, Bridge, finish

_SPEC, _ORIGINAL = "__onceward_effect__", "__onceward_original__"


def effect_name(tool: BaseTool) -> str:
    return f"tool.{tool.name}"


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


def stand_in(tool: BaseTool, spec: EffectSpec) -> BaseTool:
    """The same for one call, whose work the tool itself does, since it may keep state between calls."""
    copy = declare(tool, spec)
    vars(copy)[_ORIGINAL] = tool
    return copy


@cache
def _declared_class(base: Any) -> type:
    def for_call(tool: BaseTool, tool_input: Any, options: dict[str, Any]) -> BaseTool:
        return guarded(
            vars(tool).get(_ORIGINAL, tool), vars(tool)[_SPEC], tool_input, options.get("tool_call_id")
        )

    def run(self: BaseTool, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        return base.run(for_call(self, tool_input, kwargs), tool_input, *args, **kwargs)

    async def arun(self: BaseTool, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        return await base.arun(for_call(self, tool_input, kwargs), tool_input, *args, **kwargs)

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
    plain = vars(tool).get(_ORIGINAL, plain)
    send = partial(bridge.call, plain.invoke if bridge is INLINE else plain.ainvoke, given, *args, **kwargs)
    is_call = isinstance(given, dict) and given.get("type") == "tool_call"
    arguments = _arguments(tool, given["args"] if is_call else given)
    value = await ToolEffect(
        vars(tool)[_SPEC], bridge, arguments, send, given["id"] if is_call else None, plain
    ).perform()
    if is_call and not isinstance(value, ToolMessage | Command | list):  # from a look-up or a person
        return ToolMessage(as_text(value), tool_call_id=given["id"], name=tool.name)
    return value


def guarded(tool: BaseTool, spec: EffectSpec, tool_input: Any, call_id: str | None) -> BaseTool:
    """A copy of the tool for one call with this input, which it makes as an effect."""

    async def perform(bridge: Bridge, send: Callable[[], Awaitable[Any]], given: Mapping[str, Any]) -> Any:
        arguments, work = (
            _arguments(tool, tool_input),
            getattr(tool, "func", None) or getattr(tool, "coroutine", None),
        )
        # Those that the tool's input did not hold are defaults, which may be drawn afresh, or its config.
        held = tool_input if isinstance(tool_input, Mapping) else {}
        rest = {
            name: each
            for name, each in given.items()
            if name not in arguments and each is not call_id and (name in held or is_injected_value(each))
        }
        injected = injected_traits(work or tool._run, rest)
        value = await ToolEffect(spec, bridge, arguments, send, call_id, tool, injected).perform()
        if tool.response_format == "content_and_artifact" and not isinstance(value, tuple):
            return value, None  # from a look-up or a person
        return value

    @wraps(tool._run)
    def run(*args: Any, **kwargs: Any) -> Any:
        async def send() -> Any:
            return tool._run(*args, **kwargs)

        return finish(perform(INLINE, send, kwargs))

    @wraps(tool._arun)
    async def arun(*args: Any, **kwargs: Any) -> Any:
        return await perform(AWAITED, partial(tool._arun, *args, **kwargs), kwargs)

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

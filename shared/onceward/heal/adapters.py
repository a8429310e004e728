"""A healing tool as an agent's tool and as a graph. Both drive the same `HealingCall`."""

import re
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any, TypedDict, get_type_hints

import msgspec
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.channels import EphemeralValue
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from pydantic import ConfigDict, create_model

from onceward.heal.call import HealingCall
from onceward.heal.progress import Answer, CallProgress
from onceward.heal.reader import encode
from onceward.heal.spec import HealingSpec
from onceward.util.bridge import AWAITED, INLINE, Bridge, finish


def as_tool(spec: HealingSpec, name: str | None, description: str | None) -> BaseTool:
    async def answer(bridge: Bridge, arguments: dict[str, Any]) -> str:
        call = HealingCall(
            spec, bridge, {key: value for key, value in arguments.items() if key not in spec.tunable}
        )
        call.in_tool_call = True
        result = await call.run()
        value = spec.validator.adapter.dump_python(result.value, mode="json")
        return encode({"value": value, "source": result.source, "cached_at": result.cached_at}).decode()

    def invoke(**arguments: Any) -> str:
        return finish(answer(INLINE, arguments))

    async def ainvoke(**arguments: Any) -> str:
        return await answer(AWAITED, arguments)

    hints: dict[str, Any] = {}
    with suppress(NameError, TypeError):  # an annotation may name a class that is local or unimported
        hints = get_type_hints(spec.primary.inner, include_extras=True)
    fixed = {*spec.tunable, *getattr(spec.primary.function, "keywords", ())}
    fields: dict[str, Any] = dict.fromkeys(spec.validator.match.values(), (Any, ...))
    for key in spec.primary.parameters.keys() - fixed:
        fields[key] = (hints.get(key, Any), spec.primary.defaults.get(key, ...))
    name = name or re.sub(r"[^\w-]", "_", spec.name)
    return StructuredTool(
        name=name,
        description=description or spec.intent or f"Look up a {spec.schema_name}.",
        args_schema=create_model(name, __config__=ConfigDict(title=name), **dict(sorted(fields.items()))),
        func=invoke,
        coroutine=ainvoke,
    )


class HealingInput(TypedDict):
    arguments: dict[str, Any]


class HealingOutput(TypedDict, total=False):
    value: Any
    source: str
    cached_at: datetime | None
    repairs: list[dict[str, Any]]


class HealingState(HealingInput, HealingOutput, total=False):
    # Each lasts one step, so a thread's next question starts afresh.
    progress: Annotated[bytes, EphemeralValue]
    answer: Annotated[dict[str, Any], EphemeralValue]


def as_graph(spec: HealingSpec) -> CompiledStateGraph[Any, Any, Any, Any]:
    async def worker(call: HealingCall, state: HealingState) -> dict[str, Any]:
        if call.progress.choice is None:
            await call.choose()
        answer = await call.work()
        body, answer.reply.body = answer.reply.body, None  # it may hold NaN, which JSON would lose
        return {"answer": {"body": body, "rest": encode(answer)}, "progress": encode(call.progress)}

    async def validator(call: HealingCall, state: HealingState) -> dict[str, Any]:
        answer = msgspec.json.decode(state["answer"]["rest"], type=Answer)
        answer.reply.body = state["answer"]["body"]
        await call.bridge.blocking(call.health.refresh)
        result = await call.judge(answer)
        if result is None:
            return {"progress": encode(call.progress)}
        repairs = [asdict(repair) for repair in result.repairs]
        return {
            "value": result.value,
            "source": result.source,
            "cached_at": result.cached_at,
            "repairs": repairs,
        }

    async def critic(call: HealingCall, state: HealingState) -> dict[str, Any]:
        call.planner.admitted.add(call.progress.failures[-1].choice.source)
        await call.choose()
        return {"progress": encode(call.progress)}

    def node(
        step: Callable[[HealingCall, HealingState], Coroutine[Any, Any, dict[str, Any]]],
    ) -> RunnableLambda[HealingState, Any]:
        async def run(bridge: Bridge, state: HealingState) -> dict[str, Any]:
            saved = state.get("progress")
            progress = msgspec.json.decode(saved, type=CallProgress) if saved else CallProgress()
            return await step(HealingCall(spec, bridge, state["arguments"], progress), state)

        async def arun(state: HealingState) -> dict[str, Any]:
            return await run(AWAITED, state)

        return RunnableLambda(lambda state: finish(run(INLINE, state)), arun, name=step.__name__)

    def onward(state: HealingState) -> str:
        saved = state.get("progress")
        return "critic" if saved and msgspec.json.decode(saved, type=CallProgress).choice is None else END

    graph = StateGraph(HealingState, input_schema=HealingInput, output_schema=HealingOutput)
    for step in (worker, validator, critic):
        graph.add_node(step.__name__, node(step))
    graph.add_edge(START, "worker").add_edge("worker", "validator").add_edge("critic", "worker")
    graph.add_conditional_edges("validator", onward, ["critic", END])
    return graph.compile(name=spec.name)

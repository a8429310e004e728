"""Graphs whose work lies below the top level, where a kill could cost the most."""

import asyncio

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Send, interrupt

from tests.stepping.cases import HELLO, TWO_TURNS, Case, adder, agent
from tests.support.graphs import ScriptedModel, State, asking, count_up, repeat

NESTED = {}
BEAT = 0.02


def nested(**options):
    def register(build):
        NESTED[build.__name__] = Case(build, **options)
        return build

    return register


def approve(request):
    return {"decisions": [{"type": "approve"}] * len(request["action_requests"])}


def slow_adder(t):
    @tool
    async def add(x: int) -> int:
        """Add one."""
        await asyncio.sleep(x * BEAT)  # so that the calls of one reply finish one after another
        t["add"] += 1
        return x + 1

    return add


def delegating(t, inner, *, is_async=False):
    """A tool that runs a sub-agent."""

    def delegate(job: str) -> list:
        """Hand a job over."""
        t["delegate"] += 1
        return [each.content for each in inner.invoke({"messages": [("user", job)]})["messages"]]

    async def adelegate(job: str) -> list:
        """Hand a job over."""
        await asyncio.sleep(int(job) * BEAT / 4)
        t["delegate"] += 1
        return [each.content for each in (await inner.ainvoke({"messages": [("user", job)]}))["messages"]]

    return tool("delegate")(adelegate if is_async else delegate)


def jobs(t, width):
    return ScriptedModel(script=[[("delegate", {"job": str(n)}) for n in range(width)]], tally=t)


def by_hand(model, tools):
    """One task makes all the calls of a reply, where `create_agent` sends each to a task of its own."""
    builder = StateGraph(MessagesState).add_node("tools", ToolNode(tools))
    builder.add_node("model", lambda s: {"messages": [model.invoke(s["messages"])]})
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition).compile()


def three_calls(t):
    return ScriptedModel(script=[[("add", {"x": x}) for x in (3, 1, 2)]], tally=t)


@nested(inputs=HELLO)
def agents_in_tools(t):
    return create_agent(jobs(t, 2), [delegating(t, agent(t, 1))])


@nested(inputs=HELLO, is_async=True)
def async_agents_in_tools(t):
    return create_agent(jobs(t, 2), [delegating(t, agent(t, 1, [slow_adder(t)]), is_async=True)])


@nested(inputs=HELLO)
def agent_in_a_tool_of_an_agent_in_a_tool(t):
    return by_hand(jobs(t, 1), [delegating(t, create_agent(jobs(t, 1), [delegating(t, agent(t, 1))]))])


@nested(inputs=HELLO, answer=approve)
def approval_inside_a_tool(t):
    inner = agent(t, 1, middleware=[HumanInTheLoopMiddleware({"add": True})])
    return create_agent(jobs(t, 1), [delegating(t, inner)])


@nested(inputs=HELLO)
def many_calls_in_a_tool_node(t):
    return by_hand(three_calls(t), [adder(t)])


@nested(inputs=HELLO, is_async=True)
def many_async_calls_in_a_nested_tool_node(t):
    return t.line(("agent", by_hand(three_calls(t), [slow_adder(t)])), schema=MessagesState).compile()


@nested(inputs=HELLO)
def agents_in_one_tool_node(t):
    return by_hand(jobs(t, 2), [delegating(t, by_hand(three_calls(t), [adder(t)]))])


@nested(is_async=True)
def gathered_agents(t):
    inner = agent(t, 1, [slow_adder(t)])

    async def ask(job):
        await asyncio.sleep(job * BEAT / 4)
        return [
            each.content for each in (await inner.ainvoke({"messages": [("user", str(job))]}))["messages"]
        ]

    async def gather(state):
        t["gather"] += 1
        return {"log": await asyncio.gather(*map(ask, range(2)))}

    return t.line(("gather", gather), "z").compile()


@nested(is_async=True)
def gathered_subgraphs(t):
    inner = t.line(("s1", count_up), ("s2", count_up), ("s3", count_up)).compile()

    async def both(state):
        async def one(n):
            await asyncio.sleep(n * BEAT)
            return (await inner.ainvoke({"n": n * 10}))["log"]

        t["both"] += 1
        return {"log": await asyncio.gather(one(2), one(1))}

    return t.line(("both", both)).compile()


def doubler(t):
    @task
    def double(x):
        t["double"] += 1
        return x * 2

    return double


@nested()
def tasks_in_a_subgraph(t):
    double = doubler(t)
    in_turn = lambda s: {"log": [double(n).result() for n in range(2)]}
    at_once = lambda s: {"log": [each.result() for each in [double(n) for n in range(3)]]}
    return t.line("a", ("inner", t.line(("s1", in_turn), ("s2", at_once)).compile()), "z").compile()


@nested(is_async=True)
def async_tasks_in_a_subgraph(t):
    @task
    async def double(x):
        await asyncio.sleep(x * BEAT)
        t["double"] += 1
        return x * 2

    async def at_once(state):
        return {"log": [*await asyncio.gather(*map(double, (3, 1, 2))), await double(4)]}

    return t.line(("inner", t.line(("s1", at_once), "s2").compile()), "z").compile()


@nested(inputs=[1])
def functional_with_subgraphs_in_tasks(t):
    double, inner = doubler(t), t.line(("s1", count_up), ("s2", count_up)).compile()

    @task
    def count(n):
        t["count"] += 1
        return [inner.invoke({"n": n})["log"], double(n).result()]

    @entrypoint()
    def main(x):
        return [count(x).result(), interrupt("go on?"), count(x + 10).result()]

    return main


@nested()
def entrypoint_in_a_node(t):
    double = doubler(t)
    inner = entrypoint()(lambda x: [double(n).result() for n in range(x)])
    return t.line(("call", lambda s: {"log": inner.invoke(3)}), "z").compile()


@nested()
def subgraphs_in_a_row(t):
    inner = t.line(("s1", count_up), ("s2", count_up)).compile()

    def call(state):
        t["call"] += 1
        log = []
        for n in (10, 20):
            log += inner.invoke({"n": n})["log"]
            t["after a subgraph"] += 1
        return {"log": log}

    return t.line(("call", call), "z").compile()


@nested()
def fan_out_in_a_looping_subgraph(t):
    inner = t.line(("up", count_up)).add_node("w", t.node("w", lambda s: {"log": [s["n"]]}))
    inner.add_conditional_edges("up", lambda s: [Send("w", {"n": s["n"] * 10 + n}) for n in range(3)])
    inner.add_node("sum", t.node("sum")).add_edge("w", "sum")
    return t.line(("inner", repeat(inner, "sum", 2, "up").compile())).compile()


@nested(inputs=[{"log": []}])
def subgraphs_side_by_side(t):
    builder = StateGraph(State)
    for side in "lr":
        builder.add_node(side, t.line(f"{side}1", f"{side}2").compile()).add_edge(START, side)
    return builder.compile()


@nested(inputs=TWO_TURNS)
def stateful_subgraph_in_a_subgraph(t):
    inner = t.line("s1", "s2").compile(checkpointer=True)
    call = lambda s: {"log": [len(inner.invoke({"log": ["in"]})["log"])]}
    return t.line(("middle", t.line("m", ("call", call)).compile(checkpointer=True)), "z").compile()


@nested(inputs=HELLO * 2)
def stateful_agent_in_a_node(t):
    inner = agent(t, 1, checkpointer=True)
    call = lambda s: {"log": [len(inner.invoke({"messages": [("user", "more")]})["messages"])]}
    return t.line(("call", call)).compile()


@nested()
def breakpoints_two_levels_down(t):
    inner = repeat(t.line("s1", ("up", count_up)), "up", 2, "s1").compile(interrupt_before=["up"])
    middle = t.line("m1", ("inner", inner), "m2", "m3").compile(interrupt_after=["m2"])
    return t.line(("middle", middle), "z").compile()


@nested()
def question_beside_a_subgraph(t):
    inner = t.line(("left", t.line("l1", "l2").compile()), "s")
    inner.add_node("q", t.node("q", asking("1", "2"))).add_edge(START, "q")
    return t.line(("inner", inner.compile()), "z").compile()

"""A paused subgraph is adopted wherever it was called from: the callers here are put around each other."""

import asyncio

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

from onceward.errors import Refused
from tests.graphs.test_adoption import T, answer, answers_to, pending, sqlite_saver
from tests.support.graphs import State, Tally, asking, fail
from tests.support.world import World


def calling(graph):
    return lambda state: {"log": graph.invoke({"log": []})["log"]}


def as_node(t, inner, name):
    return t.line(name, ("sub", inner.compile()), f"{name} after")


def stateful(t, inner, name):
    return t.line(name, ("sub", inner.compile(checkpointer=True)))


def second_of_three(t, inner, name):
    graphs = [t.line(f"{name} first").compile(), inner.compile(), t.line(f"{name} last").compile()]
    return t.line(("call", lambda state: {"log": [each.invoke({"log": []})["log"] for each in graphs]}))


def in_task(t, inner, name):
    work, call = task(name="work")(t.node(name)), task(name="call")(calling(inner.compile()))
    return t.line(("call", lambda state: {"log": [work({}).result(), call({}).result()]}))


def in_task_after_a_subgraph(t, inner, name):
    """Both the subgraph and the task's caller go by the node's namespace."""
    first, call = t.line(name).compile(), task(name="call")(calling(inner.compile()))
    outer = task(name="outer")(lambda: [first.invoke({})["log"], call({}).result()])
    return t.line(("call", lambda state: {"log": [first.invoke({})["log"], outer().result()]}))


def in_entrypoint(t, inner, name):
    work, call = task(name="work")(t.node(name)), task(name="call")(calling(inner.compile()))
    main = entrypoint()(lambda state: {"log": [work({}).result(), call({}).result()]})
    return t.line(("call", calling(main)))


def in_handler(t, inner, name):
    return t.line((name, fail, {"error_handler": calling(inner.compile())}))


def in_a_handlers_task(t, inner, name):
    call = task(name="call")(calling(inner.compile()))
    return t.line((name, fail, {"error_handler": lambda state: call({}).result()}))


CALLERS = [
    as_node,
    stateful,
    second_of_three,
    in_task,
    in_task_after_a_subgraph,
    in_entrypoint,
    in_handler,
    in_a_handlers_task,
]


# Each caller is the inner one of three pairs, and the outer one of three.
PAIRS = [(CALLERS[n - shift], outer) for n, outer in enumerate(CALLERS) for shift in (0, 1, 3)]
PAIRS += [(stateful, as_node), (in_handler, in_task, stateful), (in_task, in_handler, as_node)]


def nested(tally, callers):
    builder = tally.line("charge", ("ask", asking("one", "two")), "ship")
    for depth, caller in enumerate(callers):
        builder = caller(tally, builder, f"level {depth}")
    return builder


def check(store, saver, build, answered):
    expected, tally = Tally(), Tally()
    reference, graph = build(expected).compile(InMemorySaver()), build(tally).compile(saver)
    values = reference.invoke({"log": []}, T)
    while asked := values.get("__interrupt__"):
        values = reference.invoke(Command(resume=answers_to(asked)), T)
    asked = graph.invoke({"log": []}, T)["__interrupt__"]
    for _ in range(answered):
        asked = graph.invoke(Command(resume=answers_to(asked)), T)["__interrupt__"]
    world = World(store, {"g": graph})
    run = world.app().get("t")
    assert (run.status, pending(run)) == ("waiting", {each.value: each.id for each in asked})
    for _ in range(2 - answered):
        run = answer(world, answers_to(run.interrupts))
    assert (run.status, run.values) == ("done", values)
    assert tally <= expected and tally.keys() == expected.keys()
    assert tally["charge"] == 1


def names(callers):
    return " in ".join(each.__name__.removeprefix("in_") for each in callers)


@pytest.mark.parametrize("answered", [0, 1])
@pytest.mark.parametrize("caller", CALLERS)
def test_one_caller(store, caller, answered):
    check(store, sqlite_saver(), lambda tally: nested(tally, [caller]), answered)


@pytest.mark.parametrize("callers", PAIRS, ids=names)
def test_one_caller_inside_another(store, callers):
    check(store, InMemorySaver(), lambda tally: nested(tally, callers), CALLERS.index(callers[0]) % 2)


def test_each_handlers_question_goes_to_its_own_node(store):
    tally, builder = Tally(), StateGraph(State)
    for name in "ab":
        handler = tally.node(f"handle {name}", lambda state, name=name: {"log": [interrupt(name)]})
        builder.add_node(name, tally.node(name, fail), error_handler=handler).add_edge(START, name)
    graph = builder.compile(InMemorySaver())
    asked = {each.value: each.id for each in graph.invoke({}, T)["__interrupt__"]}
    world = World(store, {"g": graph})
    assert pending(world.app().get("t")) == asked
    assert pending(answer(world, {asked["b"]: "B"})) == {"a": asked["a"]}
    assert answer(world, {asked["a"]: "A"}).values["log"] == ["A", "B"]
    assert tally["a"] == tally["b"] == 1


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("how", ["tasks", "async tasks", "handlers of sends"])
def test_subgraphs_that_paused_side_by_side_repeat_nothing(store, how, depth):
    tally = Tally()
    inner = tally.line("charge", ("ask", lambda state: {"log": [interrupt(state["n"])]})).compile()
    call = task(name="call")(lambda n: inner.invoke({"n": n})["log"][-1])

    @task
    async def acall(n):
        return (await inner.ainvoke({"n": n}))["log"][-1]

    async def gather(state):
        return {"log": await asyncio.gather(acall(1), acall(2))}

    builder = StateGraph(State)
    if how == "handlers of sends":
        builder.add_node("n", fail, error_handler=lambda state: {"log": inner.invoke(state)["log"][-1:]})
        builder.add_conditional_edges(START, lambda state: [Send("n", {"n": n}) for n in (1, 2)])
    else:
        both = lambda state: {"log": [each.result() for each in (call(1), call(2))]}
        builder.add_node("n", both if how == "tasks" else gather).add_edge(START, "n")
    graph = (tally.line(("sub", builder.compile())) if depth else builder).compile(InMemorySaver())
    asked = asyncio.run(graph.ainvoke({}, T)) if how == "async tasks" else graph.invoke({}, T)
    world = World(store, {"g": graph})
    run = world.app().get("t")
    assert run.interrupts and {it.id for it in run.interrupts} <= {it.id for it in asked["__interrupt__"]}
    for _ in range(2):
        run = answer(world, answers_to(run.interrupts)) if run.interrupts else run
    assert (run.status, sorted(run.values["log"]), tally["charge"]) == ("done", ["to 1", "to 2"], 2)


def test_a_pause_that_cannot_be_traced_to_the_root_is_refused(store):
    graph = nested(Tally(), [as_node, as_node]).compile(saver := InMemorySaver())
    graph.invoke({}, T)
    del saver.storage["t"][sorted(saver.storage["t"], key=len)[1]]
    with pytest.raises(Refused, match="would repeat its finished nodes"):
        World(store, {"g": graph}).app().get("t")

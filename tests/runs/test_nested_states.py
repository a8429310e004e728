"""`get_state` shows paused subgraphs as LangGraph's `get_state(subgraphs=True)` does."""

import asyncio

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, StateSnapshot

from tests.graphs import test_adoption as shapes
from tests.support.graphs import Tally, asking
from tests.support.world import World

T = shapes.T


def seen(state, parents=None):
    """All that does not depend on ids. Those are checked against the states around this one."""
    where = state.config["configurable"]
    around = {**(parents or {}), where["checkpoint_ns"]: where["checkpoint_id"]}
    assert state.metadata["parents"] == (parents or {})
    assert where.get("checkpoint_map") == (around if parents else None)
    tasks = [
        (
            task.name,
            {each.value for each in task.interrupts},
            seen(task.state, around)
            if isinstance(task.state, StateSnapshot) and task.state.metadata
            else None,
        )
        for task in state.tasks
    ]
    return state.values, state.next, {each.value for each in state.interrupts}, tasks


def run_it(graph, input):
    asyncio.run(graph.ainvoke(input, T))


def awaited(tally):
    async def ask(state):
        return asking("one", "two")(state)

    inner = Tally().line("i").add_node("ask", ask).add_edge("i", "ask")
    return tally.line(("sub", inner.compile()))


def stateful_inside_a_subgraph(tally):
    return tally.line(("middle", shapes.in_a_stateful_subgraph(tally).compile()))


def tasks_in_a_subgraph(tally):
    return tally.line(("sub", shapes.in_tasks(tally).compile()))


@pytest.mark.parametrize("adopted", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        shapes.two_levels_down,
        shapes.siblings_in_a_subgraph,
        shapes.in_a_stateful_subgraph,
        stateful_inside_a_subgraph,
        tasks_in_a_subgraph,
        awaited,
    ],
)
def test_at_each_pause(store, build, adopted):
    reference, graph = (build(Tally()).compile(InMemorySaver()) for _ in range(2))
    world = World(store, {"g": graph})
    run_it(reference, {"log": []})
    if adopted:
        run_it(graph, {"log": []})
    else:
        shapes.turn(world, {"log": []})
    pauses = 0
    while (expected := reference.get_state(T, subgraphs=True)).interrupts:
        state, pauses = world.app().get_state("t"), pauses + 1
        assert seen(state) == seen(expected)
        assert shapes.pending(state.tasks[0].state) == shapes.pending(state)
        run_it(reference, Command(resume=shapes.answers_to(expected.interrupts)))
        shapes.answer(world, shapes.answers_to(state.interrupts))
    assert pauses > 1

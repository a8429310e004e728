"""What a subgraph with `checkpointer=True` remembers belongs to the step that called it."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from onceward.state.snapshot import REMEMBERED, STATEFUL
from tests.support.graphs import State, Tally
from tests.support.world import World

T = {"configurable": {"thread_id": "t"}}


def remembering():
    return Tally().line(("note", lambda state: {"log": [state["n"]]})).compile(checkpointer=True)


def calling(inner, then=lambda state: None):
    def call(state):
        seen = inner.invoke({"n": state["n"]})["log"]
        then(state)
        return {"log": [seen]}

    return Tally().line(("call", call))


def turn(world, input, **options):
    world.app().submit("g", input, thread_id="t", **options)
    world.drain()
    return world.app().get("t")


@pytest.mark.parametrize("adopted", [False, True])
@pytest.mark.parametrize("at", [2, 3])
def test_a_fork_remembers_only_its_own_past(store, at, adopted):
    reference = calling(remembering()).compile(InMemorySaver())
    graph = calling(remembering()).compile(InMemorySaver() if adopted else None)
    world = World(store, {"g": graph})
    for n in (1, 2, 3):
        reference.invoke({"n": n}, T)
        graph.invoke({"n": n}, T) if adopted and n == 1 else turn(world, {"n": n})
    names = [
        name for name in world.app().thread("t").state().snapshot if name.startswith((STATEFUL, REMEMBERED))
    ]
    assert len({name.partition("/")[0] for name in names}) == 1

    def before(history):
        return next(it.config for it in history if it.next == ("call",) and it.values["n"] == at)

    checkpoint = before(world.app().get_state_history("t"))["configurable"]["checkpoint_id"]
    world.app().update_state("t", {"n": 9}, checkpoint_id=checkpoint)
    expected = reference.invoke(
        None, reference.update_state(before(reference.get_state_history(T)), {"n": 9})
    )
    assert turn(world, None).values == expected
    assert expected["log"][-1] == [*range(1, at), 9]


@pytest.mark.parametrize(
    ("then", "remembered"), [("resume", [1, 2, 3]), ("go on", [1, 2, 3]), ("drop", [1, 3])]
)
def test_a_finished_call_counts_only_if_its_step_finishes(store, then, remembered):
    graph = calling(remembering(), lambda state: state["n"] == 2 and interrupt("sure?")).compile()
    world = World(store, {"g": graph})
    turn(world, {"n": 1})
    run = turn(world, {"n": 2})
    if then != "resume":
        world.app().cancel("t")
    if then == "go on":
        run = turn(world, None)
    if then != "drop":
        world.app().resume("t", {run.interrupts[0].id: "yes"})
    assert turn(world, {"n": 3}).values["log"][-1] == remembered


def test_a_later_call_in_the_same_step_sees_the_earlier_one(store):
    middle = calling(remembering()).add_conditional_edges(
        "call", lambda state: "call" if len(state["log"]) < 2 else "__end__"
    )
    middle = middle.compile()
    builder = StateGraph(State).add_node(
        "outer", lambda state: {"log": middle.invoke({"n": state["n"]})["log"]}
    )
    world = World(store, {"g": builder.add_edge(START, "outer").compile()})
    turn(world, {"n": 1})
    assert turn(world, {"n": 2}).values["log"] == [[1], [1, 1], [1, 1, 2], [1, 1, 2, 2]]

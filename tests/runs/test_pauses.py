"""An answer is consumed once, by the question that it was meant for."""

import random
import time

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.errors import NodeError
from langgraph.graph import START, MessagesState
from langgraph.prebuilt import ToolNode
from langgraph.types import Send, interrupt
from pydantic import BaseModel

import onceward
from onceward import App
from onceward.effects.position import here
from onceward.errors import Postponed, Refused, Unstorable
from onceward.storage.ports import Wake
from tests.support.graphs import Tally, asking, count_up, fail, repeat
from tests.support.world import World


@pytest.fixture
def t():
    return Tally()


def paused(store, graph, **settings):
    world = World(store, {"g": graph}, **settings)
    world.app().submit("g", {"n": 0}, thread_id="t")
    world.drain()
    return world, world.app()


def asked(app):
    return {each.value: each.id for each in app.get("t").interrupts}


def beside(builder, name, body, **options):
    return builder.add_node(name, body, **options).add_edge(START, name)


@pytest.mark.parametrize("shape", ["one node", "a loop"])
def test_a_repeated_answer_does_not_answer_the_next_question(store, t, shape):
    looped = repeat(t.line(("q", asking("?")), ("up", count_up)), "up", 2, "q")
    world, app = paused(store, (t.line(("q", asking("?", "?"))) if shape == "one node" else looped).compile())
    first = asked(app)["?"]
    for _ in range(3):
        app.resume("t", {first: "yes"})
        world.drain()
        app.invoke(Wake("t"))
    assert app.get("t").status == "waiting" and asked(app)["?"] != first
    with pytest.raises(Refused, match="already answered otherwise"):
        app.resume("t", {first: "no"})


def test_an_answer_to_no_pending_question_is_refused_whole(store, t):
    _, app = paused(store, t.line(("q", asking("?"))).compile())
    question = asked(app)
    with pytest.raises(Refused, match="'nope' is not pending"):
        app.resume("t", {question["?"]: "yes", "nope": "yes"})
    with pytest.raises(Refused, match="needs an answer"):
        app.resume("t")
    assert app.get("t").status == "waiting" and asked(app) == question


def test_the_entry_router_can_ask_and_have_effects(store, t):
    reserve = onceward.effect(lambda: t.update(["reserve"]))
    builder = t.line().add_node("a", asking("2"))
    builder.add_conditional_edges(START, lambda state: reserve() or interrupt("1"))
    world, app = paused(store, builder.compile())
    for question in "12":
        app.resume("t", {asked(app)[question]: "a"})
        world.drain()
    assert app.get("t").values["log"] == ["a"] and t["reserve"] == 1


def test_none_and_false_are_answers(store, t):
    world, app = paused(store, t.line(("q", asking("a", "b"))).compile())
    for question, answer in [("a", None), ("b", False)]:
        app.resume("t", {asked(app)[question]: answer})
        world.drain()
    assert app.get("t").values["log"] == [None, False]


def calling(t, function, arguments):
    calls = [{"name": function.name, "args": {"x": x}, "id": f"call-{x}"} for x in arguments]
    reply = ("model", lambda state: {"messages": [AIMessage("", tool_calls=calls)]})
    return t.line(reply, ("tools", ToolNode([function])), schema=MessagesState).compile()


@pytest.mark.parametrize(("nested", "times"), [(False, 200), (True, 30)])
def test_each_parallel_tool_gets_its_own_answer(t, nested, times):
    chance = random.Random(0)
    inner = t.line(("q", lambda state: {"log": [interrupt(state["n"])]})).compile()

    @tool
    def approve(x: int) -> str:
        """Ask."""
        time.sleep(chance.random() / 500)
        return inner.invoke({"n": x})["log"][0] if nested else interrupt(x)

    app = App({"g": calling(t, approve, range(3))})
    for thread in map(str, range(times)):
        run = app.start("g", {"messages": []}, thread_id=thread)
        while run.status != "done":
            if run.interrupts:
                app.resume(thread, {each.id: f"yes to {each.value}" for each in run.interrupts})
            assert app.step()
            run = app.get(thread)
        assert [message.content for message in run.values["messages"][1:]] == [
            f"yes to {x}" for x in range(3)
        ]


def test_a_subgraph_that_charged_before_asking_charges_once(store, t):
    world, app = paused(store, t.line(("inner", t.line("charge", ("q", asking("?"))).compile())).compile())
    app.resume("t", {asked(app)["?"]: "yes"})
    world.drain()
    assert app.get("t").status == "done" and t["charge"] == 1


def test_an_error_handler_that_finished_does_not_run_again_on_resume(store, t):
    def refund(state, error: NodeError):
        t["refund"] += 1
        return {"log": ["refund"]}

    builder = beside(t.line(("charge", fail, {"error_handler": refund})), "q", asking("a", "b"))
    world, app = paused(store, builder.compile())
    for question in "ab":
        app.resume("t", {asked(app)[question]: question})
        world.drain()
    assert sorted(app.get("t").values["log"]) == ["a", "b", "refund"]
    assert (t["charge"], t["refund"]) == (1, 1)


@pytest.mark.parametrize("where", ["router", "reducer", "next input"])
def test_a_failure_outside_a_node_is_retried_and_the_rest_runs(store, t, where):
    from typing import Annotated

    from pydantic import AfterValidator

    def once(here, value):
        if here == where and value and not t["failed"]:
            t["failed"] += 1
            raise ValueError("once")
        return value

    class State(BaseModel):
        n: Annotated[int, AfterValidator(lambda n: once("next input", n))] = 0
        log: Annotated[list, lambda old, new: old + once("reducer", new)] = []

    builder = t.line(("a", lambda state: {"n": 1, "log": ["a"]}), schema=State)
    builder.add_node("b", t.node("b")).add_conditional_edges("a", lambda state: once("router", "b"))
    world, app = paused(store, builder.compile(interrupt_before=["b"]))
    assert (app.get("t").status, t["failed"], t["b"]) == ("waiting", 1, 0)
    app.resume("t")
    world.drain()
    assert app.get("t").values == {"n": 1, "log": ["a", "b"]}


def test_a_redelivered_message_does_not_pass_a_breakpoint(store, t):
    _, app = paused(store, t.line("a", "guarded").compile(interrupt_before=["guarded"]))
    assert not app.invoke(Wake("t"))
    assert (app.get("t").next, t["guarded"]) == (("guarded",), 0)


@pytest.mark.parametrize("sibling", ["fails", "sleeps"])
def test_a_sibling_cannot_carry_a_subgraph_past_its_breakpoint(store, t, sibling):
    trouble = lambda state: (
        onceward.sleep(9) if sibling == "sleeps" else (t["other"] < 3 and fail(state)) or None
    )
    inner = t.line("s1", "guarded").compile(interrupt_before=["guarded"])
    world, app = paused(store, beside(t.line(("inner", inner)), "other", t.node("other", trouble)).compile())
    assert (app.get("t").status, t["s1"], t["guarded"]) == ("waiting", 1, 0)
    app.resume("t")
    world.drain()
    assert (app.get("t").status, t["s1"], t["guarded"]) == ("done", 1, 1)


@pytest.mark.parametrize("when", ["before the claim", "during the step"])
def test_a_second_answer_that_arrives_while_the_run_is_running_counts(store, t, when):
    def first(state):
        answer = interrupt("a")
        if when == "during the step":
            app.resume("t", {questions["b"]: "B"})
        return {"log": [answer]}

    world, app = paused(store, beside(t.line(("a", first)), "b", asking("b")).compile())
    questions = asked(app)
    app.resume("t", {questions["a"]: "A"})
    if when == "before the claim":
        app.resume("t", {questions["b"]: "B"})
    world.drain()
    assert app.get("t").values["log"] == ["A", "B"]


def test_an_answer_that_fails_its_schema_is_asked_for_again(store, t):
    class Decision(BaseModel):
        approve: bool

    ask = lambda state: {"log": [interrupt("?", response_schema=Decision).approve]}
    world, app = paused(store, t.line(("q", ask)).compile())
    assert app.get("t").interrupts[0].response_schema["title"] == "Decision"
    app.resume("t", {asked(app)["?"]: {"approve": "perhaps"}})
    world.drain()
    assert app.get("t").status == "waiting" and "was refused" in app.get("t").error
    app.resume("t", {asked(app)["?"]: {"approve": True}})
    world.drain()
    assert app.get("t").values["log"] == [True]


@pytest.mark.parametrize("answered", [True, False])
def test_a_question_takes_its_default_at_its_deadline(store, t, answered):
    ask = lambda state: {"log": [onceward.interrupt("?", timeout=3600, default="no")]}
    world = World(store, {"g": t.line(("q", ask)).compile()})
    app, began = world.app(), world.clock.now()
    question = app.start("g", {}, thread_id="t").interrupts[0].id
    assert not app.step() and [at for at, _ in world.queue.items] == [began + 3600]
    if answered:
        app.resume("t", {question: "yes"})
    world.drain()
    assert app.get("t").values["log"] == ["yes" if answered else "no"]
    with pytest.raises(Refused):
        app.resume("t", {question: "late"})


def test_a_paused_subgraph_keeps_its_place_through_a_failure_outside_its_node(store, t):
    def deployed(question):
        inner = t.line("charge", (question, asking("?"))).compile()
        return {"g": t.line(("inner", inner)).compile()}

    world, app = paused(store, deployed("q")["g"])
    app.resume("t", {asked(app)["?"]: "yes"})
    world.graphs = {"g": t.line("another").compile()}
    world.drain()
    assert app.get("t").status == "dead"
    world.graphs = deployed("q")
    app.retry("t")
    world.drain()
    assert (app.get("t").status, app.get("t").values["log"]) == ("done", ["charge", "yes"])


def test_a_paused_subgraph_keeps_its_place_in_the_run_that_continues_a_cancelled_one(store, t):
    world, app = paused(store, t.line(("inner", t.line("charge", ("q", asking("?"))).compile())).compile())
    app.cancel("t")
    app.submit("g", None, thread_id="t")
    world.drain()
    app.resume("t", {asked(app)["?"]: "yes"})
    world.drain()
    assert app.get("t").values["log"] == ["charge", "yes"]


def wide(t, branch, width=6, **options):
    sends = [Send("w", {"n": n}) for n in range(width)]
    return t.line().add_node("w", branch).add_conditional_edges(START, lambda s: sends).compile(**options)


def test_the_finished_batches_of_a_cancelled_run_count_once_in_the_next(store, t):
    graph = wide(t, lambda state: {"log": [state["n"] or interrupt("?")]})
    world, app = paused(store, graph, fan_out_batch=2)
    app.cancel("t")
    app.submit("g", None, thread_id="t")
    world.drain()
    app.resume("t", {asked(app)["?"]: "yes"})
    world.drain()
    assert app.get("t").values["log"] == ["yes", 1, 2, 3, 4, 5]


def test_a_wide_step_that_is_resumed_sends_for_a_worker_per_batch(store, t):
    world, app = paused(store, wide(t, t.node("w"), interrupt_before=["w"]), fan_out_batch=2)
    app.resume("t")
    assert len(world.queue.items) == 3


def test_a_retry_after_an_update_stops_at_a_breakpoint_that_nobody_passed(store, t):
    graph = t.line(("check", fail), "guarded").compile(interrupt_before=["guarded"])
    world, app = paused(store, graph, retries=0)
    app.update_state("t", {"n": 1}, as_node="check")
    app.retry("t")
    world.drain()
    assert (app.get("t").status, t["guarded"]) == ("waiting", 0)
    app.resume("t")
    world.drain()
    assert (app.get("t").status, t["guarded"]) == ("done", 1)


def test_an_effect_is_not_sent_again_after_an_update_and_a_breakpoint(store, t):
    @onceward.effect
    def charge():
        t["charge"] += 1

    graph = t.line("a", ("pay", lambda s: charge() or {"log": [1 / s["n"]]})).compile(
        interrupt_before=["pay"]
    )
    world, app = paused(store, graph, retries=0)
    app.resume("t")
    world.drain()
    app.update_state("t", {}, as_node="pay")
    app.update_state("t", {"n": 1}, as_node="a")  # back to before the breakpoint
    app.retry("t")
    world.drain()
    app.resume("t", breakpoint=app.get("t").breakpoints[0].id)
    world.drain()
    assert (app.get("t").status, t["charge"]) == ("done", 1)


def test_attempts_start_again_at_each_question_of_a_long_step(store, t):
    def chat(state):
        for turn in range(4):
            interrupt("?")
            t[turn] += 1
            assert t[turn] > 1, "the first try of each turn fails"

    world, app = paused(store, t.line(("chat", chat)).compile(), retries=1)
    for _ in range(4):
        app.resume("t", {asked(app)["?"]: "go on"})
        world.drain()
    assert app.get("t").status == "done"


def test_patience_starts_again_after_a_pause(store, t):
    def wait_once(name):
        t[name] += 1
        if t[name] == 1:
            here.get().stop(Postponed(0, "the breaker is open", patience=60))

    def node(state):
        wait_once("before")
        interrupt("?")
        wait_once("after")

    world, app = paused(store, t.line(("a", node)).compile())
    world.clock.sleep(3600)
    app.resume("t", {asked(app)["?"]: "yes"})
    world.drain()
    assert app.get("t").status == "done"


def test_a_question_or_an_answer_too_large_to_commit_is_refused(store, t):
    huge = "x" * 17 * 2**20
    world, app = paused(store, t.line(("q", asking("?", huge))).compile())
    with pytest.raises(Unstorable, match="16 MiB"):
        app.resume("t", {asked(app)["?"]: huge})
    app.resume("t", {asked(app)["?"]: "yes"})
    world.drain()
    assert app.get("t").status == "dead" and "16 MiB" in app.get("t").error


def test_answering_a_dead_run_leaves_it_one_open_dead_letter(store, t):
    graph = wide(t, lambda state: {"log": [interrupt("?") if state["n"] else fail(state)]}, width=2)
    world, app = paused(store, graph, fan_out_batch=1, retries=0)
    app.resume("t", {asked(app)["?"]: "yes"})
    world.drain()
    assert app.get("t").status == "dead"
    assert [letter["id"] for letter in world.dead_letters()] == [app.get("t").dead_letter]

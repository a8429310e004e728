"""Only what names a pause ends it, and an answer that the graph cannot take can be given again."""

import operator
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphInterrupt
from langgraph.func import task
from langgraph.types import Command, Send, interrupt

import onceward
from onceward.errors import Refused
from tests.runs.test_pauses import asked, beside, paused
from tests.support.graphs import ScriptedModel, Tally, asking, fail
from tests.support.world import World


class Log(TypedDict):
    log: Annotated[list, operator.add]


@pytest.fixture
def t():
    return Tally()


def stop(app):
    (found,) = app.get("t").breakpoints
    return found


def give(world, answers=None, **options):
    world.app().resume("t", answers, **options)
    world.drain()
    return world.app().get("t")


def two_gates(t, where, depth):
    stops = {"interrupt_before": ["b", "c"], "interrupt_after": ["a", "b"]}
    graph = t.line("a", "b", "c").compile(**{where: stops[where]})
    for _ in range(depth):
        graph = t.line(("inner", graph)).compile()
    return graph


@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize("where", ["interrupt_before", "interrupt_after"])
def test_a_repeat_does_not_pass_the_next_breakpoint(store, t, where, depth):
    world, app = paused(store, two_gates(t, where, depth))
    first = stop(app)
    assert (first.next, first.task, app.get("t").interrupts) == (("b",), "node inner" if depth else "", ())
    for _ in range(3):
        give(world, breakpoint=first.id)
    assert (stop(app).next, t["b"], t["c"]) == (("c",), 1, 0)
    with pytest.raises(Refused, match="not at breakpoint 'nope'"):
        app.resume("t", breakpoint="nope")
    with pytest.raises(Refused, match="takes no answer"):
        app.resume("t", {stop(app).id: False})
    assert give(world, breakpoint=stop(app).id).status == "done"


@pytest.mark.parametrize("depth", [0, 1])
def test_a_resume_that_names_nothing_passes_one_breakpoint_of_a_thread(store, t, depth):
    world, app = paused(store, two_gates(t, "interrupt_before", depth))
    give(world)
    with pytest.raises(Refused, match=f"--breakpoint {stop(app).id}"):
        app.resume("t")
    app.submit("g", {}, thread_id="t")
    give(world, breakpoint=stop(app).id)
    with pytest.raises(Refused, match="could be a repeat"):
        app.resume("t")
    assert give(world, frame=app.get("t").frame).breakpoints[0].next == ("c",)


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("how", ["answer", "timeout", "retry", "sleep"])
def test_nothing_beside_it_passes_a_subgraphs_breakpoint(store, t, how, depth):
    def other(state):
        if how == "sleep":
            onceward.sleep(9)
        elif how == "timeout":
            onceward.interrupt("?", timeout=60, default="no")
        else:
            interrupt("?")
        t["tries"] += 1
        if how == "retry" and t["tries"] == 1:
            raise ConnectionError

    gated = t.line("check", "pay").compile(interrupt_before=["pay"])
    graph = beside(t.line(("gated", gated)), "other", other).compile()
    world, app = paused(store, t.line(("outer", graph)).compile() if depth else graph, retries=0)
    gate = stop(app)
    if how in ("answer", "retry"):
        give(world, {asked(app)["?"]: "yes"})
    if how == "retry":
        app.retry("t")
        world.drain()
    assert (app.get("t").status, stop(app), t["pay"]) == ("waiting", gate, 0)
    assert (give(world, breakpoint=gate.id).status, t["check"], t["pay"]) == ("done", 1, 1)


@pytest.mark.parametrize("depth", [0, 1])
def test_two_subgraphs_breakpoints_are_passed_one_by_one(store, t, depth):
    left, right = (t.line(name, schema=Log).compile(interrupt_before=[name]) for name in ("l", "r"))
    graph = beside(t.line(("left", left)), "right", right).compile()
    world, app = paused(store, t.line(("outer", graph)).compile() if depth else graph)
    stops = {each.next[0]: each for each in app.get("t").breakpoints}
    assert (give(world, breakpoint=stops["l"].id).breakpoints, t["l"], t["r"]) == ((stops["r"],), 1, 0)
    assert give(world, breakpoint=stops["r"].id).status == "done"


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("where", ["interrupt_before", "interrupt_after"])
def test_a_run_that_continues_a_cancelled_one_stops_at_its_breakpoint(store, t, where, depth):
    world, app = paused(store, two_gates(t, where, depth))
    app.cancel("t")
    app.submit("g", None, thread_id="t")
    world.drain()
    assert (stop(app).next, t["b"]) == (("b",), 0)
    assert give(world, breakpoint=stop(app).id).breakpoints[0].next == ("c",)


def test_a_node_that_pauses_itself_gets_a_new_id_each_time(store, t):
    def pause(state):
        raise GraphInterrupt

    world, app = paused(store, t.line(("a", t.node("a", pause))).compile())
    first = stop(app).id
    for _ in range(2):
        give(world, breakpoint=first)
    assert t["a"] == 2


@pytest.mark.parametrize(
    "bad", ["yes", {}, {"decisions": []}, {"decisions": [{"type": "maybe"}]}, {"decisions": ["approve"]}]
)
def test_a_malformed_approval_leaves_the_question_open(store, t, bad):
    @tool
    def refund(order: str) -> str:
        """Refund."""
        t["refund"] += 1
        return "refunded"

    model = ScriptedModel(script=[[("refund", {"order": "A"})]])
    agent = create_agent(model, [refund], middleware=[HumanInTheLoopMiddleware({"refund": True})])
    world = World(store, {"g": agent})
    (question,) = (world.app().submit("g", {"messages": ["hi"]}, thread_id="t"), world.drain()) and (
        world.app().get("t").interrupts
    )
    run = give(world, {question.id: bad})
    assert (run.status, run.interrupts[0].id, t["refund"]) == ("waiting", question.id, 0)
    assert "was refused" in run.error and not world.dead_letters()
    assert (give(world, {question.id: {"decisions": [{"type": "approve"}]}}).status, t["refund"]) == (
        "done",
        1,
    )


@pytest.mark.parametrize("through", ["node", "subgraph", "task", "inner node"])
def test_an_answer_on_which_the_node_raises_is_refused_and_leaves_no_trace(store, t, through):
    before = onceward.effect(lambda: t.update(["before"]), name="before")
    echo = t.line(("echo", lambda state: {"log": [state["n"]]})).compile()
    ways = {
        "subgraph": lambda answer: echo.invoke({"n": answer})["log"][0],
        "task": lambda answer: task(lambda it: it)(answer).result(),
    }

    def ask(state):
        before()
        return {"n": int(ways.get(through, str)(interrupt("?")))}

    graph = t.line(("q", ask)).compile()
    world, app = paused(store, t.line(("in", graph)).compile() if through == "inner node" else graph)
    assert give(world, {asked(app)["?"]: "twelve"}).status == "waiting"
    assert (give(world, {asked(app)["?"]: "12"}).values["n"], t["before"]) == (12, 1)


@pytest.mark.parametrize("then", ["answer", "retry"])
def test_a_run_that_dies_after_an_answer_takes_another_or_goes_on_with_the_same(store, t, then):
    def ask(state):
        if (answer := interrupt("?")) == "north" and not t["mended"]:
            raise ConnectionError
        return {"log": [answer]}

    world, app = paused(store, t.line(("q", ask)).compile())
    question = asked(app)["?"]
    for _ in range(2):
        assert (give(world, {question: "north"}).status, asked(app)) == ("dead", {"?": question})
    assert len(world.dead_letters()) == 1
    t["mended"] = 1
    run = app.resume("t", {question: "south"}) if then == "answer" else app.retry("t")
    assert (run.interrupts, run.dead_letter) == ((), None)
    world.drain()
    assert app.get("t").values["log"] == ["south" if then == "answer" else "north"]


def test_an_earlier_answer_of_the_node_can_be_changed_too(store, t):
    def ask(state):
        amount, reason = interrupt("amount"), interrupt("reason")
        return {"log": [int(amount), reason]}

    world, app = paused(store, t.line(("q", ask)).compile(), retries=0)
    give(world, {asked(app)["amount"]: "twelve"})
    assert give(world, {asked(app)["reason"]: "late"}).status == "dead"
    give(world, {asked(app)["amount"]: "12"})
    assert give(world, {asked(app)["reason"]: "lost"}).values["log"] == [12, "lost"]


@pytest.mark.parametrize("sibling", [None, asking("other")])
def test_an_answer_that_a_reducer_refuses_can_be_changed(store, t, sibling):
    builder = t.line(("q", lambda state: {"log": interrupt("?")}))
    world, app = paused(store, (beside(builder, "s", sibling) if sibling else builder).compile(), retries=1)
    assert give(world, {asked(app)["?"]: "not a list"}).status == "dead"
    assert give(world, {asked(app)["?"]: ["a list"]}).values["log"] == ["a list"]


def test_a_default_that_the_node_cannot_take_makes_a_dead_letter_that_can_be_answered(store, t):
    ask = lambda state: {"n": int(onceward.interrupt("?", timeout=60, default="none"))}
    world, app = paused(store, t.line(("q", ask)).compile())
    assert app.get("t").status == "dead"
    assert give(world, {asked(app)["?"]: "3"}).values["n"] == 3


@pytest.mark.parametrize("second_attempt", ["meets the effect", "fails before it"])
def test_an_answer_that_an_effect_relied_on_cannot_be_changed(store, t, second_attempt):
    pay = onceward.effect(lambda amount: t.update([amount]), name="pay")

    def ask(state):
        amount = interrupt("?")
        if not (t[amount] and second_attempt == "fails before it"):
            pay(amount)
        fail(state)

    world, app = paused(store, t.line(("q", ask)).compile())
    question = asked(app)["?"]
    run = give(world, {question: 5})
    assert (run.status, run.interrupts, t[5]) == ("dead", (), 1)
    with pytest.raises(Refused, match="already answered otherwise"):
        app.resume("t", {question: 6})


@pytest.mark.parametrize("where", ["interrupt_before", "interrupt_after"])
def test_an_answer_does_not_pass_the_breakpoint_of_an_adopted_subgraph(store, t, where):
    gated = t.line("check", "pay", schema=Log).compile(**{where: ["pay" if "before" in where else "check"]})
    graph = beside(t.line(("gated", gated)), "other", asking("?")).compile(InMemorySaver())
    graph.invoke({}, {"configurable": {"thread_id": "t"}})
    world = World(store, {"g": graph})
    run = give(world, {asked(world.app())["?"]: "yes"})
    assert (run.status, len(run.breakpoints), t["pay"]) == ("waiting", 1, 0)
    assert (give(world, breakpoint=run.breakpoints[0].id).status, t["pay"]) == ("done", 1)


@pytest.mark.parametrize("by", ["goto", "send", "router"])
def test_an_answer_that_routes_nowhere_is_refused(store, t, by):
    def ask(state):
        answer = interrupt("?")
        return Command(update={"log": [answer]}, goto={"goto": answer, "send": Send(answer, {})}.get(by, ()))

    builder = t.line(("q", ask)).add_node("yes", t.node("yes"))
    if by == "router":
        builder.add_conditional_edges("q", lambda state: state["log"][-1])
    world, app = paused(store, builder.compile())
    assert "goes to 'Yes'" in give(world, {asked(app)["?"]: "Yes"}).error
    assert (give(world, {asked(app)["?"]: "yes"}).status, t["yes"]) == ("done", 1)

"""A correction changes values and goes on at the step that failed. Skipping and going back are explicit."""

import operator
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.func import task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt

import onceward
from onceward.errors import Refused
from tests.support.graphs import ScriptedModel
from tests.support.world import World

sent = []
BAD, GOOD = "??", "N1"


class Order(TypedDict, total=False):
    code: str
    codes: list
    log: Annotated[list, operator.add]


class Parcel(TypedDict, total=False):
    to: str
    log: Annotated[list, operator.add]


@onceward.effect
def send(what):
    if what == BAD:
        raise onceward.NotApplied("bad postcode")
    sent.append(what)


def does(what):
    """A node with an effect, which also shows each time that it runs."""
    return lambda state: send(what) or sent.append(f"ran {what}") or {"log": [what]}


def ship(state):
    send(state.get("code") or state["to"])


def build(*edges, schema=Order, **nodes):
    builder = StateGraph(schema)
    for name, node in nodes.items():
        builder.add_node(name, node)
    for start, end in edges:
        (builder.add_conditional_edges if callable(end) else builder.add_edge)(start, end)
    return builder


def chain(schema=Order, **nodes):
    return build(*zip([START, *nodes], nodes, strict=False), schema=schema, **nodes)


def around(shipping):
    return chain(charge=does("charge"), ship=shipping, tell=does("tell"))


def routed(charge, router=None, shipping=ship):
    edges = [(START, "charge"), ("ship", "tell"), *([("charge", router)] if router else [])]
    return build(*edges, charge=lambda s: does("charge")(s) and charge(s), ship=shipping, tell=does("tell"))


def inner(schema=Order):
    return chain(schema, label=does("label"), ship=ship).compile()


def side_by_side(shipping=ship):
    edges = (START, "charge"), (START, "ship"), (["charge", "ship"], "tell")
    return build(*edges, charge=does("charge"), ship=shipping, tell=does("tell"))


def to_each(state):
    return [Send("ship", {"to": code}) for code in ("S2", state["code"], "S3")]


async def to_each_later(state):
    return to_each(state)


def nothing(state):
    return None


def quoted(state):
    quote = chain(Parcel, look=lambda it: {"log": [it["to"]]}).compile()
    send(quote.invoke({"to": state["code"]})["log"][0])


SHAPES = {
    "edge": lambda: around(ship),
    "goto": lambda: routed(lambda s: Command(goto="ship")),
    "router that would now choose otherwise": lambda: routed(
        nothing, lambda s: "ship" if s["code"] == BAD else END
    ),
    "sibling": side_by_side,
    "sibling that hands the old value back": lambda: build(
        *((START, "charge"), (START, "ship"), (["charge", "ship"], "tell")),
        charge=chain(pay=does("charge")).compile(),
        ship=ship,
        tell=does("tell"),
    ),
    "join": lambda: build(
        *((START, "charge"), (START, "x"), (["charge", "x"], "ship"), ("ship", "tell")),
        charge=does("charge"),
        x=does("x"),
        ship=ship,
        tell=does("tell"),
    ),
    "router's sends": lambda: routed(nothing, to_each),
    "async router's sends": lambda: routed(nothing, to_each_later),
    "node's send": lambda: routed(lambda s: Command(goto=Send("ship", {"code": s["code"]}))),
    "subgraph": lambda: around(inner()),
    "two deep": lambda: around(chain(deeper=inner()).compile()),
    "called subgraph": lambda: around(lambda s: inner(Parcel).invoke({"to": s["code"]}) and None),
    "sent subgraph": lambda: routed(nothing, lambda s: Send("ship", {"to": s["code"]}), inner(Parcel)),
    "sends in a subgraph": lambda: chain(inner=routed(nothing, to_each).compile()),
    "finished subgraph": lambda: around(quoted),
    "finished task": lambda: around(lambda s: send(task(lambda it: it)(s["code"]).result())),
    "entry router": lambda: build(
        (START, lambda s: ship(s) or "charge"), ("charge", "tell"), charge=does("charge"), tell=does("tell")
    ),
}


class Stopped:
    def __init__(self, store, graph, given=None, **settings):
        sent.clear()
        self.world = World(store, {"g": graph.compile() if hasattr(graph, "compile") else graph}, **settings)
        self.app = self.world.app()
        self.desk = self.app.dead_letters
        self.app.submit("g", given or {"code": BAD}, thread_id="t")
        self.go_on()

    def go_on(self):
        self.world.drain()
        return self.app.get("t")

    def correct(self, values, as_node=None):
        self.app.update_state("t", values, as_node)
        self.app.retry("t")
        return self.go_on()


@pytest.mark.parametrize("shape", SHAPES)
def test_a_correction_reaches_the_work_in_hand_and_repeats_nothing(store, shape):
    run = Stopped(store, SHAPES[shape](), fan_out_batch=2).correct({"code": GOOD})
    assert (run.status, run.error, run.values["code"]) == ("done", None, GOOD)
    assert {"charge", GOOD, "tell"} <= set(sent) and len(sent) == len(set(sent))


def test_a_key_that_only_the_subgraph_has_can_be_corrected(store):
    own = chain(Parcel, look=lambda s: {"to": BAD}, ship=ship).compile()
    stopped = Stopped(store, around(own))
    with pytest.raises(Refused, match="no key 'too'"):
        stopped.correct({"too": GOOD})
    assert stopped.correct({"to": GOOD}).status == "done" and GOOD in sent


def each_code(state):
    return [Send("ship", {"to": code}) for code in state["codes"]]


@pytest.mark.parametrize(
    ("graph", "values", "why"),
    [
        (routed(lambda s: Command(goto=Send("ship", {"to": s["code"]}))), {"code": GOOD}, "holds no copy"),
        (routed(nothing, each_code), {"code": GOOD}, "do not change"),
        (routed(nothing, each_code), {"codes": ["S2"]}, "cannot add or drop"),
        (routed(nothing, each_code), {"codes": [GOOD, "S2"]}, "work of a finished task"),
        (routed(nothing, each_code), {"codes": ["S9", BAD]}, "already finished"),
        (build((START, "a"), (START, "b"), a=lambda s: {"code": "x"}, b=ship), {"code": GOOD}, "would undo"),
    ],
)
def test_a_correction_that_cannot_reach_the_work_is_refused(store, graph, values, why):
    stopped = Stopped(store, graph, {"code": BAD, "codes": ["S2", BAD]})
    frame = stopped.app.get("t").frame
    with pytest.raises(Refused, match=why):
        stopped.correct(values)
    assert stopped.app.get("t").frame == frame


def test_a_subgraph_that_has_built_on_the_old_input_stops_until_the_correction_is_taken_back(store):
    def flaky(state):
        if "mended" not in sent:
            raise onceward.NotApplied("down")

    called = chain(Parcel, label=does("label"), flaky=flaky).compile()
    stopped = Stopped(store, around(lambda s: called.invoke({"log": [s["code"]]}) and None))
    sent.append("mended")
    assert "cannot reach the subgraph in node ship" in stopped.correct({"code": GOOD}).error
    assert stopped.correct({"code": BAD}).status == "done" and sent.count("ran label") == 1


@pytest.mark.parametrize("changed", [True, False])
def test_an_answer_stands_through_a_correction_unless_its_question_changes(store, changed):
    stopped = Stopped(store, around(lambda s: interrupt(s["code"] if changed else "Ship?") and ship(s)))
    (old,) = stopped.app.get("t").interrupts
    stopped.app.resume("t", {old.id: True})
    stopped.go_on()
    run = stopped.correct({"code": GOOD})
    if changed:
        stopped.app.resume("t", {old.id: True})
        assert (stopped.go_on().interrupts[0].value, GOOD in sent) == (GOOD, False)
        stopped.app.resume("t", {run.interrupts[0].id: True})
    assert (stopped.go_on().status, sent.count(GOOD)) == ("done", 1)


@pytest.mark.parametrize("depth", [0, 1])
def test_a_correction_passes_no_breakpoint_and_nor_does_an_approval_of_the_old_values(store, depth):
    gated = chain(label=does("label"), ship=ship).compile(interrupt_before=["ship"])
    stopped = Stopped(store, side_by_side(gated) if depth else gated)
    (old,) = stopped.app.get("t").breakpoints
    stopped.app.update_state("t", {"code": "another"})
    run = stopped.app.update_state("t", {"code": GOOD, "log": ["edited"]})
    assert run.values["log"] == (["edited", "charge"] if depth else ["label", "edited"])
    with pytest.raises(Refused, match="not at breakpoint"):
        stopped.app.resume("t", breakpoint=old.id)
    assert stopped.go_on().status == "waiting"
    stopped.app.resume("t", breakpoint=run.breakpoints[0].id)
    assert stopped.go_on().status == "done" and GOOD in sent and len(sent) == len(set(sent))


@pytest.mark.parametrize("edit", ["arguments", "no call"])
def test_a_tool_call_that_is_edited_at_a_breakpoint_runs_as_edited(store, edit):
    @tool
    def post(code: str) -> str:
        """Post."""
        sent.append(code)
        return "posted"

    model = ScriptedModel(script=[[("post", {"code": BAD})]])
    stopped = Stopped(store, create_agent(model, [post], interrupt_before=["tools"]), {"messages": ["hi"]})
    message = stopped.app.get("t").values["messages"][-1]
    message.tool_calls = [message.tool_calls[0] | {"args": {"code": GOOD}}] if edit == "arguments" else []
    stopped.app.update_state("t", {"messages": [message]})
    stopped.app.resume("t")
    assert (stopped.go_on().status, sent) == ("done", [GOOD] if edit == "arguments" else [])


def test_an_update_as_one_of_several_nodes_keeps_the_others(store):
    stopped = Stopped(store, side_by_side(lambda s: interrupt("?")))
    (gate,) = stopped.app.update_state("t", {"log": ["by hand"]}, "ship").breakpoints
    stopped.app.resume("t", breakpoint=gate.id)
    assert stopped.go_on().values["log"] == ["charge", "by hand", "tell"] and len(sent) == len(set(sent))


def test_an_update_cannot_take_an_unfinished_run_back_over_an_effect(store):
    stopped = Stopped(store, around(ship))
    with pytest.raises(Refused, match="in node charge, which could then happen twice"):
        stopped.correct({"code": GOOD}, START)


def test_an_update_as_the_node_before_cannot_drop_the_rest_of_the_run(store):
    with pytest.raises(Refused, match="would end without ship"):
        Stopped(store, SHAPES["goto"]()).correct({"code": GOOD}, "charge")


def test_an_update_cannot_hand_a_finished_sends_work_to_another(store):
    stopped = Stopped(store, routed(nothing, each_code), {"codes": [BAD, "S2"]})
    with pytest.raises(Refused, match="in node ship, which could then happen twice"):
        stopped.correct({"codes": ["S2"]}, "charge")


def test_a_finished_run_that_is_sent_back_gets_its_effects_results(store):
    stopped = Stopped(store, around(ship), {"code": GOOD})
    stopped.app.update_state("t", {}, "charge")
    stopped.app.submit("g", None, thread_id="t")
    assert (stopped.go_on().status, sent.count("ran tell")) == ("done", 2)
    assert (sent.count(GOOD), sent.count("tell")) == (1, 1)


def test_a_verdict_overrules_an_earlier_steps_effect_and_frees_its_key(store):
    once = onceward.effect(
        lambda order: sent.append(order) or "receipt", key=lambda order: order, name="once"
    )
    stopped = Stopped(store, chain(pay=lambda s: {"log": [once("A")]}, ship=ship))
    app, effect = stopped.app, stopped.app.effects("t")[0].id
    with pytest.raises(Refused, match="already known"):
        app.settle("t", "not_applied", effect_id=effect, overrule=False)
    app.settle("t", "applied", effect_id=effect)
    assert app.effects("t")[0].result == "receipt"
    app.settle("t", "applied", effect_id=effect, result="another")
    app.submit("g", {"code": GOOD}, thread_id="u")
    stopped.go_on()
    assert (app.get("u").values["log"], sent.count("A")) == (["another"], 1)
    follows = app.settle("t", "not_applied", effect_id=effect).follows
    assert "nothing is sent" in follows and "is free" in follows
    app.submit("g", {"code": GOOD}, thread_id="v")
    stopped.go_on()
    assert sent.count("A") == 2


@pytest.mark.parametrize("where", ["the node", "a sibling", "an inner step"])
def test_what_a_verdict_says_will_follow_does(store, where):
    shapes = {
        "the node": chain(ship=lambda s: send("charge") or ship(s)),
        "a sibling": side_by_side(),
        "an inner step": chain(inner=around(ship).compile()),
    }
    stopped = Stopped(store, shapes[where])
    (effect,) = (each.id for each in stopped.app.effects("t") if each.state == "applied")
    again = "is sent again" in stopped.app.settle("t", "not_applied", effect_id=effect).follows
    stopped.app.retry("t")
    assert (stopped.go_on().status, again, sent.count("charge")) == ("dead", where == "the node", 1 + again)
    if again:
        with pytest.raises(Refused, match="could be a repeat"):
            stopped.app.settle("t", "not_applied", effect_id=effect)

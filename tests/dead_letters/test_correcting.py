from typing import TypedDict

import pytest
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send

import onceward
from onceward.errors import Fatal, Refused

sent = []


class Order(TypedDict, total=False):
    address: str
    detour: bool


def send(what):
    sent.append(what)


once_a_call, once_ever = onceward.effect(send), onceward.effect(key=lambda what: what)(send)


def ship(order):
    once_a_call("label")
    if not order.get("address"):
        raise Fatal("no address")


def nothing(order):
    pass


def line(charge=once_a_call, shipping=ship):
    builder = StateGraph(Order).add_node("detour", nothing).add_edge("detour", "ship")
    builder.add_sequence([("check", nothing), ("pay", lambda order: charge("charge")), ("pack", nothing)])
    builder.add_conditional_edges("pack", lambda order: "detour" if order.get("detour") else "ship")
    builder.add_sequence([("ship", shipping), ("tell", nothing)])
    return builder.add_edge(START, "check").compile()


def no_label(order):
    if not order.get("address"):
        raise Fatal("no address")


def nested():
    return line(shipping=StateGraph(Order).add_node("inner", ship).add_edge(START, "inner").compile())


def side_by_side():
    builder = StateGraph(Order).add_node("check", nothing).add_edge(START, "check")
    builder.add_node("pay", lambda order: once_a_call("charge")).add_node(ship).add_edge("ship", END)
    return builder.add_edge("check", "pay").add_edge("check", "ship").compile()


@pytest.mark.parametrize(
    ("graph", "as_node", "detour", "repeats"),
    [
        (line(), None, False, None),
        (line(), "pack", False, None),
        (line(), None, True, None),
        (line(), "pay", False, "ship"),
        (line(), "check", False, "pay"),
        (line(), START, False, "pay"),
        (line(shipping=no_label), None, True, None),
        (line(shipping=no_label), "pay", False, None),
        (line(shipping=no_label), "check", False, "pay"),
        (line(once_ever, no_label), START, False, None),
        (nested(), None, False, None),
        (side_by_side(), None, False, None),
        (side_by_side(), "check", False, None),
    ],
)
def test_a_correction_repeats_no_effect(graph, as_node, detour, repeats):
    sent.clear()
    app = onceward.App({"orders": graph})
    app.submit("orders", {}, thread_id="A")
    app.work(until_idle=True)

    def retry():
        values = {"address": "here", "detour": detour}
        app.dead_letters.retry(app.get("A").dead_letter, values=values, as_node=as_node)

    if repeats:
        with pytest.raises(Refused, match=f"in node {repeats}, which could then happen twice"):
            retry()
    else:
        retry()
    app.work(until_idle=True)
    assert app.get("A").status == ("dead" if repeats else "done")
    assert "charge" in sent and len(sent) == len(set(sent))


def dead(open_office, store, graph):
    sent.clear()
    office = open_office(store)
    office.app = onceward.App({"orders": graph}, backend=office.app.backend)
    office.desk = office.app.dead_letters
    return office, office.fail("A")


def says(what):
    return lambda order: sent.append(what)


def test_a_correction_neither_skips_a_node_nor_ends_the_run(open_office, store):
    office, letter = dead(open_office, store, line())
    with pytest.raises(Refused, match="use `skip`"):
        office.desk.retry(letter, values={}, as_node="ship")
    with pytest.raises(Refused, match="the run would end"):
        office.desk.retry(letter, values={}, as_node="tell")


def test_skipping_says_what_runs_next_and_keeps_the_nodes_beside_it(open_office, store):
    builder = StateGraph(Order).add_node(ship).add_node("pay", says("pay")).add_node("tell", says("tell"))
    builder.add_edge(START, "ship").add_edge(START, "pay").add_edge(["ship", "pay"], "tell")
    office, letter = dead(open_office, store, builder.compile())
    with pytest.raises(Refused, match="yet to finish are: ship"):
        office.desk.skip(letter, "pay")
    assert office.desk.after_skip(letter) == ("tell",) and office.app.get("A").status == "dead"
    for _ in range(2):
        office.desk.skip(letter, values={"address": "by hand"})
        office.work()
    assert (office.app.get("A").values, sorted(sent)) == ({"address": "by hand"}, ["label", "pay", "tell"])
    assert "next: tell" in office.desk.show(letter).actions[-1].detail


def test_skipping_a_node_that_routes_itself_needs_goto(open_office, store):
    builder = StateGraph(Order).add_node("pay", lambda order: once_a_call("charge") or Command(goto="ship"))
    builder.add_node("ship", lambda order: no_label(order) or Command(goto="tell")).add_node(
        "tell", says("tell")
    )
    office, letter = dead(open_office, store, builder.add_edge(START, "pay").compile())
    for goto, why in [
        (None, "say what runs next"),
        ("nowhere", "no node"),
        ("pay", "could then happen twice"),
    ]:
        with pytest.raises(Refused, match=why):
            office.desk.skip(letter, goto=goto)
    assert office.desk.after_skip(letter, goto=END) == ()
    office.desk.skip(letter, goto="tell")
    office.work()
    assert (office.app.get("A").status, sent) == ("done", ["charge", "tell"])


def test_skipping_drops_only_the_sends_that_failed(open_office, store, monkeypatch):
    monkeypatch.setenv("ONCEWARD_FAN_OUT_BATCH", "2")
    builder = StateGraph(Order).add_node("ship", lambda it: no_label(it) or sent.append(it["address"]))
    builder.add_conditional_edges(
        START, lambda _: [Send("ship", {"address": it}) for it in ("a", "", "b", "")]
    )
    office, letter = dead(
        open_office, store, builder.add_node("tell", says("tell")).add_edge("ship", "tell").compile()
    )
    office.desk.skip(letter)
    office.work()
    assert (office.app.get("A").status, sorted(sent)) == ("done", ["a", "b", "tell"])

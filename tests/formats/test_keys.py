"""The exact keys and interrupt ids of release 0.1.0. Never change a literal here.

Receivers and people hold these across an upgrade: a key that moves is a second charge.
"""

import threading
import uuid

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Send, interrupt

import onceward
from tests.support.graphs import ScriptedModel, State, Tally
from tests.support.world import World

# By case: each call's (effect id, idempotency key), and the interrupt ids, sorted.
PINNED = {
    "node": (
        [
            ("21c1e306c61928f0d6a712d396eb6e20", "21c1e306c61928f0d6a712d396eb6e20"),
            ("24401b402a1de73fdec36ce52fab7e51", "24401b402a1de73fdec36ce52fab7e51"),
        ],
        ["cecab56ce7d31a4ae5bf25d2ce88ecca"],
    ),
    "same_call_twice": (
        [
            ("21c1e306c61928f0d6a712d396eb6e20", "21c1e306c61928f0d6a712d396eb6e20"),
            ("c1542e48c603e4c97972044138833448", "c1542e48c603e4c97972044138833448"),
        ],
        ["cecab56ce7d31a4ae5bf25d2ce88ecca"],
    ),
    "send": (
        [
            ("45f7fd0659f3b976a7f2378014358508", "45f7fd0659f3b976a7f2378014358508"),
            ("cfdbb0024ceede018155176999c7c513", "cfdbb0024ceede018155176999c7c513"),
        ],
        ["9dd15e620924cbf76d8a961e550aa2ea", "c15338da924a2f0302081981461455b4"],
    ),
    "tool_node": (
        [
            ("4906f5210ac48669a2924b6d725d5355", "4906f5210ac48669a2924b6d725d5355"),
            ("631bd330a8164acffa64ed70233fa06f", "631bd330a8164acffa64ed70233fa06f"),
        ],
        ["9ae9faa263531bf8e5b03e908ac2ecb8"],
    ),
    "agent": (
        [
            ("d2ffb7b865f2097bff7c1656c9f2fa9f", "d2ffb7b865f2097bff7c1656c9f2fa9f"),
            ("118d0d2df1e68ed12446814cf92ef53b", "118d0d2df1e68ed12446814cf92ef53b"),
        ],
        ["23195b210731d3e5b0fc928ee1020e79", "6152f00bdfca916e6c519d4d4fbc1a93"],
    ),
    "task": (
        [
            ("cb3823adfd2af362f4a60c011b98882c", "cb3823adfd2af362f4a60c011b98882c"),
            ("89be7b89bbec10d9248672e523025fc3", "89be7b89bbec10d9248672e523025fc3"),
            ("4e1d87168a0ea217f2fded8d648a3493", "4e1d87168a0ea217f2fded8d648a3493"),
        ],
        ["64e8c01782223cf3cefe27cc40cca76a"],
    ),
    "subgraph": (
        [("ebe4e344d7c669e30174b83d30a5c34a", "ebe4e344d7c669e30174b83d30a5c34a")],
        ["b0bd628fa13d5dd6c6e271e4630fc81e"],
    ),
    "subgraph_two_deep": (
        [("64503fcdd6e54d708b49468b026d1817", "64503fcdd6e54d708b49468b026d1817")],
        ["bb0ecebe44f3a7a0704a50fddc36f485"],
    ),
    "subgraph_in_tool": (
        [
            ("06d1abc07dfbd8806e3312c04eca2224", "06d1abc07dfbd8806e3312c04eca2224"),
            ("55ac843afd251a32deb97b87ef08df24", "55ac843afd251a32deb97b87ef08df24"),
        ],
        ["1de8672eca829dc66ba975bc5cef45e6", "3526adb88fde1e8c142b4f36cc26aaad"],
    ),
    "business_key": (
        [("994a6fa208124e7e693a3ffa11387926", "a73fa915135ab9a269cf36356c7ad7df")],
        ["cecab56ce7d31a4ae5bf25d2ce88ecca"],
    ),
    "derived_name": (
        [
            ("179368e854cb8a02c9a4bfe97dab5535", "179368e854cb8a02c9a4bfe97dab5535"),
            ("33a5e0807c9f03327add2eea286c4250", "c66451b26c418fee47916c62c54e7669"),
        ],
        ["cecab56ce7d31a4ae5bf25d2ce88ecca"],
    ),
}


@pytest.fixture(autouse=True)
def _no_chance(monkeypatch):
    """Neither depends on how many ids were drawn before."""

    def checkpoint_id(node=None, clock_seq=None):
        return uuid.UUID(f"1f000000-0000-6000-8000-{clock_seq + 2:012x}")

    monkeypatch.setattr(uuid, "uuid4", lambda: uuid.UUID("01234567-89ab-4def-8123-456789abcdef"))
    monkeypatch.setattr("langgraph.checkpoint.base.uuid6", checkpoint_id)
    monkeypatch.setattr("langgraph.pregel._checkpoint.uuid6", checkpoint_id)


def unnamed(what):
    """Its effect is named after this file and this function, so move neither."""
    return onceward.idempotency_key()


def graphs():
    @onceward.effect(idempotent=True, name="charge")
    def charge(what):
        return onceward.idempotency_key()

    @onceward.effect(idempotent=True, name="invoice", key=lambda what: f"order-{what}")
    def invoice(what):
        return onceward.idempotency_key()

    derived = onceward.effect(idempotent=True)(unnamed)
    derived_business = onceward.effect(idempotent=True, key=lambda what: f"order-{what}")(unnamed)

    def pay(*calls):
        for effect, what in calls:
            effect(what)
        interrupt("Go on?")
        return {}

    def node(*calls):
        return Tally().line(("pay", lambda state: pay(*calls))).compile()

    def within(name, graph):
        return Tally().line("before", (name, graph)).compile()

    both = threading.Barrier(2)  # once a call asks, LangGraph drops those that have not started

    @tool
    def buy(what: str):
        """Pay."""
        both.wait(30)
        return pay((charge, what))

    @tool
    def delegate(what: str):
        """Pay in a subgraph."""
        return node((charge, what)).invoke({})

    def agent(function):
        calls = [(function.name, {"what": what}) for what in "ab"]
        return create_agent(ScriptedModel(script=[calls]), [function])

    reply = AIMessage("", tool_calls=[{"name": "buy", "args": {"what": what}, "id": what} for what in "ab"])
    tools = Tally().line(
        ("model", lambda state: {"messages": [reply]}), ("tools", ToolNode([buy])), schema=MessagesState
    )

    sends = StateGraph(State).add_node("pay", lambda state: pay((charge, "ab"[state["n"]])))
    sends.add_conditional_edges(START, lambda state: [Send("pay", {"n": n}) for n in range(2)])

    @task
    def paying(what):
        return pay((charge, what))

    @task
    def charging(what):
        return charge(what)

    @entrypoint()
    def functional(given):
        return charging("a").result(), charging("b").result(), paying("c").result()

    return {
        "node": node((charge, "a"), (charge, "b")),
        "same_call_twice": node((charge, "a"), (charge, "a")),
        "send": sends.compile(),
        "tool_node": tools.compile(),
        "agent": agent(buy),
        "task": functional,
        "subgraph": within("inner", node((charge, "a"))),
        "subgraph_two_deep": within("middle", within("inner", node((charge, "a")))),
        "subgraph_in_tool": agent(delegate),
        "business_key": node((invoice, "a")),
        "derived_name": node((derived, "a"), (derived_business, "b")),
    }


def observe(store, case):
    world = World(store, graphs())
    app = world.app()
    app.submit(case, {"messages": ["go"]}, thread_id="t", request_id="r")
    world.drain()
    run, effects = app.get("t"), sorted(app.effects("t"), key=lambda effect: effect.arguments["what"])
    assert (run.status, run.run_id) == ("waiting", "0123456789ab4def8123456700000001")
    assert [effect.result for effect in effects] == [effect.key for effect in effects]  # as the body saw it
    return [(effect.id, effect.key) for effect in effects], sorted(each.id for each in run.interrupts)


@pytest.mark.parametrize("case", PINNED)
def test_keys_and_interrupt_ids_never_change(store, case):
    assert observe(store, case) == PINNED[case]

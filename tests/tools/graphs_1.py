"""The graphs that wrote `version_1_approvals.jsonl`. Their names and shapes are frozen with it."""

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.graph import START, MessagesState, StateGraph

import onceward
from tests.support.graphs import ScriptedModel


def graphs(shop):
    """`shop.call` gets what is sent, and its key."""

    @onceward.effect(name="charge", idempotent=True)
    def charge(order):
        return shop.call(order, onceward.idempotency_key())

    def pay(order: str):
        """Pay."""
        return shop.call("note") and charge(order)

    model = ScriptedModel(script=[[("pay", {"order": "A"})]])
    agent = create_agent(model, [pay], middleware=[HumanInTheLoopMiddleware({"pay": True})])
    nested = StateGraph(MessagesState).add_node("agent", agent).add_edge(START, "agent").compile()
    return {"flat": agent, "nested": nested}

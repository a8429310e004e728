"""The graphs that wrote `version_1_threads.jsonl`. Their names and shapes are frozen with it."""

from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.config import get_store
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Send, interrupt

import onceward
from tests.support.graphs import ScriptedModel, State

SETTINGS = {"fan_out_batch": 2}


def graphs(t, sent, trouble=lambda where: None):
    """`sent` gets each send's argument and key. The rows' writer failed or crashed in `trouble`."""

    def send(what):
        sent.append((what, onceward.idempotency_key()))
        trouble(f"sending {what}")
        return f"sent {what}"

    @onceward.effect(name="mail")
    def mail(what):
        return send(what)

    @onceward.effect(name="charge", idempotent=True)
    def charge(what):
        return send(what)

    @onceward.effect(name="invoice", idempotent=True, key=lambda what: what)
    def invoice(what):
        return send(what)

    def does(*acts):
        return lambda state: {"log": [said for act in acts if (said := act()) is not None]}

    def around(body, **options):
        return t.line("before", ("act", body), "after").compile(**options)

    def inside(*acts):
        return t.line(("first", does(lambda: mail("first"))), ("second", does(*acts))).compile()

    def calling(name, function):
        return create_agent(ScriptedModel(script=[[(name, {})]], tally=t), [function])

    @tool
    def book():
        """Book, and ask."""
        return f"{mail('booking')}, {interrupt('Confirm?')}"

    clerk = calling("book", book)

    @tool
    def delegate():
        """Hand over to the clerk."""
        return clerk.invoke({"messages": ["book"]})["messages"][-2].content

    @task
    def post(what):
        return mail(what)

    @entrypoint()
    def functional(given):
        first, second = post("one").result(), post("two").result()
        trouble("functional")
        return {"log": [first, second, post("three").result()]}

    fan_out = StateGraph(State).add_node("each", lambda state: {"log": [mail(f"item {state['n']}")]})
    fan_out.add_conditional_edges(START, lambda state: [Send("each", {"n": n}) for n in range(6)])
    fan_out.add_node("after", t.node("after")).add_edge("each", "after")

    def remembering(space):
        def visit(state):
            memory = get_store()
            found = {item.key: item.value["n"] for item in memory.search((space,))}
            memory.put((space,), "visits", {"n": found.get("visits", 0) + 1})
            return {"log": [sorted(f"{key}={n}" for key, n in found.items())]}

        return t.line(("visit", visit))

    seeded = InMemoryStore()
    seeded.put(("seeded",), "visits", {"n": 10})
    seeded.put(("seeded",), "limit", {"n": 99})

    cached = t.line(("square", lambda state: {"log": [state["n"] ** 2]}, {"cache_policy": CachePolicy()}))

    return {
        "asks": around(does(lambda: mail("offer"), lambda: interrupt("Accept?"))),
        "asks_inside": around(inside(lambda: mail("second"), lambda: interrupt("Accept?"))),
        "delegates": calling("delegate", delegate),
        "breakpoint": around(does(lambda: mail("late")), interrupt_before=["act"]),
        "breaks": around(does(lambda: mail("early"), lambda: trouble("breaks"))),
        "mails": around(does(lambda: mail("letter"))),
        "charges": around(does(lambda: charge("card"))),
        "crashes_inside": around(
            inside(lambda: mail("second"), lambda: trouble("inside"), lambda: mail("third"))
        ),
        "functional": functional,
        "sleeps": around(does(lambda: mail("night"), lambda: onceward.sleep(3600), lambda: mail("morning"))),
        "fan_out": fan_out.compile(),
        "invoices": t.line(("act", lambda state: {"log": [invoice(f"order {state['n']}")]})).compile(),
        "remembers": remembering("plain").compile(),
        "seeded": remembering("seeded").compile(store=seeded),
        "cached": cached.compile(cache=InMemoryCache()),
    }

"""One graph that carries out a random plan. A plan is steps, a step is branches, a branch is actions."""

import operator
from typing import Annotated, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.types import Send, interrupt

import onceward
from onceward.effects import scope
from onceward.graphs.registry import Graphs
from tests.simulation.receiver import KEY_LIFETIME, SETTLE_AFTER


def _process():
    return scope.current().backend.store


def _keyed(operation, note):
    return _process().world.receiver.call(_process(), operation, onceward.idempotency_key())


def _plain(operation, note):
    return _process().world.receiver.call(_process(), operation)


def _find(operation, note):
    return _process().world.receiver.find(_process(), operation)


@onceward.effect(idempotent=True, key_lifetime=KEY_LIFETIME, not_applied=ConnectionRefusedError)
def undo_keyed(operation, note, result):
    return _process().world.receiver.call(_process(), operation, onceward.idempotency_key(), result)


@onceward.effect(not_applied=ConnectionRefusedError)
def undo_plain(operation, note, result):
    return _process().world.receiver.call(_process(), operation, None, result)


_KEY = {"idempotent": True, "key_lifetime": KEY_LIFETIME, "undo": undo_keyed}
_LOOKUP = {"lookup": _find, "settle_after": SETTLE_AFTER, "undo": undo_plain}
KINDS = {"key": _KEY, "lookup": _LOOKUP, "neither": {"undo": undo_plain}, "both": _LOOKUP | _KEY}
EFFECTS = {
    kind + suffix: onceward.effect(
        name=f"simulated.{kind}{suffix}", not_applied=ConnectionRefusedError, key=key, **terms
    )(_keyed if "idempotent" in terms else _plain)
    for kind, terms in KINDS.items()
    for suffix, key in (("", None), (" business", lambda operation, note: operation))
}


def _perform(kind, operation, manner):
    if kind == "ask":
        return interrupt(operation)
    if kind == "sleep":
        return onceward.sleep(30)
    if manner == "nested":
        return _inner.invoke({"action": (kind, operation, "")})["outcome"]
    world = _process().world
    note = world.rng.random() < 0.5 if manner == "drifting" and world.stormy else False
    for _ in range(2):  # as a model does: told of a timeout, it calls again
        try:
            return EFFECTS[kind](operation, note)
        except TimeoutError:
            continue
        except onceward.NotApplied:
            if manner != "caught":
                raise
            return "not applied"
    raise TimeoutError


class Inner(TypedDict):
    action: tuple
    outcome: object


class State(TypedDict):
    plan: list
    log: Annotated[list, operator.add]


def _branch(actions):
    return {"log": [(action[1], _perform(*action)) for action in actions]}


def _onward(state):
    if not state["plan"]:
        return END
    branches = state["plan"][0]
    return "single" if len(branches) == 1 else [Send("branch", actions) for actions in branches]


def _build():
    graph = StateGraph(State)
    graph.add_node("single", lambda state: _branch(state["plan"][0][0]) | {"plan": state["plan"][1:]})
    graph.add_node("branch", _branch)
    graph.add_node("join", lambda state: {"plan": state["plan"][1:]})
    graph.add_edge("branch", "join")
    for node in (START, "single", "join"):
        graph.add_conditional_edges(node, _onward)
    return graph.compile()


_inner = StateGraph(Inner).add_node("act", lambda state: {"outcome": _perform(*state["action"])})
_inner = _inner.add_edge(START, "act").compile()
GRAPHS = Graphs({"plan": _build()})


def draw_plan(rng, name, shared_kind):
    def action(operation):
        luck, kind = (
            rng.random(),
            rng.choice(["key", "key", "lookup", "lookup", "neither", "neither", "both"]),
        )
        if luck < 0.07:
            return rng.choice(["ask", "ask", "sleep"]), operation, ""
        if luck < 0.3:
            return f"{shared_kind} business", f"shared {rng.randrange(2)}", ""
        if luck < 0.36:
            return kind, f"{operation} declined", rng.choice(["caught", "caught", ""])
        return kind, operation, rng.choice([""] * 14 + ["caught"] * 4 + ["nested", "drifting"])

    return [
        [
            [action(f"{name}.{step}.{branch}.{n}") for n in range(rng.choice([1, 1, 2]))]
            for branch in range(rng.choice([1] * 10 + [2, 3]))
        ]
        for step in range(rng.choice([1, 1, 1, 1, 2, 2, 3]))
    ]

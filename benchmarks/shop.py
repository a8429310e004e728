"""The graph that the kill benchmark runs: one effect of each kind, sent over HTTP."""

import http.client
import json
import operator
import os
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph

import onceward

LEASE_SECONDS, SETTLE_AFTER = 0.6, 4
KIND_OF = {"charge": "key", "ship": "lookup", "mail": "neither"}


def ask(port, **request):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("POST", "/", json.dumps({"pid": os.getpid(), **request}))
        return json.load(connection.getresponse())
    finally:
        connection.close()


@onceward.effect(idempotent=True)
def charge(port, order):
    return ask(port, verb="apply", call=f"key {order}", key=onceward.idempotency_key())


@onceward.effect(
    lookup=lambda port, order: ask(port, verb="find", call=f"lookup {order}"), settle_after=SETTLE_AFTER
)
def ship(port, order):
    return ask(port, verb="apply", call=f"lookup {order}")


@onceward.effect
def mail(port, order):
    return ask(port, verb="apply", call=f"neither {order}")


class Order(TypedDict):
    port: int
    order: str
    receipts: Annotated[list, operator.add]


def _node(effect):
    return effect.__name__, lambda state: {"receipts": [effect(state["port"], state["order"])]}


shop = (
    StateGraph(Order).add_sequence(list(map(_node, (charge, ship, mail)))).add_edge(START, "charge").compile()
)
GRAPHS = {"shop": shop}


def input_for(port, order):
    return {"port": port, "order": order}


def receipts(order, values):
    """By the ledger's name for each call, the receipt that the run ended with."""
    return dict(zip((f"{kind} {order}" for kind in KIND_OF.values()), values["receipts"], strict=True))


def sequences(order):
    """Its calls are all effects, so one that is made again shows as a duplicate."""
    return []

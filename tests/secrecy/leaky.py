"""Runs that are given a different secret by every way in, and whose errors repeat them all."""

import re
from typing import Any, TypedDict

import httpx
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

import onceward
from onceward.errors import Fatal

PLANTED = re.compile(r"PLANTED\w*")
CONFIG = {"configurable": {"carrier_token": "PLANTEDconfig01"}}
ORDINARY = {"next_page_token": "CiAKGjBpNDd2Nmp2", "total_tokens": 4217}
URL = "https://ann:PLANTEDuser02@carrier.example/send?key=PLANTEDquery03&to=ann"
SHAPES = "sk_live_PLANTEDshape04 https://hooks.slack.com/services/T1/B2/PLANTEDhook05"
KEYS = {"book": "PLANTEDbook06", "send": "PLANTEDsend07", "state": "PLANTEDstate08"}
RESULT = {"booking": "B-1", "access_token": "PLANTEDresult09"}
METADATA = {"team": "north", "client_secret": "PLANTEDmetadata10"}
undone = []


class State(TypedDict, total=False):
    how: str
    password: str
    page: dict[str, Any]


def unbook(to, api_key, result):
    undone.append((result, api_key))
    raise TimeoutError(f"no answer for {api_key}")


@onceward.effect(name="book", undo=unbook)
def book(to, api_key):
    return RESULT


@onceward.effect(name="send")
def send(how, note, api_key):
    said = f"the carrier knows neither {api_key} nor {note}"
    if how == "refused":
        raise onceward.NotApplied(said)
    request = httpx.Request("POST", URL)
    raise httpx.ReadTimeout(f"{said} at {request.url}, {SHAPES}")


def first(state):
    book("ann", KEYS["book"])
    return {"page": ORDINARY}


def second(state, config):
    token = config["configurable"]["carrier_token"]
    if state["how"] == "fatal":
        said = f"neither {token} nor {state['password']} opens {URL}"
        raise Fatal(said, cause=f"no way into {URL}", details={"said": said})
    if state["how"] == "asking":
        interrupt({"question": f"Open {URL}?", "with": token, "api_key": KEYS["send"]})
    send(state["how"], token, KEYS["send"])


graph = StateGraph(State).add_sequence([first, second]).add_edge(START, "first").compile()
THREADS = ("doubt", "refused", "fatal", "asking")


def submit_all(app):
    for how in THREADS:
        start = {"how": how, "password": KEYS["state"]}
        app.submit("leaky", start, thread_id=how, config=CONFIG, metadata=METADATA)

"""Graphs and probes that the saver's tests share."""

import random
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.graph import END, StateGraph, add_messages

from onceward.storage.ports import KeyRange


def extend(state, writes):
    return [*state, *(item for write in writes for item in write)]


REDUCERS = {
    "plain": lambda: add_messages,
    "delta": lambda: DeltaChannel(extend, snapshot_frequency=1000),
    "delta with snapshots": lambda: DeltaChannel(extend, snapshot_frequency=3),
    "transcript": lambda: TranscriptChannel(list),
}


def chat(saver, kind="plain", text=lambda n: f"reply {n}"):
    """Adds a message at each step until there are `until`, and at least one."""

    class State(TypedDict):
        messages: Annotated[list, REDUCERS[kind]()]
        until: int

    def reply(state):
        return {"messages": [AIMessage(text(len(state["messages"])))]}

    builder = StateGraph(State).add_node("reply", reply).set_entry_point("reply")
    builder.add_conditional_edges(
        "reply", lambda s: "reply" if len(s["messages"]) < s.get("until", 0) else END
    )
    return builder.compile(checkpointer=saver)


def kilobyte(seed):
    """Printable noise, which compresses far less than prose does."""
    return "".join(random.Random(seed).choices([chr(code) for code in range(32, 127)], k=1024))


def thread(name="t", **more):
    return {"configurable": {"thread_id": name}, "recursion_limit": 5000, **more}


def texts(snapshot):
    return [message.content for message in snapshot.values.get("messages", [])]


def stored_bytes(store, name="t"):
    return sum(
        len(row.part) + len(row.key) + len(row.value) for row in store.read([KeyRange.under(f"saver/{name}")])
    )


class Watched:
    """A store that logs its calls. `before` and `after` are called with the number of each commit."""

    def __init__(self, store, before=None, after=None):
        self.store, self.calls, self.before, self.after = store, [], before, after

    def commit(self, mutations):
        self.calls.append("commit")
        number = self.calls.count("commit")
        if self.before:
            self.before(number)
        self.store.commit(mutations)
        if self.after:
            self.after(number)

    def __getattr__(self, name):
        self.calls.append(name)
        return getattr(self.store, name)

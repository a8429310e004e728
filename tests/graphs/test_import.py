import json
import sqlite3

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver

from onceward import App
from onceward.graphs.registry import Graphs
from tests.support import projects
from tests.support.commands import onceward, records, refusal
from tests.support.graphs import ScriptedModel
from tests.support.world import World

project = projects.project

AGENT = """
import sqlite3
from contextlib import asynccontextmanager
from typing import TypedDict
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

class State(TypedDict, total=False):
    asks: bool
    said: str

def reply(state, runtime):
    return {"said": f"{interrupt('?')} {runtime.context['tier']}" if state["asks"] else "hello"}

builder = StateGraph(State).add_node(reply).add_edge(START, "reply")
saver = SqliteSaver(sqlite3.connect("old.db", check_same_thread=False))
graph = builder.compile(saver)

@asynccontextmanager
async def open_saver():
    async with AsyncSqliteSaver.from_conn_string("old.db") as saver:
        yield saver
"""


def old_project(project, graph="graph", checkpointer=None):
    """Three threads, of which `c` waits for the returned interrupt."""
    keys = {"checkpointer": {"path": f"./agent.py:{checkpointer}"}} if checkpointer else {}
    project({"langgraph.json": json.dumps({"graphs": {"g": f"agent.py:{graph}"}, **keys}), "agent.py": AGENT})
    old = Graphs.from_file().variable("agent.py:graph")
    for thread in "abc":
        result = old.invoke({"asks": thread == "c"}, {"configurable": {"thread_id": thread}})
    return result["__interrupt__"][0]


@pytest.mark.parametrize("how", [("graph", None), ("builder", "saver"), ("builder", "open_saver")])
def test_import_copies_every_thread_once(project, how):
    asked = old_project(project, *how)
    App().delete("a")
    first = records("""import g --json --context '{"tier": "gold"}'""")
    assert [each["outcome"] for each in first] == ["deleted", "done", "waiting"]
    assert "Adopted: 0 (0 waiting). Deleted: 1. Here already: 2." in onceward("import g").stdout
    app = App()
    app.resume("c", {asked.id: "yes"})
    app.work(until_idle=True)
    assert app.get("c").values["said"] == "yes gold"


def test_one_bad_thread_does_not_stop_the_others(project):
    old_project(project)
    with sqlite3.connect("old.db") as old:
        old.execute("update checkpoints set checkpoint = x'c1' where thread_id = 'a'")
    outcomes = {each["thread_id"]: each["outcome"] for each in records("import g --json", code=1)}
    assert outcomes == {"a": "failed", "b": "done", "c": "waiting"}
    assert "has no thread 'z'" in onceward("import g --thread z", code=1).stderr


@pytest.mark.parametrize(
    ("checkpointer", "said"),
    [(None, "has no checkpointer"), ("gone", "has no variable 'gone'"), ("builder", "not a checkpointer")],
)
def test_a_checkpointer_that_is_not_there_is_named(project, checkpointer, said):
    old_project(project, "builder", checkpointer)
    assert said in refusal("import g")
    if checkpointer:
        assert said in refusal("submit g --thread a --input {}")


@pytest.mark.parametrize("kind", ["SqliteSaver", "InMemorySaver"])
def test_an_approval_inside_a_sub_agent(store, kind):
    calls = []

    def agent(tools, *names, **options):
        return create_agent(ScriptedModel(script=[[(name, {})] for name in names]), tools, **options)

    @tool
    def mail():
        """Mails."""
        calls.append("mail")

    @tool
    def refund():
        """Refunds."""
        calls.append("refund")

    inner = agent([mail, refund], "mail", "refund", middleware=[HumanInTheLoopMiddleware({"refund": True})])

    @tool
    def billing():
        """Delegates."""
        return inner.invoke({"messages": "go"})["messages"][-1].content

    connection = sqlite3.connect(":memory:", check_same_thread=False)
    saver = SqliteSaver(connection) if kind == "SqliteSaver" else InMemorySaver()
    graph = agent([billing], "billing", checkpointer=saver)
    [asked] = graph.invoke({"messages": "hi"}, {"configurable": {"thread_id": "t"}})["__interrupt__"]
    world = World(store, {"g": graph})
    world.app().resume("t", {asked.id: {"decisions": [{"type": "approve"}]}})
    world.drain()
    assert [each.content for each in world.app().get("t").values["messages"]] == ["hi", "", "done", "done"]
    assert calls == ["mail", "refund"]

"""A project that knows nothing of Onceward but its langgraph.json, and a worker that is really killed."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

AGENT = '''
import os, signal, time
from pathlib import Path
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

def record(name):
    with open("ledger", "a") as file:
        print(name, file=file)

def mail():
    """Mail."""
    record("mail")

def pay():
    """Pay, and die long after the mail has gone."""
    record("pay")
    time.sleep(1.5)
    os.kill(os.getpid(), signal.SIGKILL)

def model(state):
    calls = [{"name": name, "args": {}, "id": name} for name in ("mail", "pay")]
    return {"messages": [AIMessage("", tool_calls=calls)]}

graph = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode([mail, pay]))
graph = graph.add_edge(START, "model").add_edge("model", "tools").compile()
'''
WORKER = """
import onceward
app = onceward.App()
app.submit("agent", {"messages": []}, thread_id="t", request_id="r")
app.work(until_idle=True)
print(app.get("t").status)
app.settle("t", "applied", result="paid")
app.retry("t")
app.work(until_idle=True)
print(app.get("t").status)
"""


def test_neither_the_finished_call_nor_the_named_one_runs_again(tmp_path):
    config = {"graphs": {"agent": "./agent.py:graph"}, "onceward": {"tools": {"effects": ["pay"]}}}
    Path(tmp_path, "langgraph.json").write_text(json.dumps(config))
    Path(tmp_path, "agent.py").write_text(AGENT)
    options = {"cwd": tmp_path, "env": os.environ | {"ONCEWARD_LEASE_SECONDS": "2"}, "timeout": 120}
    assert subprocess.run([sys.executable, "-c", WORKER], **options).returncode == -signal.SIGKILL
    second = subprocess.run([sys.executable, "-c", WORKER], capture_output=True, text=True, **options)
    assert (second.stdout.split(), "langgraph.json" in second.stderr) == (["dead", "done"], False), (
        second.stderr
    )
    assert sorted(Path(tmp_path, "ledger").read_text().split()) == ["mail", "pay"]

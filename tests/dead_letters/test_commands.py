import json
import os
import shlex
from pathlib import Path
from unittest import mock

import pytest

from onceward import App
from tests.support import commands, projects
from tests.support.commands import onceward, records, refusal

project, spawn = projects.project, commands.spawn

GRAPH = """
from pathlib import Path
from typing import TypedDict

from langgraph.graph import StateGraph

import onceward

class State(TypedDict, total=False):
    text: str
    receipt: str

def refund(text):
    Path("refunded").write_text(text)

@onceward.effect(undo=refund, name="till.charge")
def charge(text):
    if text == "silence":
        raise TimeoutError
    return "ok"

def pay(state):
    return {"receipt": charge(state["text"])}

def ship(state):
    if state["text"].startswith("fail") and not Path("mended").exists():
        raise RuntimeError(state["text"])

graph = StateGraph(State).add_sequence([pay, ship]).set_entry_point("pay").compile()
"""


@pytest.fixture
def fail(project):
    project({"till.py": GRAPH, "langgraph.json": '{"graphs": {"shop": "./till.py:graph"}}'})
    os.environ["ONCEWARD_RETRIES"] = "0"

    def fail(text="fail"):
        onceward(f"run shop --input {shlex.quote(json.dumps({'text': text}))}", code=1)
        return records("dead-letters list --json")[0]

    return fail


def test_an_incident_is_seen_and_retried_in_one_command(fail):
    first, *_ = [fail() for _ in range(3)]
    [incident] = records("dead-letters incidents --json")
    assert incident["open"] == 3 and first["id"] in onceward(f"dead-letters show {incident['id']}").stdout
    assert "more than 2" in onceward("dead-letters list --limit 2").stderr
    assert "rate must be" in refusal(f"dead-letters retry {incident['id']} --rate nan")
    Path("mended").touch()
    for done in (3, 0):
        [outcome] = records(f"dead-letters retry {incident['id']} --by ana --why mended --json")
        assert outcome["done"] == done
    assert {run["status"] for run in records("list --json")} == {"done"}
    [shown] = records(f"dead-letters show {first['id']} --json")
    assert (shown["actions"][-1]["by"], shown["actions"][-1]["why"]) == ("ana", "mended")


def test_correct_roll_back_and_dismiss(fail):
    [said] = records(f"""dead-letters retry {fail()["id"]} --values '{{"text": "fine"}}' --json""")
    assert said["run_status"] == "done"
    onceward(f"dead-letters roll-back {fail('fail 2')['id']}")
    assert Path("refunded").read_text() == "fail 2"
    onceward(f"dead-letters dismiss {fail()['incident']}")
    closed = records("dead-letters list --closed --json")
    assert [it["how"] for it in closed] == ["dismissed", "rolled_back", "retried"]


def test_show_has_the_traceback_and_the_runbook(fail):
    letter = fail()
    assert "in ship\n" in onceward(f"dead-letters show {letter['id']}").stdout
    assert "A node raised an exception" in onceward(f"dead-letters show {letter['incident']}").stdout


def test_show_has_the_effects_of_a_run_that_is_archived(fail):
    letter = fail()
    onceward(f"dead-letters dismiss {letter['id']}")
    onceward("archive --older-than 0")
    assert "charge  applied" in onceward(f"dead-letters show {letter['id']}").stdout


def test_a_retry_that_dies_again_names_the_new_dead_letter(fail):
    letter = fail()
    assert f"{letter['run_id']}-2" in onceward(f"dead-letters retry {letter['id']}", code=1).stdout
    assert f"{letter['run_id']}-3" in onceward(f"dead-letters retry {letter['incident']}", code=1).stderr


def test_at_a_terminal_dismissing_an_incident_asks_first(fail, monkeypatch):
    incident = fail()["incident"]
    monkeypatch.setattr("onceward.cli.dead_letters.sys", mock.Mock())
    onceward(f"dead-letters dismiss {incident}", code=1)
    assert len(records("dead-letters list --json")) == 1
    onceward(f"dead-letters dismiss {incident} --yes")
    assert records("dead-letters list --json") == []


def test_settle(fail):
    letter = fail("silence")
    assert "first settle" in refusal(f"dead-letters dismiss {letter['id']}")
    assert "--result null" in refusal(f"dead-letters settle {letter['id']} applied")
    onceward(f"""dead-letters settle {letter["id"]} applied --result '"by hand"'""")
    onceward(f"dead-letters retry {letter['id']}")
    assert records(f"show {letter['thread_id']} --json")[0]["values"]["receipt"] == "by hand"


def test_a_message_is_saved_corrected_in_an_editor_and_retried(fail):
    data = b'{"graph": "shop", "input": {"text": "a"}}'
    App().backend.dead_letters.publish(data, {"onceward_reason": "no request_id"})
    [letter] = records("dead-letters list --json")
    assert onceward(f"dead-letters show {letter['id']} --message").stdout_bytes == data
    Path("fixed.json").write_bytes(b"\xef\xbb\xbf" + data[:-1] + b',\r\n"request_id": "r"}\r\n')
    assert (
        records(f"dead-letters retry {letter['id']} --message fixed.json --json")[0]["run_status"] == "done"
    )


def test_an_error_cannot_steer_the_terminal(fail):
    shown = onceward(f"dead-letters show {fail('fail' + chr(27) + '[2J' + chr(0) + chr(13))['id']}").stdout
    assert "[2J" in shown and all(line.isprintable() for line in shown.split("\n"))


def test_a_command_that_ends_with_a_dead_run_tells_someone_first(receivers, fail, spawn):
    receivers.before["pagerduty"] = [500]
    command = spawn("""run shop --input '{"text": "silence"}'""")
    assert command.wait(120) == 1
    assert set(receivers.counts().values()) == {1}


def test_skip_and_overrule(fail):
    fail("fail")
    (letter,) = records("dead-letters list --json")
    assert "say what runs next" in refusal(f"dead-letters skip {letter['id']}")
    assert records(f"dead-letters skip {letter['id']} --goto __end__ --dry-run --json") == [{"next": []}]
    assert records(f"dead-letters skip {letter['id']} --goto __end__ --json")[0]["run_status"] == "done"
    (effect,) = records(f"show {letter['thread_id']} --json")[0]["effects"]
    verdict = f"settle {letter['thread_id']} not-applied --effect {effect['id']}"
    assert "already known to be applied" in refusal(verdict)
    assert "A roll-back will not undo it" in records(f"{verdict} --overrule --json")[0]["follows"]


def test_a_breakpoint_is_passed_by_its_id(project):
    gated = GRAPH.replace("compile()", 'compile(interrupt_before=["pay", "ship"])')
    project({"till.py": gated, "langgraph.json": '{"graphs": {"shop": "./till.py:graph"}}'})
    (gate,) = records("""run shop --thread t --input '{"text": "a"}'""")[0]["breakpoints"]
    assert gate["id"] in str(onceward("show t").stdout)
    for _ in range(2):
        assert records(f"resume t --breakpoint {gate['id']}")[0]["breakpoints"][0]["next"] == ["ship"]

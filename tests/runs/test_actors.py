"""Every command records who acted and why, once, and falls only on the run that it was meant for."""

from typing import TypedDict

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

import onceward
from onceward.dead_letters.topic import in_process
from onceward.errors import Fatal, Refused
from onceward.storage.ports import Backend


class State(TypedDict, total=False):
    value: object


def ask(state):
    return {"value": interrupt("Go?")}


def die(state):
    raise Fatal("no", details={"kind": "recursion_limit"})


@pytest.fixture
def started(store, monkeypatch):
    monkeypatch.setenv("LOGNAME", "dana")
    apps = []

    def start(*nodes, runs=1, **options):
        named = [(f"n{number}", node) for number, node in enumerate(nodes)]
        graph = StateGraph(State).add_sequence(named).add_edge(START, "n0").compile(**options)
        apps.append(app := onceward.App({"g": graph}, backend=in_process(Backend(store))))
        ids = [app.submit("g", {}, thread_id="t").run_id for _ in range(runs)]
        app.work(until_idle=True)
        return app, ids

    yield start
    for app in apps:
        app.dead_letters.flush()


def actions(app, run_id=None):
    return [(it.action, it.by, it.why) for it in app.queries.detail("t", run_id).actions()]


def test_each_command_is_recorded_once_with_who_and_why(started):
    app, _ = started(ask, die)
    answers = {app.get("t").interrupts[0].id: "yes"}
    for who in ("lee", "a repeat"):
        app.resume("t", answers, by=who, why="known\x1b customer")
    app.work(until_idle=True)
    app.update_state("t", {"value": 1})
    for who in ("sam", "a repeat"):
        app.retry("t", by=who)
    app.work(until_idle=True)
    app.dead_letters.retry(app.get("t").dead_letter, by="kim", why="mended")
    app.cancel("t", by="ann")
    version = app.thread("t").version
    app.cancel("t", by="a repeat")
    assert app.thread("t").version == version
    app.roll_back("t", by="max")
    assert actions(app) == [
        ("resumed", "lee", "known\\x1b customer"),
        ("updated", "dana", ""),
        ("retried", "sam", ""),
        ("retried", "kim", "mended"),
        ("cancelled", "ann", ""),
        ("rolled_back", "max", ""),
    ]


@pytest.mark.parametrize(("by", "recorded"), [("lee", '"493817"'), (None, None)])
def test_an_answer_is_recorded_only_with_a_name(started, by, recorded):
    app, _ = started(ask)
    app.resume("t", {app.get("t").interrupts[0].id: "493817"}, by=by)
    [note] = app.queries.detail("t").notes()
    assert note["signed"].get("answer") == recorded


def test_cancelling_a_queued_run_is_recorded_with_that_run(started):
    app, (first, second) = started(ask, runs=2)
    app.cancel("t", second, why="a duplicate")
    assert (actions(app, first), actions(app, second)) == ([], [("cancelled", "dana", "a duplicate")])


def test_with_a_frame_a_repeat_passes_no_second_breakpoint_and_updates_nothing_twice(started):
    app, _ = started(lambda state: {}, lambda state: {}, interrupt_before=["n0", "n1"])
    seen = app.get("t").frame
    app.resume("t", frame=seen)
    app.work(until_idle=True)
    with pytest.raises(Refused, match="moved on"):
        app.resume("t", frame=seen)
    seen = app.get("t").frame
    app.update_state("t", {"value": 1}, frame=seen)
    with pytest.raises(Refused, match="moved on"):
        app.update_state("t", {"value": 2}, frame=seen)
    assert (app.get("t").next, app.get("t").values) == (("n1",), {"value": 1})


def test_a_command_for_one_run_does_not_fall_on_the_next(started):
    app, (first, second) = started(die, runs=2)
    app.cancel("t")
    app.work(until_idle=True)
    with pytest.raises(Refused, match="a later run has started"):
        app.retry("t", first)
    assert (app.get("t").status, actions(app, second)) == ("dead", [])


def test_an_answer_repeated_after_its_run_has_ended_changes_nothing(started):
    app, (first, second) = started(ask, runs=2)
    question = app.get("t", first).interrupts[0].id
    for _ in range(2):
        app.resume("t", {question: "yes"}, run_id=first)
        app.work(until_idle=True)
    with pytest.raises(Refused, match="a later run has started"):
        app.resume("t", {question: "no"}, run_id=first)
    assert (app.get("t").status, len(actions(app, first)), actions(app, second)) == ("waiting", 1, [])


def test_a_failure_that_only_quotes_the_recursion_limit_does_not_lift_it(started):
    app, _ = started(lambda state: {}, die)
    stop = app.thread("t").head.run.cursor.stop
    app.retry("t")
    assert app.thread("t").head.run.cursor.stop == stop is not None

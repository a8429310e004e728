"""The query layer reads what a question needs, and the entry points read nothing for themselves."""

import ast
import operator
from collections import Counter
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.graph import END, START, StateGraph

import onceward
from onceward.errors import NotFound, Refused
from onceward.runs.paging import entry_at, token_of
from onceward.storage.ports import Backend, IndexEntry


class State(TypedDict, total=False):
    left: int
    log: Annotated[list[int], operator.add]


@pytest.fixture
def app(store):
    builder = StateGraph(State).add_node("turn", lambda state: {"left": state["left"] - 1, "log": [1]})
    builder.add_edge(START, "turn").add_conditional_edges("turn", lambda it: "turn" if it["left"] else END)
    return onceward.App({"g": builder.compile()}, backend=Backend(store))


def finished(app, steps, **options):
    run = app.submit("g", {"left": steps}, thread_id="t", config={"recursion_limit": 999}, **options)
    app.work(until_idle=True)
    return run


def rows_read(app, monkeypatch):
    rows, read = Counter(), app.backend.store.read

    def counted(*args, **options):
        found = read(*args, **options)
        rows.update(row.key for row in found)
        return found

    monkeypatch.setattr(app.backend.store, "read", counted)
    return rows


def test_getting_a_run_reads_no_row_twice(app, monkeypatch):
    first, second = finished(app, 1), finished(app, 1)
    rows = rows_read(app, monkeypatch)
    assert app.get("t", first.run_id).run_id == first.run_id
    assert rows == {"head": 1, "r/0000000001": 1}
    rows.clear()
    assert app.get("t", second.run_id).run_id == second.run_id
    assert rows == {"head": 1}


def test_history_is_paged_and_reads_only_what_a_page_needs(app, monkeypatch):
    finished(app, 80)
    whole = app.get_state_history("t")
    assert [state.metadata["step"] for state in whole] == list(range(80, -2, -1))
    rows = rows_read(app, monkeypatch)
    assert app.get_state_history("t", limit=1) == whole[:1]
    assert rows.total() <= 10
    last = whole[59]
    for before in (last, last.config, last.config["configurable"]["checkpoint_id"]):
        rows.clear()
        assert app.get_state_history("t", 3, before=before) == whole[60:63]
        assert rows.total() <= 40
    assert app.get_state_history("t", 0) == app.get_state_history("t", before=whole[-1]) == []
    with pytest.raises(NotFound, match="no checkpoint 'other'"):
        app.get_state_history("t", before="other")
    for bad in ({"limit": -1}, {"limit": "3"}, {"before": 3}, {"before": {"configurable": {}}}):
        with pytest.raises(Refused, match=f"{next(iter(bad))} must be"):
            app.get_state_history("t", **bad)


def test_a_thread_with_no_run_has_an_empty_state_and_refuses_the_rest(app):
    app.threads.create("t", {"user": "ada"})
    assert (app.get_state("t").values, app.get_state("t").next, app.get_state_history("t")) == ({}, (), [])
    for ask in (app.get, app.effects, app.queries.detail, app.cancel, app.resume, app.retry, app.roll_back):
        with pytest.raises(NotFound, match="has no run yet"):
            ask("t")
    with pytest.raises(NotFound, match="has no run yet"):
        app.update_state("t", {"left": 1})
    assert app.runs() == []

    assert finished(app, 1, group="acme").group == "acme"
    app.threads.update("t", {"plan": "pro"}, remove="user")
    assert app.threads.search({"plan": "pro"}, "done") == [app.threads.get("t")]
    assert app.threads.search({"user": "ada"}) == []


def test_a_request_leads_to_its_run_and_its_input(app):
    run = finished(app, 2, request_id="r")
    found = app.queries.request("r")
    assert (found.run_id, found.input.read(), found.state["log"].read()) == (run.run_id, {"left": 2}, [1, 1])
    assert app.queries.request("other") is None


@settings(max_examples=200, derandomize=True)
@given(st.integers(0, 2**63 - 1), st.text(st.characters(min_codepoint=1, codec="utf-8")))
def test_a_page_token_comes_back_as_it_was(rank, part):
    entry = IndexEntry(rank, part, "r/1")
    assert entry_at(token_of(entry)) == entry


@settings(max_examples=300, derandomize=True)
@given(st.lists(st.text(st.characters()) | st.integers().map(str), max_size=4).map(" ".join))
def test_any_other_token_is_refused_or_is_one_that_a_store_takes(token):
    try:
        entry = entry_at(token)
    except Refused:
        return
    assert abs(entry.rank) < 2**63 and b"\0" not in (entry.part + entry.key).encode()


def test_entry_points_touch_no_row():
    """import-linter sees only modules, and the row types share theirs with the ports."""
    package, found = Path(onceward.__file__).parent, []
    allowed = {"Backend", "Clock", "Topic", "Unavailable", "Wake"}
    for path in [path for name in ("cli", "console", "cloud_run") for path in (package / name).rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module == "onceward.storage.ports":
                found += [(path.name, alias.name) for alias in node.names if alias.name not in allowed]
            elif isinstance(node, ast.Call):
                called = tuple(ast.unparse(node.func).split(".")[-2:])
                on_store = called[0] == "store" and called[-1] in ("read", "scan", "count", "commit")
                if on_store or called in [("app", "thread"), ("app()", "thread"), ("queries", "thread")]:
                    found.append((path.name, called))
    assert found == []

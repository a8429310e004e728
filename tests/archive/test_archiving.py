import json
import os
import random
from typing import Annotated, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from onceward import App, telemetry
from onceward.archive import chunks, export, job
from onceward.errors import NotFound, Refused
from onceward.runs.thread import Archived
from onceward.settings import Settings
from onceward.storage.layout import CHECKPOINTS
from onceward.storage.ports import Backend, KeyRange, Put, Row, Unavailable
from onceward.storage.transactions import rows_in
from tests.archive.shop import DAY, charges

AWKWARD = "nul \0, half a pair \ud83d, é, 'quoted'"


def history(app, thread_id):
    return [(each.values, each.next, each.config) for each in app.get_state_history(thread_id)]


def test_a_restored_thread_equals_the_original_and_goes_on(either):
    name = "o'1 `é` %"
    either.order(name, 100, note=[AWKWARD, 2**80, b"\xff"])
    run = either.order(name, 200)
    app = either.app()
    rows, states, listed = either.rows(name), history(app, name), app.runs()
    either.age()
    either.order("recent")

    assert app.archive() == job.ArchiveCounts(archived=1)
    assert either.rows(name) == []
    assert [each.thread_id for each in app.runs()] == ["recent"]
    with pytest.raises(Archived):
        app.get(name)
    found = either.query(
        "SELECT run_id, output FROM archive WHERE kind = 'run' AND graph = 'orders' AND status = 'done'"
        " AND finished_at > '2020-01-01' AND run_number = 2"
    )
    assert [(run_id, json.loads(output)["note"]) for run_id, output in found] == [
        (run.run_id, [AWKWARD, 2**80, "base64:/w=="])
    ]
    assert either.query(
        "SELECT effect_name, effect_state, effect_arguments, effect_result FROM archive"
        " WHERE kind = 'effect' AND run_number = 1"
    ) == [("charge", "applied", '{"cents": 100, "order": null}', '{"receipt": "receipt-100"}')]

    assert app.restore(name) is True
    assert app.restore(name) is False
    assert (either.rows(name), history(app, name), app.runs()[1:]) == (rows, states, listed)
    assert either.order(name, 300).values["log"] == ["receipt-100", "receipt-200", "receipt-300"]
    either.age()
    assert app.archive().archived == 2
    assert either.archived_runs() == [(name, 1), (name, 2), (name, 3), ("recent", 1)]


def test_a_restored_thread_stays_for_another_retention(shop):
    shop.order("a")
    shop.age()
    app = shop.app()
    app.archive()
    app.restore("a")
    assert (app.archive(), shop.archived_runs()) == (job.ArchiveCounts(), [])
    shop.age()
    assert app.archive().archived == 1


@pytest.mark.parametrize("way", ["submit", "start"])
def test_new_input_restores_the_thread_first(shop, way):
    shop.order("a", 100)
    app = shop.app()
    app.archive(0)
    getattr(app, way)("orders", {"cents": 200}, thread_id="a")
    shop.drain()
    assert app.get("a").values["log"] == ["receipt-100", "receipt-200"]


def test_new_input_is_refused_when_the_copy_is_gone_or_altered(shop):
    shop.order("a")
    app = shop.app()
    app.archive(0)
    for damage, said in (("UPDATE archive SET data = x'01'", "altered"), ("DELETE FROM archive", "holds 0")):
        shop.query(damage)
        with pytest.raises(chunks.Incomplete, match=said):
            app.start("orders", {"cents": 200}, thread_id="a")
    assert (charges, shop.rows("a")) == ([100], [])


def test_a_start_message_comes_again_while_the_archive_is_down(shop):
    shop.order("a")
    app = shop.app()
    app.archive(0)
    path = app.settings.home / "archive.db"
    kept = path.read_bytes()
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(Unavailable):
        app.start("orders", {"cents": 200}, thread_id="a", request_id="second")
    path.write_bytes(kept)
    assert app.start("orders", {"cents": 200}, thread_id="a", request_id="second").number == 2


def test_repeated_requests_and_business_keys_outlive_archiving(shop):
    first = shop.order("a", 100, "first", order="A-1")
    last = shop.order("a", 200, "last", order="A-2")
    app = shop.app()
    app.archive(0)
    assert shop.order("b", 100, order="A-1").values["log"] == ["receipt-100"]
    assert app.start("orders", {"cents": 200, "order": "A-2"}, request_id="last").run_id == last.run_id
    assert shop.rows("a") == []
    assert app.start("orders", {"cents": 100, "order": "A-1"}, request_id="first").run_id == first.run_id
    app.archive(0)
    assert app.submit("orders", {"cents": 200, "order": "A-2"}, request_id="last").values == last.values
    shop.drain()
    assert charges == [100, 200]


def test_what_is_unfinished_stays(shop):
    app = shop.app()
    shop.order("waiting", ask=True)
    shop.order("dead", -1)
    shop.order("in doubt", -2)
    app.cancel("in doubt")
    shop.order("in doubt", 5)
    shop.order("unpublished")
    shop.store.commit([Put(Row("t/unpublished", "o/1", b"", 0, "outbox", 1))])
    shop.order("owner", -3, order="A-1")
    app.cancel("owner")
    app.thread("owner").change(lambda change: setattr(change.run, "dead_letter_open", False))
    names = ["dead", "in doubt", "unpublished", "owner"]
    before = [shop.rows(name) for name in names]
    shop.age()

    outcome = app.archive()
    assert (outcome.archived, outcome.held) == (0, 4)
    assert [shop.rows(name) for name in names] == before
    app.resume("waiting", {app.get("waiting").interrupts[0].id: "yes"})
    shop.drain()
    assert app.get("waiting").values["log"] == ["receipt-100", "yes"]


def extend(state, writes):
    return [*state, *(item for write in writes for item in write)]


class Chat(TypedDict):
    messages: Annotated[list, DeltaChannel(extend, snapshot_frequency=1000)]


def chat(node, again=lambda state: "__end__"):
    builder = StateGraph(Chat).add_node("reply", node).add_edge(START, "reply")
    return builder.add_conditional_edges("reply", again).compile()


def test_a_compacted_thread_with_a_delta_channel_loads_whole(either):
    """langchain-ai/langgraph#8531"""
    either.graphs["chat"] = chat(lambda state: {"messages": [len(state["messages"])]})
    app = either.app()
    for number in range(12):
        either.age(31 if number == 10 else 0)
        app.start("chat", {"messages": ["hello"]}, thread_id="c")
        either.drain(app)
    rows, states, values = either.rows("c"), history(app, "c"), app.get("c").values

    assert app.archive() == job.ArchiveCounts(compacted=1)
    assert either.archived_runs() == [("c", number) for number in range(1, 11)]
    left = history(app, "c")
    assert 6 <= len(left) < len(states) / 2
    assert left == states[: len(left)]
    assert either.app().get("c").values == values
    assert app.archive() == job.ArchiveCounts()

    app.submit("chat", {"messages": ["again"]}, thread_id="c")
    either.drain()
    assert app.get("c").values["messages"] == [*values["messages"], "again", 25]
    app.restore("c")
    assert set(rows) < set(either.rows("c"))
    assert history(app, "c")[-len(states) :] == states


def test_a_thread_compacted_after_every_run_keeps_its_state_and_restores_whole(shop):
    """The note is large, so one chain of frames spans several runs."""
    note, app, rows = os.urandom(3000), shop.app(), set()
    shop.order("a", 0, note=note)
    for cents in range(1, 12):
        shop.age()
        shop.order("a", cents)
        rows |= set(shop.rows("a"))
        assert app.archive() == job.ArchiveCounts(compacted=1)
        values = shop.app().get("a").values
        assert (values["note"], len(values["log"])) == (note, cents + 1)
        assert history(app, "a")[0][0] == values
    app.restore("a")
    assert set(shop.rows("a")) == rows


def test_one_long_run_is_compacted_only_up_to_the_cutoff(shop):
    def reply(state):
        return {"messages": [interrupt("more?") if len(state["messages"]) == 40 else "x"]}

    shop.graphs["chat"] = chat(reply, lambda state: "reply" if len(state["messages"]) <= 40 else "__end__")
    app = shop.app()
    shop.age(-40)
    app.submit("chat", {"messages": []}, thread_id="c", config={"recursion_limit": 99})
    shop.drain(app)
    shop.age(40)
    assert app.archive() == job.ArchiveCounts()  # the run is old, but its checkpoints are not
    shop.age()
    before = len(shop.rows("c"))
    assert app.archive() == job.ArchiveCounts(compacted=1)
    assert len(shop.rows("c")) < before / 2
    app.resume("c", {app.get("c").interrupts[0].id: "no"})
    shop.drain()
    assert app.get("c").values["messages"] == [*["x"] * 40, "no"]


@pytest.mark.parametrize("limit", [{"RUNS_PER_COPY": 2}, {"COPY_BYTES": 1}])
def test_a_large_thread_leaves_in_several_copies(shop, monkeypatch, limit):
    monkeypatch.setattr(export, *limit.copy().popitem())
    monkeypatch.setattr(chunks, "PIECE_BYTES", 700)
    for cents in range(7):
        shop.order("a", cents, note=random.Random(cents).randbytes(2000))
    app = shop.app()
    app.submit("orders", {"cents": 7}, thread_id="a")
    app.cancel("a", app.submit("orders", {"cents": 8}, thread_id="a").run_id)
    shop.drain()
    rows = shop.rows("a")
    outcome = app.archive(0)
    assert (outcome.archived, shop.rows("a")) == (1, [])
    assert outcome.compacted >= 3
    assert shop.archived_runs() == [("a", number) for number in range(1, 10)]
    app.restore("a")
    assert shop.rows("a") == rows


def test_a_state_of_many_megabytes_comes_back(either):
    note = os.urandom(5 * 2**19)
    either.order("a", note=note)
    rows, app = either.rows("a"), either.app()
    app.archive(0)
    [(output,)] = either.query("SELECT output FROM archive WHERE kind = 'run'")
    assert "not_shown" in json.loads(output)
    app.restore("a")
    assert either.rows("a") == rows


@settings(max_examples=50)
@given(st.dictionaries(st.text(min_size=1), st.binary(max_size=40)), st.integers(1, 30))
def test_any_rows_survive_being_cut_into_pieces(values, size):
    rows, cut = [Row("t/a", key, value, 0, key[1:] or None, 7) for key, value in values.items()], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "PIECE_BYTES", size)
        cutter = chunks.Cutter(cut.append)
        for row in rows:
            cutter.add(row)
        cutter.flush()
    assert list(chunks.joined("t/a", cut)) == rows


def test_paging_gives_each_row_once(store):
    rows = [Row("t/a", f"{prefix}/{number:03d}", b"x") for prefix in "abc" for number in range(40)]
    store.commit(list(map(Put, rows)))
    assert (
        list(rows_in(store, [KeyRange.under("t/a", "c/"), KeyRange.under("t/a", "a/")]))
        == rows[:40] + rows[80:]
    )


def test_tasks_share_the_threads_in_bounded_batches(shop, monkeypatch):
    monkeypatch.setattr(job, "BATCH_THREADS", 4)
    names = sorted(f"t{number}" for number in range(20))
    for name in names:
        shop.order(name)
    app = shop.app()
    counts = [app.archive(0, task=task, tasks=3).archived for task in range(3)]
    assert sum(counts) == 20
    assert min(counts) > 0
    assert shop.archived_runs() == [(name, 1) for name in names]
    assert shop.query("SELECT count(*), max(lines) FROM batches") == [(sum(-(-n // 4) for n in counts), 12)]


def test_a_thread_costs_few_calls_and_an_archived_one_none(shop):
    for number in range(60):
        shop.order(f"t{number}")
    shop.store.calls.clear()
    shop.app().archive(0)
    assert shop.store.calls["read"] <= 4 * 60 + 7
    assert shop.store.calls["commit"] == 5
    shop.store.calls.clear()
    shop.app().archive(0)
    assert shop.store.calls.total() == 5


def test_a_dry_run_counts_and_changes_nothing(shop):
    for name in "aab":
        shop.order(name)
    shop.age()
    shop.order("b")
    app = shop.app()
    shop.store.calls.clear()
    assert app.archive(dry_run=True) == job.ArchiveCounts(archived=1, compacted=1)
    assert shop.store.calls["commit"] == 0
    assert not (app.settings.home / "archive.db").exists()
    assert app.archive() == job.ArchiveCounts(archived=1, compacted=1)


def test_an_unreadable_thread_stops_only_the_report_of_success(shop, monkeypatch):
    gauges = []
    monkeypatch.setattr(telemetry, "gauge", lambda *args, **labels: gauges.append((*args, labels)))
    for name in "abc":
        shop.order(name)
    good = next(row for row in shop.rows("b") if row.key.startswith("j/"))
    shop.store.commit([Put(good._replace(value=b"\x7f"))])
    assert shop.app().archive(0) == job.ArchiveCounts(archived=2, failed=1)
    assert (shop.archived_runs(), gauges) == ([("a", 1), ("c", 1)], [])
    shop.store.commit([Put(good)])
    shop.app().archive(0)
    assert gauges == [("onceward_job_last_success_seconds", shop.clock.time, {"job": "archive"})]


def test_the_job_needs_no_graph(shop):
    shop.order("a")
    shop.graphs.clear()
    assert shop.app().archive(0).archived == 1


def test_the_retention_is_a_setting(shop, monkeypatch):
    monkeypatch.setenv("ONCEWARD_RETENTION_DAYS", "90")
    shop.order("a")
    shop.clock.time += 90 * DAY - 1
    assert shop.app().archive().archived == 0
    shop.clock.time += 2
    assert shop.app().archive().archived == 1


def test_bad_requests_are_refused(shop):
    app = shop.app()
    for days in (-1, float("nan"), float("inf")):
        with pytest.raises(Refused, match="days"):
            app.archive(days)
    with pytest.raises(Refused, match="no task 2"):
        app.archive(task=2, tasks=2)
    with pytest.raises(NotFound):
        app.restore("nobody")
    on_spanner = Settings(spanner_database="projects/p/instances/i/databases/d")
    with pytest.raises(Refused, match="ONCEWARD_BIGQUERY_DATASET"):
        App({}, settings=on_spanner, backend=Backend(shop.store)).archive()


def test_the_checkpoint_index_leaves_and_returns_with_its_frames(shop):
    def indexed():
        return [row for row in shop.rows("c") if row.key.startswith(CHECKPOINTS)]

    for _ in range(6):
        shop.order("c")
    shop.age()
    shop.order("c", ask=True)
    app, before = shop.app(), indexed()
    past = app.get_state_history("c")
    assert app.archive().compacted == 1
    assert len(indexed()) == len(app.get_state_history("c")) - 1 < len(before) / 2
    app.restore("c")
    assert indexed() == before
    assert [app.get_state("c", it.config["configurable"]["checkpoint_id"]) for it in past[1:]] == past[1:]

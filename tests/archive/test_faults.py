"""The job and a restore, killed or overtaken just before each of their writes."""

import io
from itertools import count

import pytest

from onceward.storage import transactions
from onceward.storage.ports import Unavailable
from tests.archive.shop import charges, die
from tests.support.world import Killed


def kinds(shop):
    return shop.query("SELECT thread_id, kind, count(*) FROM archive GROUP BY 1, 2 ORDER BY 1, 2")


def once_each(names):
    return [(name, kind, 1) for name in sorted(names) for kind in ("data", "effect", "run")]


def test_a_job_killed_at_any_boundary_loses_and_duplicates_nothing(either):
    """Each round has a thread to archive, one to compact, and the copy of a restored one to drop."""
    app, originals = either.app(), {}
    either.order("restored")
    app.archive(0)
    for number in count(1):
        old, busy = f"old{number}", f"busy{number}"
        either.order(old)
        either.order(busy)
        either.age()
        app.restore(f"old{number - 1}" if number > 1 else "restored")
        app.submit("orders", {"cents": 1}, thread_id=busy, delay=10**9)
        either.queue.items.clear()
        originals |= {name: either.rows(name) for name in (old, busy)}
        survived = either.survives(number, lambda app: app.archive())
        app.archive()
        assert either.rows(old) == []
        restored = f"old{number - 1}" if number > 1 else "restored"
        assert kinds(either) == once_each({"restored", *originals} - {restored})
        if survived:
            break
    assert number == 10
    for name, rows in originals.items():
        app.restore(name)
        assert either.rows(name) == rows


def test_new_input_at_any_boundary_is_kept(shop):
    for number in range(1, 7):
        name = f"t{number}"
        shop.order(name, 1)
        shop.age()
        shop.interrupted(number, lambda name=name: shop.order(name, 2)).archive()
        assert shop.app().get(name).values["log"] == ["receipt-1", "receipt-2"]
        assert len(set(shop.archived_runs())) == len(shop.archived_runs())
        shop.app().archive(0)
    assert shop.archived_runs() == [(f"t{number}", run) for number in range(1, 7) for run in (1, 2)]


@pytest.mark.parametrize("tasks", [1, 2])
def test_a_second_job_at_any_boundary_duplicates_nothing(shop, tasks):
    def overlap():
        for task in range(tasks):
            shop.app().archive(0, task=task, tasks=tasks)

    names = []
    for number in range(1, 7):
        names += [f"a{number}", f"b{number}"]
        for name in names[-2:]:
            shop.order(name)
        outcome = shop.interrupted(number, overlap).archive(0)
        assert outcome.superseded == (number > 1)
        assert kinds(shop) == once_each(names)
    assert all(shop.app().restore(name) for name in names)


def test_an_upload_that_arrives_after_a_takeover_is_shut_out(either):
    either.order("a")
    app = either.interrupted(3, lambda: either.app().archive(0))
    app.backend.services.archive.settle = lambda batch: die()  # so it cannot clear up after itself
    with pytest.raises(Killed):
        app.archive(0)
    assert kinds(either) == once_each("a")


@pytest.mark.parametrize(
    "spoil",
    [lambda text: text.partition(b"\n")[2], lambda text: text.replace(b'"data":"', b'"data":"AAAA')],
    ids=["a line is missing", "the bytes differ"],
)
def test_nothing_is_removed_unless_the_batch_arrived_intact(shop, spoil):
    shop.order("a")
    rows, app = shop.rows("a"), shop.app()
    load = app.backend.services.archive.load
    app.backend.services.archive.load = lambda batch, lines: load(
        batch, io.BytesIO(spoil(lines.seek(0) or lines.read()))
    )
    with pytest.raises(Unavailable, match="nothing was removed"):
        app.archive(0)
    assert shop.rows("a") == rows
    shop.app().archive(0)
    assert kinds(shop) == once_each("a")


def test_a_load_that_bigquery_rejects_removes_nothing(shop, bigquery_dataset):
    shop.order("a")
    rows, app = shop.rows("a"), shop.app()
    load = app.backend.services.archive.load
    app.backend.services.archive.load = lambda batch, lines: load(batch, io.BytesIO(b'{"steps": "many"}\n'))
    with pytest.raises(Unavailable, match="checkpoint_archive"):
        app.archive(0)
    assert shop.rows("a") == rows
    shop.app().archive(0)
    assert kinds(shop) == once_each("a")


def test_an_id_used_again_after_the_job_died_halfway_runs_anew(shop):
    """dbos-inc/dbos-transact-py#769"""
    for number in range(1, 7):
        shop.order(f"t{number}", 100)
        assert not shop.survives(number, lambda app: app.archive(0))
        assert shop.order(f"t{number}", 250).values["log"] == ["receipt-100", "receipt-250"]
        shop.app().archive(0)
    assert charges == [100, 250] * 6


@pytest.mark.parametrize("upset", ["killed", "another restore", "a restore and the job"])
def test_a_restore_in_several_commits_is_whole_whatever_happens_between(shop, monkeypatch, upset):
    monkeypatch.setattr(transactions, "BATCH_MUTATIONS", 3)
    shop.order("a")
    rows, app = shop.rows("a"), shop.app()

    def overtake():
        app.restore("a")
        if upset == "a restore and the job":
            app.archive(0)

    for number in range(1, -(-len(rows) // 3) + 1):
        app.archive(0)
        if upset == "killed":
            assert not shop.survives(number, lambda app: app.restore("a"))
            app.archive(0)
            app.restore("a")
        else:
            shop.interrupted(number, overtake).restore("a")
        assert shop.rows("a") == rows
        assert app.get("a").values["log"] == ["receipt-100"]

import re
import sqlite3
from contextlib import closing
from itertools import count

import pytest
import zstandard

from onceward import App
from onceward.errors import NotFound, Refused
from onceward.storage import transactions
from onceward.storage.ports import KeyRange
from tests.archive.shop import charges


def stored(store):
    """Every key and value in the store."""
    with closing(sqlite3.connect(store.path)) as db:
        rows = db.execute("SELECT part || key, value FROM records").fetchall()
    return b"".join(
        key.encode() + (zstandard.decompress(value[1:]) if value[0] == 2 else value) for key, value in rows
    )


def customer(shop, name, cents=4242):
    """A thread with one run in the archive and one in the store."""
    shop.order(name, cents, f"first{cents}", order=f"A{cents}", note="12 Elm Street")
    shop.age()
    shop.order(name, cents + 1, f"second{cents}", order=f"B{cents}")
    assert shop.app().archive().compacted == 1


def test_delete_leaves_nothing_of_the_thread_and_all_of_the_others(either):
    either.order("other")
    rows = either.rows("other")
    customer(either, "ann@example.com")
    app = either.app()
    app.delete("ann@example.com")
    assert either.store.read([KeyRange.under("t/ann@example.com")]) == []
    assert either.query("SELECT DISTINCT thread_id FROM archive") == [("other",)]
    with pytest.raises(NotFound):
        app.delete("ann@example.com")
    app.restore("other")
    assert either.rows("other") == rows


def test_requests_and_business_keys_are_blank_but_still_stop_a_repeat(shop):
    customer(shop, "ann@example.com")
    app = shop.app()
    traces = (b"ann@example.com", b"Elm Street", b"receipt-424")
    assert all(trace in stored(shop.store) for trace in traces)
    app.delete("ann@example.com")
    left = stored(shop.store) + (app.settings.home / "archive.db").read_bytes()
    assert [trace for trace in traces if trace in left] == []

    for request_id in ("first4242", "second4242"):
        with pytest.raises(Refused, match="since deleted"):
            shop.order("ann@example.com", 4242, request_id)
    for order, cents in (("A4242", 4242), ("B4242", 4243)):
        run = shop.order(order, cents, order=order)
        assert (run.status, "since deleted" in run.error) == ("dead", True)
    assert charges == [4242, 4243]


def test_a_restored_thread_loses_its_old_copy_too(shop):
    customer(shop, "ann@example.com")
    shop.app().restore("ann@example.com")
    shop.app().delete("ann@example.com")
    assert b"ann@example.com" not in stored(shop.store)
    assert shop.query("SELECT * FROM archive") == []


def test_its_dead_letters_go_too(shop):
    app = App(shop.graphs)
    app.submit("orders", {"cents": -1, "note": "12 Elm Street"}, thread_id="ann@example.com")
    app.work(until_idle=True)
    letter = app.get("ann@example.com").dead_letter
    app.settle("ann@example.com", "not_applied")
    app.cancel("ann@example.com")
    assert app.dead_letters.show(letter)
    app.delete("ann@example.com")
    with pytest.raises(NotFound):
        app.dead_letters.show(letter)
    assert not re.search(b"ann@example.com|Elm Street", stored(app.backend.store))


def test_a_result_that_another_thread_made_is_left_alone(shop):
    shop.order("maker", order="A-1")
    shop.order("sharer", order="A-1")
    shop.app().delete("sharer")
    assert shop.order("third", order="A-1").values["log"] == ["receipt-100"]


@pytest.mark.parametrize("then", ["delete", "use the id"])
def test_a_deletion_killed_at_any_boundary_is_finished_later(shop, then):
    """dbos-inc/dbos-transact-py#769. Killed before its first write, it has not begun."""
    for number in count(2):
        name, cents = f"customer{number:02d}", 1000 * number
        shop.app().archive(0)
        customer(shop, name, cents)
        if shop.survives(number, lambda app, name=name: app.delete(name)):
            break
        if then == "delete":
            shop.app().delete(name)
            assert name.encode() not in stored(shop.store)
        else:
            assert shop.order(name, 7).values == {"cents": 7, "log": ["receipt-7"]}
        assert f"receipt-{cents}".encode() not in stored(shop.store)
        assert name not in dict(shop.archived_runs())
    assert number > 9


def test_a_thread_deleted_while_it_is_being_archived_leaves_no_copy(shop):
    for number in range(1, 7):
        shop.order("a")
        shop.interrupted(number, lambda: shop.app().delete("a")).archive(0)
        assert shop.store.read([KeyRange.under("t/a")]) == []
        assert number == 1 or shop.query("SELECT * FROM archive") == []


def test_a_thread_deleted_during_a_restore_stays_deleted(shop, monkeypatch):
    monkeypatch.setattr(transactions, "BATCH_MUTATIONS", 3)
    shop.order("a")
    shop.app().archive(0)
    with pytest.raises(NotFound):
        shop.interrupted(2, lambda: shop.app().delete("a")).restore("a")
    assert shop.rows("a") == []


def test_a_slow_second_deletion_spares_the_next_thread_with_that_id(shop):
    def overtake():
        shop.app().delete("a")
        shop.order("a", 2)
        shop.app().archive(0)

    for number in range(1, 6):
        shop.order("a", 1)
        shop.interrupted(number, overtake).delete("a")
        shop.app().restore("a")
        assert shop.app().get("a").values["log"] == ["receipt-2"]


def test_an_unfinished_thread_is_refused(shop):
    app = shop.app()
    shop.order("a", -1)
    with pytest.raises(Refused, match="cancel it first"):
        app.delete("a")
    app.cancel("a")
    with pytest.raises(Refused, match="settle dead letter"):
        app.delete("a")
    app.settle("a", "not_applied")
    app.delete("a")
    assert shop.rows("a") == []


def test_delete_needs_the_archive_that_was_used(shop, monkeypatch, bigquery_dataset):
    shop.order("a")
    shop.app().archive(0)
    monkeypatch.delenv("ONCEWARD_BIGQUERY_DATASET")
    with pytest.raises(Refused, match=bigquery_dataset):
        shop.app().delete("a")


def test_a_thread_whose_copy_has_expired_can_be_deleted(shop, caplog):
    shop.order("a")
    shop.app().archive(0)
    shop.query("DELETE FROM archive")
    shop.app().delete("a")
    assert shop.store.read([KeyRange.under("t/a")]) == []
    assert "left as they are" in caplog.text

"""What the Spanner store does on the wire."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

from onceward.backends.google import spanner_schema
from onceward.backends.google.spanner import SpannerStore
from onceward.errors import OncewardError, Unstorable
from onceward.storage.ports import Check, Delete, Insert, KeyRange, Put, Row, Swap, Unavailable
from tests.support.rpc_proxy import RpcProxy

ROW = Row("p", "a", b"value", 1, "lane")
ALL = [KeyRange.under("p")]


@pytest.fixture
def wire(spanner_store, spanner_emulator):
    with RpcProxy(spanner_emulator) as proxy:
        store = SpannerStore(spanner_store.database, emulator=proxy.address)
        assert proxy.calls == []
        store.read(ALL)
        proxy.calls.clear()
        yield store, proxy


def test_each_call_is_one_rpc(wire):
    store, proxy = wire
    store.commit(
        [Insert(ROW), Check("p", "a", 1), Swap(ROW._replace(version=2), 1), Delete(KeyRange("q", ""))]
    )
    store.read([*ALL, KeyRange("q", "")])
    store.scan(["lane", "other"], limit=5)
    store.count(["lane", "other"], limit=5)
    assert proxy.calls == ["Commit", "StreamingRead", "ExecuteStreamingSql", "ExecuteStreamingSql"]


@pytest.mark.parametrize("code", [StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.INTERNAL])
def test_a_commit_whose_reply_is_lost_is_not_replayed(wire, code):
    store, proxy = wire
    proxy.fail_next("Commit", code, applied=True)
    with pytest.raises(Unavailable):
        store.commit([Insert(ROW)])
    assert proxy.calls == ["Commit"]
    assert store.read(ALL) == [ROW]


def test_what_surely_wrote_nothing_is_tried_again(wire):
    store, proxy = wire
    proxy.fail_next("Commit", StatusCode.ABORTED)
    proxy.fail_next("Commit", StatusCode.NOT_FOUND, "Session not found: it expired")
    proxy.fail_next("StreamingRead", StatusCode.UNAVAILABLE)
    store.commit([Insert(ROW)])
    assert store.read(ALL) == [ROW]
    assert proxy.calls == ["Commit", "Commit", "CreateSession", "Commit", "StreamingRead", "StreamingRead"]


def test_a_commit_over_the_limit_is_refused_unsent(wire):
    store, proxy = wire
    with pytest.raises(Unstorable, match="100 MiB"):
        store.commit([Put(Row("p", "a", bytes(76 * 2**20)))])
    assert proxy.calls == []


def assert_asks_for_migration(store):
    for call in (
        lambda: store.read(ALL),
        lambda: store.commit([Check("p", "a", 1)]),
        lambda: store.scan(["lane"], limit=1),
    ):
        with pytest.raises(OncewardError, match=r"^[^\n]*run `onceward migrate`$"):
            call()


def test_a_missing_database_names_the_command_and_racing_migrations_create_it(spanner_name):
    store = SpannerStore(spanner_name)
    assert_asks_for_migration(store)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: SpannerStore(spanner_name).migrate(), range(3)))
    assert store.read(ALL) == []


def test_the_client_librarys_database_serves_too(spanner_database):
    store = SpannerStore.of(spanner_database)
    assert_asks_for_migration(store)
    store.migrate()
    large = ROW._replace(value=b"x" * 11 * 2**20)
    store.commit([Insert(large)])
    assert bool(store.read(ALL) == [large])
    assert store.count(["lane"], limit=5) == 1


def test_an_upgrade_keeps_the_rows(spanner_name, monkeypatch):
    store = SpannerStore(spanner_name)
    with monkeypatch.context() as earlier:
        earlier.delitem(spanner_schema._OBJECTS, spanner_schema.BY_LANE)
        store.migrate()
    store.commit([Insert(ROW)])
    with pytest.raises(OncewardError, match="onceward migrate"):
        store.count(["lane"], limit=5)
    store.migrate()
    assert store.count(["lane"], limit=5) == 1

"""The upgrade of what release 0.1.0 stored, and what that release needs while it still runs."""

import pytest

from onceward.backends.sqlite.store import SqliteStore
from onceward.runs import history, threads
from onceward.runs.checkpoint_index import id_of
from onceward.runs.head_writes import OlderWorkerBusy
from onceward.runs.model import Head
from onceward.runs.submit import Submission, submit
from onceward.runs.upgrade import upgrade
from onceward.storage import transactions
from onceward.storage.envelope import pack, unpack
from onceward.storage.layout import CHECKPOINTS, HEAD, UPGRADING_LANE, thread_part
from onceward.storage.ports import Delete, Insert, KeyRange, Swap, Wake, new_version
from tests.formats.test_threads_of_version_1 import SEEN, THREADS, Upgraded, frozen_rows, load, shown
from tests.support.world import Killed

LEASED = {"crashed-sending", "crashed-in-subgraph", "crashed-in-entrypoint"}
STORED = sorted(set(SEEN) - {"archived"})
# All that release 0.1.0 scans for work, or lists across graphs.
OLD_LANES = ["due", "deadline", "idle"] + [
    f"runs/{status}" for status in ("running", "waiting", "done", "dead", "cancelled", "queued")
]


def world_of(store, after=0):
    world = Upgraded(store)
    load(store, world.app().settings.home)
    world.clock.time += after
    world.backend = world.app().backend
    return world


def rows_of(world, thread, prefix=""):
    return world.store.read([KeyRange.under(thread_part(thread), prefix)])


def format_of(world, thread):
    return {1: 1, 2: 1, 3: 2, 4: 2}[rows_of(world, thread, HEAD)[0].value[0]]


def set_lease(world, thread, lease):
    """As a worker of release 0.1.0 takes or ends one, on the first slot."""
    (row,) = rows_of(world, thread, HEAD)
    head = unpack(row.value, Head)
    head.run.slots[0].lease, head.run.slots[0].due = lease, world.clock.time + 3
    world.store.store.commit([Swap(row._replace(value=pack(head), version=new_version()), row.version)])


def left_over(world):
    return {entry.part[2:] for entry in world.store.scan([*OLD_LANES, UPGRADING_LANE], limit=1000)}


def listed(world, **options):
    return sorted(
        (each.thread_id, each.status) for each in threads.search(world.backend, limit=99, **options)
    )


def assert_indexed(world, name):
    thread = world.app().queries.thread(name)
    past = list(history.checkpoints(thread))
    assert thread.head.fully_upgraded
    assert len(rows_of(world, name, CHECKPOINTS)) == len(past[1:])
    assert [history.snapshot_at(thread, id_of(each)) for each in past] == past


def test_every_thread_is_upgraded_once_and_shows_the_same(store):
    world = world_of(store, after=100)
    statuses = [(name, THREADS[name][0]) for name in STORED]
    assert listed(world) == statuses
    assert listed(world, status="waiting") == [each for each in statuses if each[1] == "waiting"]
    assert {format_of(world, name) for name in SEEN} == {1}

    assert upgrade(world.backend) == (len(STORED), 0)
    assert (left_over(world), listed(world)) == (set(), statuses)
    for name in STORED:
        assert (format_of(world, name), shown(world.app(), name)) == (2, SEEN[name]["shown"])
        assert_indexed(world, name)
        first_run = SEEN[name]["shown"]["runs"][-1]
        assert threads.get(world.backend, name).created_at.isoformat() <= first_run["created_at"]
    world.store.calls.clear()
    assert (upgrade(world.backend), world.store.calls) == ((0, 0), {"scan": 1})


def test_a_checkpoint_is_found_before_its_thread_is_indexed(store):
    world = world_of(store)
    for _ in range(2):
        for checkpoint_id, _, values in SEEN["done"]["shown"]["history"]:
            assert world.app().get_state("done", checkpoint_id).values == values
        threads.update(world.backend, "done", {"owner": "ann"})
    assert listed(world, metadata={"owner": "ann"}) == [("done", "done")]
    assert [name for name, _ in listed(world)] == STORED


@pytest.mark.parametrize("applied", [False, True])
def test_an_upgrade_killed_at_any_commit_leaves_a_thread_that_works(store, monkeypatch, applied):
    monkeypatch.setattr(transactions, "BATCH_MUTATIONS", 1)
    world, name = Upgraded(store), "queued"
    world.backend, app = world.app().backend, world.app()

    def die(commit):
        if applied:
            commit()
        raise Killed

    for number in range(1, 99):
        store.commit([Delete(KeyRange.under(thread_part(name)))])
        store.commit([Insert(row) for row in frozen_rows() if row.part == thread_part(name)])
        world.store.at_commit(number, die)
        try:
            upgrade(world.backend)
            break
        except Killed:
            pass
        assert (shown(app, name), listed(world)) == (SEEN[name]["shown"], [(name, "waiting")])
        upgrade(world.backend)
        assert (shown(app, name), left_over(world)) == (SEEN[name]["shown"], set())
        assert_indexed(world, name)
    assert number >= 7


def test_a_thread_stays_in_format_1_while_an_old_worker_holds_a_lease(store):
    world, name = world_of(store), "crashed-sending"
    app = world.app()
    assert upgrade(world.backend) == (len(STORED) - len(LEASED), len(LEASED))
    assert left_over(world) == LEASED

    app.submit("invoices", {"n": 3}, thread_id=name)
    before = rows_of(world, name)
    for needs_format_2 in (
        lambda: threads.update(world.backend, name, {"n": 1}),
        lambda: submit(world.backend, Submission.of("invoices", {}, thread_id=name, group="acme")),
        lambda: app.queries.thread(name).change(lambda change: change.append({"v:n": b"1"})),
    ):
        with pytest.raises(OlderWorkerBusy, match="try again"):
            needs_format_2()
    assert rows_of(world, name) == before
    assert format_of(world, name) == 1
    assert {row.lane for row in before if row.key[0] in "hr"} == {"due", "runs/running", "runs/queued"}

    app.cancel(name)  # the old worker must still be able to store a result that comes late
    assert format_of(world, name) == 1
    world.clock.time += 100
    app.sweep()
    assert left_over(world) == set()


def test_no_other_batch_is_claimed_while_an_old_worker_runs_one(store):
    world = world_of(store)
    set_lease(world, "fan-out", 7)
    with pytest.raises(OlderWorkerBusy):
        world.app().invoke(Wake("fan-out"))
    while world.app().step():
        pass
    assert (format_of(world, "fan-out"), world.app().get("not-started").status) == (1, "done")


def test_an_old_workers_claim_that_gets_in_first_stops_the_upgrade(store):
    world, name = world_of(store), "crashed-sending"
    store.commit([Delete(KeyRange.under(thread_part(other))) for other in SEEN if other != name])
    set_lease(world, name, 0)

    def claim_first(commit):
        set_lease(world, name, 7)
        commit()

    world.store.at_commit(1, claim_first)
    assert (upgrade(world.backend), format_of(world, name)) == ((0, 1), 1)


def test_what_an_old_worker_writes_after_the_upgrade_is_picked_up_by_the_sweep(store):
    world = Upgraded(store)
    world.backend = world.app().backend
    assert upgrade(world.backend) == (0, 0)
    load(store, world.app().settings.home)
    assert world.carry_on("not-started").status == "done"
    assert left_over(world) == set()
    assert_indexed(world, "dead")


def test_an_archived_thread_is_upgraded_when_it_is_restored(store):
    world = world_of(store, after=100)
    upgrade(world.backend)
    assert (format_of(world, "archived"), threads.get(world.backend, "archived").archived) == (1, True)
    assert world.app().restore("archived")
    assert (format_of(world, "archived"), ("archived", "done") in listed(world)) == (2, True)
    upgrade(world.backend)
    assert_indexed(world, "archived")


def test_threads_in_format_1_are_archived_and_deleted(store):
    world = world_of(store, after=40 * 86_400)
    app = world.app()
    assert app.archive().archived == 4
    upgrade(world.backend)
    assert {row.key.partition("/")[0] for row in rows_of(world, "done")} == {"archive", "head", "s"}
    assert app.restore("done")
    assert shown(app, "done") == SEEN["done"]["shown"]
    assert_indexed(world, "done")
    for name in ("done", "archived"):
        app.delete(name)
        assert (rows_of(world, name), threads.was_deleted(store, name)) == ([], True)


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_an_upgrade_puts_back_nothing_that_was_deleted_meanwhile(tmp_path, number):
    world = world_of(store := SqliteStore(tmp_path / "db"))
    store.commit([Delete(KeyRange.under(thread_part(other))) for other in SEEN if other != "done"])

    def delete_first(commit):
        world.app().delete("done")
        threads.create(world.backend, "done")
        commit()

    world.store.at_commit(number, delete_first)
    assert upgrade(world.backend) == (0, 0)
    assert {row.key.partition("/")[0] for row in rows_of(world, "done")} == {"head", "s"}


def test_a_thread_that_cannot_be_read_holds_up_no_other(tmp_path, caplog):
    world = world_of(store := SqliteStore(tmp_path / "db"), after=100)
    (head,) = rows_of(world, "done", HEAD)
    store.commit([Swap(head._replace(value=b"\x01\xc1"), head.version)])
    assert (upgrade(world.backend), left_over(world)) == ((len(STORED) - 1, 1), {"done"})
    assert "'done' was not upgraded" in caplog.text


@pytest.mark.parametrize("number", [1, 2])
def test_an_upgrade_puts_back_no_run_that_was_archived_meanwhile(tmp_path, number):
    world = world_of(store := SqliteStore(tmp_path / "db"), after=40 * 86_400)
    store.commit([Delete(KeyRange.under(thread_part(other))) for other in SEEN if other != "done"])
    world.app().submit("invoices", {"n": 3}, thread_id="done")

    def archive_first(commit):
        assert world.app().archive().compacted == 1
        commit()

    world.store.at_commit(number, archive_first)
    assert upgrade(world.backend) == (1, 0)
    assert [run.status for run in world.app().runs()] == ["running"]

import pytest

from onceward.storage import transactions
from onceward.storage.envelope import NewerFormat, pack, unpack
from onceward.storage.ports import Insert, KeyRange, Row, Swap, Unavailable, new_version
from onceward.storage.transactions import attempts, transact


@pytest.fixture
def pauses(monkeypatch):
    seen = []
    monkeypatch.setattr(transactions, "time", type("Time", (), {"sleep": seen.append}))
    return seen


def test_a_plan_is_made_again_from_what_the_other_writer_left(store, pauses):
    store.commit([Insert(Row("p", "n", b"", new_version()))])

    def add(letter):
        (row,) = store.read([KeyRange("p", "n")])
        return [Swap(row._replace(value=row.value + letter, version=new_version()), row.version)]

    def plan():
        mutations = add(b"a")
        if len(mutations[0].row.value) < 4:
            store.commit(add(b"b"))
        return mutations

    transact(store, plan)
    assert (store.read([KeyRange("p", "n")])[0].value, len(pauses)) == (b"bbba", 2)


def test_pauses_are_random_and_grow_to_a_cap_and_the_tries_end(pauses):
    with pytest.raises(Unavailable, match="too many writers are changing the till"):
        list(attempts("the till", 50))
    assert len(set(pauses)) == 48
    assert all(pause <= min(0.001 * 2**n, 0.064) for n, pause in enumerate(pauses))
    assert max(pauses) > 0.016


@pytest.mark.parametrize("record", ["short", "long" * 500])
def test_each_format_has_bytes_of_its_own_and_a_later_one_is_refused(record):
    first, second = pack(record), pack(record, 2)
    assert (first[0], second[0]) in ((1, 3), (2, 4))
    assert unpack(first, str) == unpack(second, str) == record
    with pytest.raises(NewerFormat, match="upgrade"):
        unpack(b"\x05" + first[1:], str)

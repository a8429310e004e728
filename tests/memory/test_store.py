import asyncio
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore

from onceward.errors import Refused, Unstorable
from onceward.state.memory import items
from onceward.state.memory.items import remove_expired_items
from onceward.state.memory.store import open_store
from onceward.storage.ports import KeyRange
from tests.memory.helpers import WORDS, Embedder, durable, keys_of
from tests.support.world import FakeClock

labels = st.sampled_from(["a", "ab", "a/b", "é\ud800", "\U0010ffff"])
namespaces = st.lists(labels, min_size=1, max_size=2).map(tuple)
patterns = st.none() | st.lists(labels | st.just("*"), max_size=2).map(tuple)
keys = st.sampled_from(["", "k", "z\0", "long" * 3000])
values = st.fixed_dictionaries({"n": st.integers(0, 3), "tags": st.sampled_from([("x",), {"deep": 1}, None])})
filters = st.sampled_from([None, {"n": 1}, {"n": {"$gte": 2}}, {"tags": ["x"]}, {"tags": {"deep": 1}}])
pages = {"limit": st.integers(0, 6), "offset": st.integers(0, 3)}
puts = st.tuples(st.just("put"), st.tuples(namespaces, keys, values), st.just({}))
calls = st.one_of(
    st.tuples(st.sampled_from(["get", "delete"]), st.tuples(namespaces, keys), st.just({})),
    puts,
    st.tuples(
        st.just("search"),
        st.tuples(st.lists(labels, max_size=1).map(tuple)),
        st.fixed_dictionaries({"filter": filters, **pages}),
    ),
    st.tuples(
        st.just("list_namespaces"),
        st.just(()),
        st.fixed_dictionaries(
            {"prefix": patterns, "suffix": patterns, "max_depth": st.none() | st.integers(1, 2), **pages}
        ),
    ),
)
names = itertools.count()


def plain(result):
    if isinstance(result, list):
        return [plain(item) for item in result]
    if not hasattr(result, "key"):
        return result
    return type(result), result.namespace, result.key, result.value, getattr(result, "score", None)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(first=st.lists(puts, min_size=6, max_size=12), then=st.lists(calls, min_size=8, max_size=20))
def test_it_answers_as_the_in_memory_store_does(store, monkeypatch, first, then):
    monkeypatch.setattr(items, "PAGE", 2)
    ours, theirs = durable(store, name=str(next(names))), InMemoryStore()
    for method, args, options in [*first, *then, ("search", ((),), {"limit": 100})]:
        known = set(theirs._data)
        assert plain(getattr(ours, method)(*args, **options)) == plain(
            getattr(theirs, method)(*args, **options)
        )
        if method != "put":  # there, merely asking about a namespace creates it
            for namespace in set(theirs._data) - known:
                del theirs._data[namespace]


def test_another_instance_reads_the_same_types_and_times(store):
    clock = FakeClock()
    durable(store, clock).put(("users",), "ann", {"owes": 1})
    clock.time += 5
    asyncio.run(durable(store, clock).aput(("users",), "ann", {"owes": (Decimal("1.10"),)}))
    item = durable(store).get(("users",), "ann")
    assert repr(item.value) == "{'owes': (Decimal('1.10'),)}"
    assert (item.updated_at - item.created_at).seconds == 5
    assert durable(store, name="other").get(("users",), "ann") is None


def test_racing_writers_leave_each_item_once(store):
    def write(n):
        durable(store).put(("shared",), str(n % 3), {"n": n})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(12)))
    assert sorted(item.key for item in durable(store).search(("shared",))) == ["0", "1", "2"]


def test_a_page_reads_only_its_own_items(store, monkeypatch):
    ours = durable(store)
    ours.batch([PutOp(("a",), str(n), {"n": n}) for n in range(450)])
    seen, read = [], store.read
    monkeypatch.setattr(store, "read", lambda *a, **k: seen.extend(rows := read(*a, **k)) or rows)
    assert [item.key for item in ours.search(("a",), limit=3, offset=2)] == ["2", "3", "4"]
    assert len(seen) == 1 + 5 + 5


def test_a_batch_with_a_value_that_cannot_be_stored_writes_nothing(store):
    with pytest.raises(Unstorable, match=r"'a\.bad'.*object"):
        durable(store).batch([PutOp(("a",), "good", {}), PutOp(("a",), "bad", {"client": object()})])
    assert durable(store).search(()) == []


class Reference(InMemoryStore):
    def _insertinmem_store(self, wanted, vectors):  # its own fails on two equal texts in one item
        for paths, vector in zip(wanted.values(), vectors, strict=True):
            for namespace, key, path in paths:
                self._vectors[namespace][key][path] = vector


texts = st.lists(st.sampled_from(WORDS), max_size=3).map(" ".join)
notes = st.fixed_dictionaries({"n": st.integers(0, 2), "text": texts, "tags": st.lists(texts, max_size=2)})
homes = st.sampled_from([("a",), ("a", "b"), ("c",)])
indexed_puts = st.tuples(
    st.just("put"),
    st.tuples(homes, st.sampled_from("pqrs"), notes),
    st.fixed_dictionaries({"index": st.sampled_from([None, None, False, ["tags[*]"], ["absent"]])}),
)
searches = st.tuples(
    st.just("search"),
    st.tuples(st.sampled_from([(), ("a",), ("c",)])),
    st.fixed_dictionaries(
        {"query": st.sampled_from(["tea", "van tea", "cat cat van"]), "filter": filters, **pages}
    ),
)
deletes = st.tuples(st.just("delete"), st.tuples(homes, st.sampled_from("pqrs")), st.just({}))


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    fields=st.sampled_from([None, ["text"], ["text", "tags[*]"]]),
    first=st.lists(indexed_puts, min_size=5, max_size=8),
    then=st.lists(st.tuples(st.integers(0, 2), indexed_puts | searches | deletes), min_size=10, max_size=20),
)
def test_it_searches_by_meaning_as_the_in_memory_store_does(store, monkeypatch, fields, first, then):
    """Three processes take turns. The third has no index, so what it writes is embedded by a later search."""
    monkeypatch.setattr(items, "PAGE", 3)
    index, name = {"dims": 3, "embed": Embedder(), "fields": fields}, str(next(names))
    ours, theirs = (
        [durable(store, name=name, index=i) for i in (index, index, None)],
        Reference(index=index),
    )
    last = 0, ("search", ((),), {"query": "tea", "limit": 100})
    for process, (method, args, options) in [*((1, put) for put in first), *then, last]:
        if method == "put":  # there, an item keeps the vectors of text that it no longer has
            theirs._vectors[args[0]].pop(args[1], None)
        elif method == "delete" and args[0] not in theirs._data:
            continue
        found = getattr(ours[process % 2 if method == "search" else process], method)(*args, **options)
        assert plain(found) == plain(getattr(theirs, method)(*args, **options))


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("embed_is_async", [False, True])
def test_sync_and_async_embed_functions_serve_both_kinds_of_caller(store, awaited, embed_is_async):
    async def embed_later(texts):
        await asyncio.sleep(0)
        return Embedder()(texts)

    async def use():
        durable(store).put(("a",), "old", {"text": "van"})
        if not awaited:  # on a running loop, as a sync call in an async node is
            ours.put(("a",), "new", {"text": "tea", "owes": Decimal(1)})
            return ours.search(("a",), query="tea")
        await ours.aput(("a",), "new", {"text": "tea", "owes": Decimal(1)})
        return await ours.asearch(("a",), query="tea")

    ours = durable(store, index={"dims": 3, "embed": embed_later if embed_is_async else Embedder()})
    assert [(item.key, item.score) for item in asyncio.run(use())] == [("new", 1), ("old", 0)]


def test_items_are_embedded_once_for_each_index(store):
    def found(**index):
        return keys_of(durable(store, index={"dims": 3, **index}).search(("a",), query="tea", limit=1))

    durable(store).put(("a",), "x", {"text": "van", "title": "tea"})
    durable(store).put(("a",), "y", {"text": "tea", "title": "cat"})
    durable(store).put(("a",), "secret", {"text": "tea tea"}, index=False)
    embed = Embedder()
    assert found(embed=embed, fields=["text"]) == found(embed=embed, fields=["text"]) == ["y"]
    assert embed.texts == ["tea", "van", "tea", "tea"]
    assert found(embed=embed, fields=["title"]) == ["x"]
    assert found(embed=lambda texts: [[1, t == "van"] for t in texts], fields=["text"]) == ["y"]
    assert found(embed=lambda texts: [[1, t == "cat"] for t in texts], fields=["text"]) == ["x"]


def test_a_changed_function_that_gives_the_same_vectors_costs_one_page(store):
    def search(key):
        embed = Embedder()
        index = {"embed": lambda texts: key and embed(texts)}
        assert len(durable(store, index=index).search(("a",), query="tea", limit=200)) == 150
        return len(embed.texts) - 1

    durable(store).batch([PutOp(("a",), str(n), {"text": f"tea {n}"}) for n in range(150)])
    assert [search("old key"), search("old key"), search("new key")] == [150, 0, 64]


def test_a_later_search_reads_only_the_vectors_that_changed(store, monkeypatch):
    reader, other = (durable(store, index={"embed": Embedder()}) for _ in range(2))
    other.batch([PutOp(("a",), str(n), {"text": "van"}) for n in range(50)])
    reader.search(("a",), query="tea")
    other.put(("a",), "7", {"text": "tea"})
    other.put(("elsewhere",), "k", {"text": "tea"})
    other.delete(("a",), "0")
    seen, read = [], store.read
    monkeypatch.setattr(store, "read", lambda *a, **k: seen.extend(rows := read(*a, **k)) or rows)
    assert keys_of(reader.search(("a",), query="tea", limit=2)) == ["7", "1"]
    assert sum(row.key.startswith("v/") for row in seen) == 1


@pytest.mark.parametrize("searches_between", [False, True])
def test_a_process_stays_right_through_many_changes_and_a_trimmed_log(store, monkeypatch, searches_between):
    monkeypatch.setattr(items, "_LOG_SHARDS", 1)
    monkeypatch.setattr(items, "_LOG_KEPT", 3)
    reader, other = (durable(store, index={"embed": Embedder()}) for _ in range(2))
    other.batch([PutOp(("a",), str(n), {"text": "van"}) for n in range(12)])
    reader.search(("a",), query="tea")
    for n in range(12):
        other.put(("a",), str(n), {"text": "tea" if n == 1 else "cat"})
        if searches_between:
            assert len(reader.search(("a",), query="tea", limit=20)) == 12
    assert keys_of(reader.search(("a",), query="tea", limit=2)) == ["1", "0"]
    assert len(store.read([KeyRange.under("memory/", "l/")])) == 3


@pytest.mark.parametrize(
    ("embed", "error"),
    [
        (lambda texts: [], "0 vectors for 1 texts"),
        (lambda texts: [1.0], "a list of numbers"),
        (lambda texts: [[float("nan")]], "not finite"),
    ],
)
def test_bad_vectors_are_refused_and_nothing_is_written(store, embed, error):
    with pytest.raises(Refused, match=error):
        durable(store, index={"embed": embed}).put(("a",), "k", {})
    assert durable(store).search(()) == []


def test_an_item_expires_unless_it_is_read(store):
    clock = FakeClock()
    ours = durable(store, clock, index={"embed": Embedder()}, ttl={"default_ttl": 10})
    for key in ("got", "found", "peeked", "rewritten"):
        ours.put(("a",), key, {"text": "tea" if key == "found" else "van"})
    ours.put(("a",), "short", {}, ttl=1)
    ours.put(("a",), "lasting", {}, ttl=None)
    clock.time += 9 * 60
    assert ours.get(("a",), "short") is None
    assert ours.get(("a",), "got") and ours.get(("a",), "peeked", refresh_ttl=False)
    assert keys_of(ours.search(("a",), query="tea", limit=1)) == ["found"]
    ours.put(("a",), "rewritten", {}, ttl=None)
    clock.time += 2 * 60
    left = {"got", "found", "rewritten", "lasting"}
    assert set(keys_of(ours.search(("a",), refresh_ttl=False))) == left
    assert set(keys_of(ours.search(("a",), query="van", refresh_ttl=False))) == left
    assert ours.sweep_ttl() == 2
    assert [len(store.read([KeyRange.under("memory/", kind)])) for kind in "iov"] == [4, 4, 4]


def test_reading_does_not_refresh_if_so_configured(store):
    clock = FakeClock()
    ours = durable(store, clock, ttl={"default_ttl": 1, "refresh_on_read": False})
    ours.put(("a",), "k", {})
    clock.time += 59
    assert ours.get(("a",), "k")
    clock.time += 1
    assert ours.get(("a",), "k") is None


def test_the_sweep_spares_an_item_written_again_since_its_scan(store, monkeypatch):
    clock, scan = FakeClock(), store.scan
    ours = durable(store, clock)
    ours.put(("a",), "k", {}, ttl=1)
    clock.time += 61
    monkeypatch.setattr(store, "scan", lambda *a, **k: (scan(*a, **k), ours.put(("a",), "k", {"n": 2}))[0])
    assert remove_expired_items(store, clock.time) == 1
    assert ours.get(("a",), "k").value == {"n": 2}


@pytest.mark.parametrize("ttl", [0, -1, "5", float("nan")])
def test_a_bad_ttl_is_refused(tmp_path, ttl):
    with pytest.raises(Refused, match="minutes above 0"):
        open_store(tmp_path / "memory.db").put(("a",), "k", {}, ttl=ttl)


def test_numpy_is_imported_only_for_a_search_by_meaning(tmp_path):
    program = """
import sys
from onceward.state.memory.store import open_store
store = open_store("memory.db", index={"embed": lambda texts: [[1.0] for text in texts]})
store.put(("a",), "k", {})
assert store.search(("a",)) and "onceward.state.memory.vectors" not in sys.modules
assert store.search(("a",), query="q") and "onceward.state.memory.vectors" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)

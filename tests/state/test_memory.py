import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import TypedDict

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langchain_core.embeddings import DeterministicFakeEmbedding
from langgraph.graph import StateGraph
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy

from onceward.errors import Unstorable
from onceward.state.memory import store as langgraph_store
from onceward.state.memory.store import DurableCache, DurableStore, Unsupported
from onceward.state.node_cache import remove_expired
from onceward.storage.ports import Clock, KeyRange


class Stopped(Clock):
    time = 1_800_000_000.0

    def now(self):
        return self.time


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
    return (type(result), result.namespace, result.key, result.value) if hasattr(result, "key") else result


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(first=st.lists(puts, min_size=6, max_size=12), then=st.lists(calls, min_size=8, max_size=20))
def test_it_answers_as_the_in_memory_store_does(store, monkeypatch, first, then):
    monkeypatch.setattr(langgraph_store, "_PAGE", 2)
    ours, theirs = DurableStore(store, name=str(next(names))), InMemoryStore()
    for method, args, options in [*first, *then, ("search", ((),), {"limit": 100})]:
        known = set(theirs._data)
        assert plain(getattr(ours, method)(*args, **options)) == plain(
            getattr(theirs, method)(*args, **options)
        )
        if method != "put":  # there, merely asking about a namespace creates it
            for namespace in set(theirs._data) - known:
                del theirs._data[namespace]


def test_another_instance_reads_the_same_types_and_times(store):
    clock = Stopped()
    DurableStore(store, clock).put(("users",), "ann", {"owes": 1})
    clock.time += 5
    asyncio.run(DurableStore(store, clock).aput(("users",), "ann", {"owes": (Decimal("1.10"),)}))
    item = DurableStore(store).get(("users",), "ann")
    assert repr(item.value) == "{'owes': (Decimal('1.10'),)}"
    assert (item.updated_at - item.created_at).seconds == 5
    assert DurableStore(store, name="other").get(("users",), "ann") is None


def test_racing_writers_leave_each_item_once(store):
    def write(n):
        DurableStore(store).put(("shared",), str(n % 3), {"n": n})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(12)))
    assert sorted(item.key for item in DurableStore(store).search(("shared",))) == ["0", "1", "2"]


def test_a_page_reads_only_its_own_items(store, monkeypatch):
    ours = DurableStore(store)
    ours.batch([PutOp(("a",), str(n), {"n": n}) for n in range(450)])
    seen, read = [], store.read
    monkeypatch.setattr(store, "read", lambda *a, **k: seen.extend(rows := read(*a, **k)) or rows)
    assert [item.key for item in ours.search(("a",), limit=3, offset=2)] == ["2", "3", "4"]
    assert len(seen) == 1 + 5 + 3


def test_what_it_cannot_do_is_refused_by_name(store):
    ours = DurableStore(store)
    with pytest.raises(Unsupported, match="vector search"):
        ours.search(("a",), query="pizza")
    with pytest.raises(NotImplementedError, match="TTL"):
        ours.put(("a",), "k", {}, ttl=5)
    with pytest.raises(Unsupported, match="vector search"):
        DurableStore.replacing(
            InMemoryStore(index={"dims": 2, "embed": DeterministicFakeEmbedding(size=2)}), store
        )
    with pytest.raises(Unstorable, match=r"'a\.bad'.*object"):
        ours.batch([PutOp(("a",), "good", {}), PutOp(("a",), "bad", {"client": object()})])
    assert ours.search(()) == []


def test_a_preloaded_store_is_copied_once(store):
    original = InMemoryStore()
    for key in "abc":
        original.put(("faq",), key, {"text": key})
    first = DurableStore.replacing(original, store)
    first.put(("faq",), "a", {"text": "edited"})
    first.delete(("faq",), "b")
    original.put(("faq",), "d", {"text": "d"})
    found = DurableStore.replacing(original, store).search(("faq",), query="ignored, as in the original")
    assert [item.value["text"] for item in found] == ["edited", "c", "d"]


def test_a_cached_node_runs_once_across_workers_until_it_expires(store):
    class State(TypedDict):
        n: int
        pair: tuple

    clock, runs = Stopped(), []

    def worker():
        builder = StateGraph(State)
        builder.add_node(
            "slow", lambda s: runs.append(1) or {"pair": (1, 2)}, cache_policy=CachePolicy(ttl=60)
        )
        return builder.set_entry_point("slow").compile(cache=DurableCache(store, clock))

    assert worker().invoke({"n": 1}) == asyncio.run(worker().ainvoke({"n": 1})) == {"n": 1, "pair": (1, 2)}
    assert len(runs) == 1
    clock.time += 60
    worker().invoke({"n": 1})
    assert len(runs) == 2
    worker().clear_cache()
    worker().invoke({"n": 1})
    assert len(runs) == 3


def test_only_expired_cache_entries_are_removed(store):
    clock = Stopped()
    cache = DurableCache(store, clock)
    cache.set({(("n",), "soon"): (1, 10), (("n",), "later"): (2, 100), (("n",), "never"): (3, None)})
    assert remove_expired(store, clock.time + 50) == 1
    assert len(store.read([KeyRange.under("cache/")])) == 2
    assert cache.get([(("n",), "later"), (("n",), "soon")]) == {(("n",), "later"): 2}

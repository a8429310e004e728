import asyncio
import json
import sqlite3

import pytest
from langgraph.config import get_store
from langgraph.store.base.embed import EmbeddingsLambda
from langgraph.store.memory import InMemoryStore
from langgraph.store.sqlite import SqliteStore as TheirStore

from onceward.backends.sqlite.store import SqliteStore
from onceward.errors import Refused
from onceward.graphs.registry import Graphs
from onceward.state import codec
from onceward.state.memory import items
from onceward.state.memory.index import SemanticIndex
from onceward.state.memory.items import item_key
from onceward.state.memory.store import open_store
from onceward.storage.envelope import pack
from onceward.storage.keys import path
from onceward.storage.ports import Delete, Insert, KeyRange, Put, Row, new_version
from tests.memory.helpers import Embedder, app_of, graph_of, keys_of, run
from tests.support.world import Killed, World

HOME = ("notes",)


def note(state):
    """Writes the note that it is given, and returns the keys of all."""
    get_store().put(HOME, state["given"], {"text": state["given"]})
    return {"got": sorted(keys_of(get_store().search(HOME)))}


def seeded(index=None, **texts):
    store = InMemoryStore(index=index)
    for key, text in texts.items():
        store.put(HOME, key, {"text": text})
    return store


def memory(store, name, **graphs):
    """The graph's store, in a process that has just started."""
    return app_of(store, **graphs).store_for(name)


def own(store, name="g", **seeds):
    return memory(store, name, **{name: graph_of(store=seeded(**seeds))})


def shared(store):
    return app_of(store).store


def texts(found):
    return {item.key: item.value["text"] for item in found.search(HOME, limit=100)}


def grouped(*groups):
    """Each group of names holds one store object."""
    stores = {group: InMemoryStore() for group in groups}
    return {name: graph_of(note, store=stores[group]) for group in groups for name in group}


def test_graphs_with_no_store_share_the_apps(store):
    graphs = {"a": graph_of(note), "b": graph_of(note), **grouped("c")}
    app_of(store, **graphs).store.put(HOME, "app", {"text": ""})
    assert [run(store, graphs, name, name) for name in "acb"] == [["a", "app"], ["c"], ["a", "app", "b"]]


@pytest.mark.parametrize("first", ["a", "b"])
def test_only_graphs_with_the_same_store_object_share_in_any_order_and_subset(store, first):
    assert run(store, grouped("ab", "c"), first, "1") == ["1"]
    assert run(store, grouped("c"), "c", "2") == ["2"]
    assert run(store, grouped("b"), "b", "3") == ["1", "3"]
    assert run(store, grouped("c", "a"), "a", "4") == ["1", "3", "4"]
    assert run(store, grouped("d"), "d", "5") == ["5"]
    assert texts(shared(store)) == {}


def test_two_apps_of_one_process_share_a_store_object(store):
    graphs = grouped("ab")
    assert [run(store, {name: graphs[name]}, name, name) for name in "ab"] == [["a"], ["a", "b"]]


def test_a_deploy_joins_and_parts_memories_and_running_processes_follow(store):
    running = own(store, "b")
    running.put(HOME, "b", {"text": ""})
    assert run(store, grouped("a"), "a", "a") == ["a"]
    assert run(store, grouped("ab"), "a", "joined") == ["a", "b", "joined"]
    running.put(HOME, "late", {"text": ""})
    assert run(store, grouped("a", "b"), "a", "only a") == ["a", "b", "joined", "late", "only a"]
    assert run(store, grouped("a", "b"), "b", "only b") == ["a", "b", "joined", "late", "only b"]


def test_a_write_that_races_a_move_lands_in_the_new_memory(store):
    world = World(store, grouped("b"))
    running = world.app().store_for("b")
    own(store, "a")
    world.store.at_commit(1, lambda commit: (memory(store, "a", **grouped("ab")), commit()))
    running.put(HOME, "k", {"text": "kept"})
    assert texts(own(store, "a")) == {"k": "kept"}


def test_the_apps_store_is_that_of_its_graphs_when_they_have_only_one(store):
    run(store, grouped("ab"), "a", "k")
    assert keys_of(app_of(store, **grouped("ab")).store.search(HOME)) == ["k"]
    assert app_of(store, **grouped("ab", "c")).store.search(HOME) == []


@pytest.mark.parametrize("awaited", [False, True])
def test_a_node_that_uses_the_store_object_itself_writes_to_the_database(store, awaited):
    original = InMemoryStore()

    async def anode(state):
        await original.aput(HOME, "k", {"text": "kept"})

    node = anode if awaited else lambda state: original.put(HOME, "k", {"text": "kept"})
    run(store, {"g": graph_of(node, store=original)}, "g")
    assert (texts(own(store)), texts(original)) == ({"k": "kept"}, {})


def test_a_subgraph_has_its_parents_store_as_in_langgraph(store):
    def graph():
        return graph_of(graph_of(note, store=seeded(inner="")), store=seeded(outer=""))

    assert run(store, {"g": graph()}, "g", "k") == graph().invoke({"given": "k"})["got"] == ["k", "outer"]


def test_a_graphs_own_database_store_is_used_as_it_is(store):
    theirs = TheirStore(sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None))
    theirs.setup()

    def node(state):
        assert isinstance(get_store(), TheirStore) and get_store().conn is theirs.conn
        return note(state)

    assert run(store, {"g": graph_of(node, store=theirs)}, "g", "k") == ["k"]
    assert (texts(theirs), texts(shared(store))) == ({"k": "k"}, {})
    assert app_of(store, g=graph_of(store=theirs)).store is theirs
    theirs.conn.close()


def test_a_changed_seed_takes_effect_and_an_unchanged_one_undoes_nothing(store):
    before = dict.fromkeys(["edited", "deleted", "changed", "dropped", "edited, dropped"], "1")
    first = own(store, **before)
    first.put(HOME, "edited", {"text": "mine"})
    first.put(HOME, "edited, dropped", {"text": "mine"})
    first.delete(HOME, "deleted")
    expected = {"edited": "mine", "changed": "2", "edited, dropped": "mine", "new": "1"}
    assert texts(own(store, edited="1", deleted="1", changed="2", new="1")) == expected
    assert texts(own(store)) == expected


def test_seeds_keep_their_vectors_and_what_was_left_out_of_the_index(store):
    embed = Embedder()
    original = seeded({"dims": 3, "embed": embed, "fields": ["text"]}, van="van", tea="tea cat")
    original.put(HOME, "hidden", {"text": "tea"}, index=False)
    original.put(HOME, "tagged", {"text": "cat", "tags": ["tea", "cat"]}, index=["tags[*]"])
    expected = [(item.key, item.score) for item in original.search(HOME, query="tea")]
    embed.texts.clear()
    found = memory(store, "g", g=graph_of(store=original)).search(HOME, query="tea")
    assert ([(item.key, item.score) for item in found], embed.texts) == (expected, ["tea"])
    changed = InMemoryStore(index={"dims": 3, "embed": lambda texts: embed(texts), "fields": ["text"]})
    found = memory(store, "g", g=graph_of(store=changed)).search(HOME, query="tea")
    assert [(item.key, item.score) for item in found] == expected


def test_a_store_built_for_each_run_is_one_memory_and_costs_no_round_trip(store):
    world, embed = World(store, {}), Embedder()
    stores = world.app().worker.prepared.stores
    first = stores.store_for("made", graph_of(store=seeded({"embed": embed}, seed="van")))
    first.put(HOME, "k", {"text": "tea"})
    world.store.calls.clear()
    second = stores.store_for("made", graph_of(store=seeded({"embed": embed}, seed="van")))
    assert not world.store.calls and second.semantic_search is first.semantic_search
    assert keys_of(second.search(HOME, query="tea")) == ["k", "seed"]


def as_first_version(store, key, text, *, seed=False, rewritten=False):
    """The rows that version 0.1 wrote for an item. With no text, it was deleted."""
    row_key, order, at = item_key(HOME, key), f"o/0/{key}", 1_700_000_000.123
    address, value = codec.encode([*HOME, key], name=""), codec.encode({"text": text}, name="")
    rows = [Put(Row("memory/", "n/" + path(HOME), pack("0"))), Delete(KeyRange("memory/", row_key))]
    if text:
        item = pack([order, at, at + rewritten, address, value])
        rows += [
            Insert(Row("memory/", row_key, item, new_version())),
            Put(Row("memory/", order, pack(row_key))),
        ]
    if seed:
        rows.append(Insert(Row("memory/", "s" + row_key[1:], pack(None), new_version())))
    store.commit(rows)


def test_every_graph_reads_the_first_versions_memories_and_no_others_changes(store):
    for key in "xy":
        as_first_version(store, key, "old")
    shared(store).put(HOME, "x", {"text": "shared"})
    shared(store).put(HOME, "z", {"text": "shared"})
    own(store, "a").delete(HOME, "y")
    assert texts(own(store, "a")) == {"x": "old"}
    assert texts(own(store, "b")) == {"x": "old", "y": "old"}
    assert texts(shared(store)) == {"x": "shared", "y": "old", "z": "shared"}
    shared(store).delete(HOME, "x")
    assert store.read([KeyRange.under("memory/", "p/")]) == []


def test_the_first_versions_seeds_give_way_only_if_nobody_touched_them(store):
    as_first_version(store, "policy", "another graph's", seed=True)
    as_first_version(store, "edited", "mine", seed=True, rewritten=True)
    as_first_version(store, "deleted", None, seed=True)
    assert texts(own(store, policy="ours", edited="1", deleted="1")) == {"policy": "ours", "edited": "mine"}


def test_an_item_rewritten_by_a_first_version_worker_is_embedded_again(store):
    as_first_version(store, "k", "van")
    ours = memory(store, "g", g=graph_of())
    ours = type(ours)(ours.locate, SemanticIndex({"embed": Embedder()}))
    assert ours.search(HOME, query="tea")[0].score == 0
    as_first_version(store, "k", "tea")
    assert ours.search(HOME, query="tea")[0].score == 1


def test_a_file_that_the_first_version_made_without_an_app_opens(tmp_path):
    as_first_version(SqliteStore(tmp_path / "memory.db"), "k", "tea")
    (found,) = open_store(tmp_path / "memory.db", index={"embed": Embedder()}).search(HOME, query="tea")
    assert (found.value, found.score) == ({"text": "tea"}, 1)


def test_a_copy_that_dies_at_any_commit_is_finished_by_the_next_process(store, monkeypatch):
    def die(commit):
        raise Killed

    monkeypatch.setattr(items, "PAGE", 2)
    for key in "xyz":
        as_first_version(store, key, "old")
    for number in range(1, 6):
        name = f"g{number}"
        world = World(store, {name: graph_of(store=seeded(seed="1"))})
        world.store.at_commit(number, die)
        with pytest.raises(Killed):
            world.app().store_for(name)
        assert keys_of(own(store, name, seed="1").search(HOME)) == ["x", "y", "z", "seed"]


PROJECT = """
from contextlib import contextmanager
from langgraph.store.memory import InMemoryStore
from tests.memory.helpers import Embedder, graph_of
plain, other = graph_of(), graph_of(store=InMemoryStore())
embed = Embedder()
async def aembed(texts):
    return embed(texts)
@contextmanager
def custom():
    yield InMemoryStore(index={"embed": embed, "fields": ["title"]})
"""


@pytest.fixture
def project(tmp_path, store):
    def make(**config):
        file = f"./memory_{new_version()}.py"
        (tmp_path / file).write_text(PROJECT)
        graphs = {name: f"{file}:{name}" for name in ("plain", "other")}
        text = json.dumps({"graphs": graphs, "store": config}).replace("FILE", file)
        (tmp_path / "langgraph.json").write_text(text)
        return World(store, Graphs.from_file(tmp_path / "langgraph.json"))

    return make


@pytest.mark.parametrize("embed", ["FILE:embed", "FILE:aembed", "provider:model"])
def test_langgraph_json_gives_an_index_and_a_ttl(project, monkeypatch, embed):
    providers = {"provider:model": EmbeddingsLambda(Embedder())}
    monkeypatch.setattr("langgraph.store.base.embed._get_init_embeddings", lambda: providers.get)
    world = project(index={"embed": embed, "dims": 3, "fields": ["text"]}, ttl={"default_ttl": 1})
    app = world.app()
    for each in (app.store, app.store_for("other")):
        each.put(HOME, "van", {"text": "van", "title": "tea tea"})
        each.put(HOME, "tea", {"text": "tea cat"})
        assert keys_of(each.search(HOME, query="tea")) == ["tea", "van"]
        world.clock.time += 61
        assert each.search(HOME) == []


def test_langgraph_json_can_name_the_store(project):
    ours = project(path="FILE:custom").app().store
    ours.put(HOME, "k", {"title": "tea", "text": "van"})
    assert ours.search(HOME, query="tea")[0].score == 1


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ({"index": {"dims": 3}}, "embed"),
        ({"index": {"embed": "FILE:embed", "fields": "text"}}, "fields"),
        ({"ttl": {"default_ttl": -1}}, "minutes above 0"),
        ({"path": "FILE:plain"}, "must be a BaseStore"),
    ],
)
def test_a_bad_store_key_is_refused_by_name(project, config, error):
    with pytest.raises(Refused, match=error):
        project(**config).app().submit("plain", {})


FACTORIES = """
from langgraph.store.memory import InMemoryStore
from tests.memory.helpers import Embedder, graph_of
from tests.memory.test_graph_stores import note, seeded
TENANTS, ONE = {"acme": InMemoryStore(), "globex": InMemoryStore()}, seeded(seed="1")
def tenant(config): return config["configurable"].get("tenant", "acme")
def fresh(config): return graph_of(note, store=seeded({"embed": Embedder()}, **{tenant(config): "tea"}))
import functools, types
bounded, unbounded = (functools.lru_cache(n)(lambda name: InMemoryStore()) for n in (8, None))
def cached(config): return graph_of(note, store=bounded(tenant(config)))
def cached_for_good(config): return graph_of(note, store=unbounded(tenant(config)))
HIDDEN = types.SimpleNamespace(acme=InMemoryStore(), globex=InMemoryStore())
def hidden(config): return graph_of(note, store=getattr(HIDDEN, tenant(config)))
def by_tenant(config): return graph_of(note, store=TENANTS[tenant(config)])
TWO = InMemoryStore()
def either(config): return graph_of(note, store=TWO if tenant(config) == "acme" else THREE)
THREE = InMemoryStore()
def kept(config): return graph_of(note, store=ONE)
def once(): return graph_of(note, store=ONE)
def handed(runtime): return graph_of(note, store=runtime.store)
"""


def factories(store, *names):
    """A process that has just started."""
    scope = {"__name__": "factories"}
    exec(FACTORIES, scope)
    return World(store, {name: scope[name] for name in names})


def run_for(world, name, tenant, given):
    app = world.app()
    thread = app.submit(name, {"given": given}, config={"configurable": {"tenant": tenant}}).thread_id
    world.drain(app)
    return app.get(thread).values["got"]


def test_seeds_that_a_factory_makes_for_a_run_are_that_runs_alone(store):
    assert run_for(factories(store, "fresh"), "fresh", "acme", "1") == ["1", "acme"]
    assert run_for(factories(store, "fresh"), "fresh", "globex", "2") == ["1", "2", "globex"]
    ours = factories(store, "fresh").app().store
    ours.put(("other",), "mixed", {"text": "tea van"})
    assert keys_of(ours.search((), query="tea", limit=2)) == ["acme", "mixed"]
    assert keys_of(asyncio.run(ours.asearch((), query="tea", limit=1, offset=1))) == ["mixed"]
    assert (ours.get(HOME, "acme").value, ours.list_namespaces()) == ({"text": "tea"}, [HOME, ("other",)])
    ours.put(HOME, "acme", {"text": "mine"})
    assert texts(factories(store, "fresh").app().store) == {"1": "1", "2": "2", "acme": "mine"}


@pytest.mark.parametrize("name", ["by_tenant", "either", "cached", "cached_for_good"])
def test_a_factory_that_keeps_a_store_for_each_tenant_has_a_memory_for_each(store, name):
    turns = [("acme", "1"), ("globex", "2"), ("acme", "3")]
    found = [run_for(factories(store, name), name, *turn) for turn in turns]
    assert found == [["1"], ["2"], ["1", "3"]]


def test_stores_that_cannot_be_told_apart_are_refused_once_that_shows(store):
    world = factories(store, "hidden")
    app = world.app()
    for tenant in ("acme", "acme", "globex"):
        run = app.submit("hidden", {"given": tenant}, config={"configurable": {"tenant": tenant}})
        world.drain(app)
    assert "cannot tell them apart" in app.get(run.thread_id).error


def test_factories_share_the_store_object_or_the_store_that_they_are_handed(store):
    names = "kept", "once", "handed"
    assert [run_for(factories(store, *names), name, "", name) for name in names] == [
        ["kept", "seed"],
        ["kept", "once", "seed"],
        ["handed"],
    ]
    assert texts(factories(store, "handed").app().store) == texts(shared(store)) == {"handed": "handed"}


def test_the_apps_sweep_deletes_expired_items(store):
    world = World(store, grouped("a"))
    world.app().store.put(HOME, "k", {"text": "private"}, ttl=1)
    part = world.app().store.locate().part
    world.clock.time += 61
    world.app().sweep()
    assert store.read([KeyRange.under(part, kind) for kind in "iov"]) == []

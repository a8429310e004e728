import itertools

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from onceward.backends.sqlite.store import SqliteStore
from onceward.errors import Refused
from onceward.saver import StoreSaver, upkeep
from tests.saver.graphs import REDUCERS, Watched, chat, kilobyte, stored_bytes, texts, thread


def talk(store, kind, *turns):
    graph = chat(StoreSaver(store), kind)
    for turn in turns:
        graph.invoke({"messages": [HumanMessage(turn)]}, thread(metadata={"run_id": turn}))
    return texts(graph.get_state(thread()))


@pytest.mark.parametrize("kind", REDUCERS)
def test_the_head_loads_whole_after_pruning(store, kind):
    before = talk(store, kind, "a", "b")
    StoreSaver(store).prune(["t"])
    graph = chat(StoreSaver(store), kind)
    assert [texts(state) for state in graph.get_state_history(thread())] == [before]
    graph.update_state(thread(), None, as_node="__copy__")
    assert talk(store, kind, "c") == [*before, "c", "reply 5"]
    StoreSaver(store).prune(["t"])
    assert talk(store, kind, "d") == [*before, "c", "reply 5", "d", "reply 7"]


@pytest.mark.parametrize("kind", REDUCERS)
def test_deleting_a_run_leaves_the_others_as_they_were(store, kind):
    talk(store, kind, "a", "b", "c", "d")
    graph = chat(StoreSaver(store), kind)
    others = [texts(s) for s in graph.get_state_history(thread()) if s.metadata["run_id"] in "ac"]
    StoreSaver(store).delete_for_runs(["b", "d"])
    assert [texts(state) for state in graph.get_state_history(thread())] == others
    assert texts(graph.get_state(thread())) == others[0]


@pytest.mark.parametrize("kind", ["plain", "transcript"])
def test_pruning_frees_what_only_old_checkpoints_held(store, kind):
    graph = chat(StoreSaver(store), kind, text=kilobyte)
    graph.invoke({"messages": [], "until": 10}, thread())
    graph.invoke({"messages": [RemoveMessage(REMOVE_ALL_MESSAGES)], "until": 1}, thread())
    StoreSaver(store).prune(["t"])
    assert texts(graph.get_state(thread())) == [kilobyte(0)]
    assert stored_bytes(store) < 3000


@pytest.mark.parametrize("kind", ["plain", "delta"])
def test_a_removal_that_dies_at_any_commit_loses_nothing_and_can_be_repeated(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(upkeep, "BATCH_MUTATIONS", 4)
    for fatal in itertools.count(1):
        store = SqliteStore(tmp_path / f"{fatal}.db")
        talk(store, kind, "a", "b", "c")
        graph = chat(StoreSaver(store), kind)

        def states(graph=graph):
            return {
                s.config["configurable"]["checkpoint_id"]: texts(s) for s in graph.get_state_history(thread())
            }

        def die(number, fatal=fatal):
            if number == fatal:
                raise SystemExit

        before = states()
        try:
            StoreSaver(Watched(store, before=die)).delete_for_runs(["b"])
            break
        except SystemExit:
            assert states().items() <= before.items()
        StoreSaver(store).delete_for_runs(["b"])
        assert len(states()) == 6
        assert states().items() <= before.items()
    assert fatal > 5


def test_a_turn_that_lands_during_pruning_is_kept(store):
    talk(store, "delta", "a")
    racing = Watched(store, before=lambda number: number == 1 and talk(store, "delta", "b"))
    StoreSaver(racing).prune(["t"])
    found = chat(StoreSaver(store), "delta").get_state_history(thread())
    assert [texts(state) for state in found] == [["a", "reply 1", "b", "reply 3"]]


@pytest.mark.parametrize("kind", ["delta", "transcript"])
def test_a_copy_lives_on_its_own(store, kind):
    before, saver = talk(store, kind, "a", "b"), StoreSaver(store)
    saver.copy_thread("t", "copy")
    with pytest.raises(Refused, match="'copy' has checkpoints"):
        saver.copy_thread("t", "copy")
    saver.delete_thread("t")
    assert stored_bytes(store) == 0
    result = chat(saver, kind).invoke({"messages": [HumanMessage("c")]}, thread("copy"))
    assert [message.content for message in result["messages"]] == [*before, "c", "reply 5"]


def test_a_deleted_thread_starts_afresh_in_a_process_that_knew_it(store):
    graph = chat(StoreSaver(store))
    graph.invoke({"messages": [HumanMessage("old")]}, thread())
    StoreSaver(store).delete_thread("t")
    graph.invoke({"messages": [HumanMessage("new")]}, thread())
    assert talk(store, "plain") == ["new", "reply 1"]


def test_a_mistaken_prune_is_refused(store):
    with pytest.raises(Refused, match="strategy"):
        StoreSaver(store).prune(["t"], strategy="keep-latest")
    with pytest.raises(Refused, match="list of thread ids"):
        StoreSaver(store).prune("t", strategy="delete")

"""Once per key across runs, and undoing."""

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Send

import onceward
from onceward import NotApplied
from onceward.errors import Refused
from tests.effects.parts import State, chain, logging


def deploy(rig, provider, kind="key", **terms):
    charge = provider.effect(kind, key=lambda what: "order 1", **terms)
    rig.deploy(chain(lambda state: {"log": [charge(state["n"])]}).compile())

    def order(thread, amount=10):
        rig.submit(thread, {"n": amount})
        return rig.work(thread)

    return order


@pytest.mark.parametrize("kind", ["key", "lookup", "neither"])
def test_a_key_used_with_another_amount_is_a_mismatch_and_the_first_still_replays(rig, provider, kind):
    order = deploy(rig, provider, kind)
    assert order("a").values["log"] == ["receipt 10"]
    assert "other arguments" in order("b", 99).error
    assert (order("c").values["log"], len(provider.keys)) == (["receipt 10"], 1)


def test_a_key_is_scoped_to_its_effect(rig, provider):
    charge, ship = (provider.effect("key", name, key=lambda what: 1) for name in ("charge", "ship"))
    rig.run(logging(lambda: [charge("A"), ship("A"), charge("A")]))
    assert provider.applied == ["A", "A"]


def test_others_wait_for_the_owners_outcome(rig, provider):
    order, provider.after = deploy(rig, provider, "neither"), [TimeoutError()]
    assert order("a").status == "dead"
    rig.submit("b", {"n": 10})
    assert [rig.step("b").status for _ in range(10)] == ["running"] * 10
    rig.app.settle("a", "applied", result="by hand")
    assert (rig.work("b").values["log"], provider.applied) == (["by hand"], [10])


def test_a_batch_that_waits_for_a_key_does_not_hide_that_its_owner_is_in_doubt(rig, provider):
    charge, provider.after = provider.effect("neither", key=str), [TimeoutError()]
    graph = StateGraph(State).add_node("branch", lambda what: {"log": [charge(what)]})
    graph.add_conditional_edges(START, lambda state: [Send("branch", "A")] * 2)
    assert rig.run(graph.compile(), fan_out_batch=1).status == "dead"
    rig.app.settle("t", "applied", result="by hand")
    assert (rig.retry().values["log"], provider.applied) == (["by hand"] * 2, ["A"])


def test_a_decline_starts_a_new_generation(rig, provider):
    order, provider.before = deploy(rig, provider), [NotApplied("declined")]
    assert (order("a").status, order("b", 8).status) == ("dead", "done")
    assert len(set(provider.keys)) == 2


def test_an_undo_starts_a_new_generation(rig, provider):
    order = deploy(rig, provider, undo=lambda what, result: provider.call(f"refund of {result}"))
    order("a"), order("b")
    rig.app.roll_back("b")  # it only shared the result
    assert (rig.work("b").rolled_back, provider.applied) == (True, [10])
    rig.app.roll_back("a")
    rig.work("a")
    assert (order("c").status, provider.applied) == ("done", [10, "refund of receipt 10", 10])


def test_a_key_of_none_is_refused(rig, provider):
    charge = provider.effect("key", key=lambda what: None)
    assert "is None" in rig.run(logging(lambda: charge("A"))).error


def test_a_roll_back_undoes_in_reverse_each_once(rig, provider):
    @onceward.effect(idempotent=True)
    async def refund(what):
        provider.call(f"undo {what}", onceward.idempotency_key())

    charge, mail = provider.effect("key", undo=refund), provider.effect("neither", "mail")
    provider.before += [None] * 4 + [NotApplied("no")]
    rig.run(
        logging(lambda: [charge("A"), charge("B")], lambda: [mail("M"), charge("C")], lambda: charge("D"))
    )
    provider.after += [TimeoutError(), None, rig.die]
    rig.app.roll_back("t")
    run = rig.work()
    assert (run.status, run.rolled_back) == ("cancelled", True)
    assert provider.applied == ["A", "B", "M", "C", "undo C", "undo B", "undo A"]
    assert rig.states()[:5] == ["undone", "undone", "applied", "undone", "not_applied"]
    with pytest.raises(Refused, match="rolled back"):
        rig.app.retry("t")


def test_an_undo_in_doubt_goes_to_a_person_and_cannot_be_cancelled(rig, provider):
    order = deploy(rig, provider, undo=lambda what: provider.call("refund"))
    order("a")
    provider.after.append(TimeoutError())
    rig.app.roll_back("a")
    assert rig.work("a").status == "dead"
    with pytest.raises(Refused, match="an undo is under way"):
        rig.app.cancel("a")
    rig.app.settle("a", "applied")
    assert (rig.retry("a").rolled_back, provider.applied) == (True, [10, "refund"])


def test_giving_up_a_refused_undo_leaves_the_result_to_other_runs(rig, provider):
    order = deploy(rig, provider, undo=lambda what: provider.call("refund"))
    order("a")
    provider.before.append(NotApplied("too late"))
    rig.app.roll_back("a")
    rig.work("a")
    assert not rig.app.cancel("a").rolled_back
    assert (order("b").status, provider.applied) == ("done", [10])


def test_cancelling_with_an_effect_in_doubt_opens_a_dead_letter(rig, provider):
    deploy(rig, provider)
    provider.after.append(TimeoutError())
    rig.submit("t", {"n": 10})
    rig.step()
    run = rig.app.cancel("t")
    assert run.status == "cancelled" and run.dead_letter
    with pytest.raises(Refused, match="first settle"):
        rig.app.roll_back("t")
    assert rig.app.settle("t", "applied").dead_letter is None


def test_a_call_that_lands_after_a_cancel_is_recorded_and_frees_its_key(rig, provider):
    order, provider.after = deploy(rig, provider), [lambda: rig.app.cancel("a")]
    assert order("a").dead_letter is None and rig.states("a") == ["applied"]
    assert (order("b").values["log"], provider.applied) == (["receipt 10"], [10])

"""The three kinds of receiver, and what a person can say when none of them helps."""

from contextlib import suppress
from datetime import timedelta

import httpx
import pytest
import requests
from langgraph.types import RetryPolicy, interrupt

import onceward
from onceward import NotApplied
from onceward.errors import NotFound, Refused
from tests.effects.parts import chain, logging

KINDS = ["key", "lookup", "neither"]
HOUR = 3600


def charging(provider, kind, **terms):
    charge = provider.effect(kind, **terms)
    return logging(lambda: charge("A"))


@pytest.mark.parametrize(("kind", "added"), [("key", 1), ("lookup", 2), ("neither", 2)])
@pytest.mark.parametrize("key", [None, lambda what: what])
def test_commits_that_a_healthy_effect_adds(rig, provider, kind, added, key):
    rig.run(logging(lambda: 1))
    plain, rig.store.commits = rig.store.commits, 0
    rig.deploy(charging(provider, kind, key=key))
    rig.submit("u")
    assert rig.work("u").values == {"log": ["receipt A"]}
    assert rig.store.commits - plain == added


@pytest.mark.parametrize("kind", ["key", "lookup"])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("fault", ["timeout", "kill"])
def test_a_key_or_a_lookup_settles_an_unknown_outcome(rig, provider, kind, when, fault):
    getattr(provider, when).append(rig.die if fault == "kill" else TimeoutError())
    assert rig.run(charging(provider, kind)).values == {"log": ["receipt A"]}
    assert (provider.applied, rig.states(), len(set(provider.keys))) == (["A"], ["applied"], 1)


@pytest.mark.parametrize("fault", ["timeout", "kill"])
def test_a_withdrawal_without_keys_is_not_sent_again(rig, provider, fault):
    provider.after.append(rig.die if fault == "kill" else TimeoutError())
    run = rig.run(charging(provider, "neither"))
    assert run.status == "dead" and "may or may not have happened" in run.error
    assert rig.retry().status == "dead"
    rig.app.settle("t", "applied", result="by hand")
    assert (rig.retry().values, provider.applied) == ({"log": ["by hand"]}, ["A"])


def test_a_call_that_did_not_happen_is_sent_once_a_person_says_so(rig, provider):
    provider.before.append(TimeoutError())
    rig.run(charging(provider, "neither"))
    with pytest.raises(Refused, match="first settle"):
        rig.app.settle("t", "keep", effect_id=rig.app.effects("t")[0].id)
    rig.app.settle("t", "not_applied")
    with pytest.raises(NotFound):
        rig.app.settle("t", "applied")
    assert (rig.retry().status, provider.applied) == ("done", ["A"])


def test_an_empty_lookup_counts_only_after_settle_after(rig, provider):
    provider.before.append(TimeoutError())
    rig.deploy(charging(provider, "lookup"))
    rig.submit()
    rig.step(), rig.step()
    assert provider.keys == [None]
    provider.applied.append("A")  # the request arrives at last
    assert (rig.work().status, provider.applied) == ("done", ["A"])


def test_a_node_that_was_paused_waits_for_settle_after_too(rig, provider):
    ship, provider.before = provider.effect("lookup"), [TimeoutError()]
    (question,) = rig.run(logging(lambda: interrupt("?") and ship("A"))).interrupts
    rig.app.resume("t", {question.id: "yes"})
    assert (rig.work().status, provider.applied) == ("done", ["A"])
    assert rig.store.commits < 20


def test_an_empty_lookup_without_settle_after_goes_to_a_person(rig, provider):
    provider.before.append(TimeoutError())
    assert "no settle_after" in rig.run(charging(provider, "lookup", settle_after=None)).error
    assert provider.applied == []


@pytest.mark.parametrize("found", [False, [], {}, 0, httpx.Response(404)])
def test_a_lookup_that_could_mean_either_goes_to_a_person(rig, provider, found):
    provider.before.append(TimeoutError())
    assert "the result or None" in rig.run(charging(provider, "lookup", lookup=lambda what: found)).error


@pytest.mark.parametrize("hours", [23.99, 25])
def test_a_retry_near_or_after_the_end_of_the_keys_lifetime_does_not_charge_again(rig, provider, hours):
    provider.after.append(TimeoutError())
    assert rig.run(charging(provider, "key"), retries=0).status == "dead"
    rig.wait(hours * HOUR)
    provider.forget_keys()
    assert "its key has expired" in rig.retry().error
    assert provider.applied == ["A"]


def test_a_key_that_expires_while_its_intent_is_stored_is_not_sent(rig, provider):
    provider.after.append(TimeoutError())
    rig.run(charging(provider, "key", key_lifetime=timedelta(hours=1)), retries=0)
    rig.app.retry("t")
    rig.store.after_commit += [None, lambda: (rig.wait(2 * HOUR), provider.forget_keys())]
    assert (rig.work().status, provider.applied) == ("dead", ["A"])


def test_after_the_keys_lifetime_a_lookup_takes_over(rig, provider):
    provider.after.append(TimeoutError())
    rig.run(charging(provider, "key", lookup=provider.find), retries=0)
    rig.wait(25 * HOUR)
    assert (rig.retry().status, len(provider.keys)) == ("done", 1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_node_that_swallows_an_unknown_outcome_starts_nothing_else(rig, provider, kind):
    charge, provider.after = provider.effect(kind), [TimeoutError()]

    def stubborn(state):
        for what in "AB":
            with suppress(BaseException):
                return {"log": [charge(what)]}
        return {"log": ["gave up"]}

    run = rig.run(chain(stubborn).compile())
    assert provider.applied == ["A"]
    assert (run.status, run.values["log"]) == (("dead", []) if kind == "neither" else ("done", ["receipt A"]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_caught_refusal_is_replayed(rig, provider, kind):
    charge, provider.before = provider.effect(kind), [NotApplied("declined", retryable=True)]

    def node():
        try:
            return charge("card")
        except NotApplied as refusal:
            return charge("invoice"), str(refusal), interrupt("go on?")

    (question,) = rig.run(logging(node)).interrupts
    rig.app.resume("t", {question.id: 1})
    assert (rig.work().values["log"], provider.applied) == ([("receipt invoice", "declined", 1)], ["invoice"])


@pytest.mark.parametrize("catcher", ["outer node", "error handler"])
def test_a_refusal_that_was_caught_further_out_is_replayed(rig, provider, catcher):
    charge, provider.before = provider.effect("key"), [NotApplied(retryable=True)]
    provider.after.append(rig.die)
    inner = logging(lambda: charge("card"))

    def outer(state):
        with suppress(NotApplied):
            return inner.invoke(state)
        return {"log": [charge("invoice")]}

    graph = chain(outer).compile()
    if catcher == "error handler":
        graph = logging(lambda: charge("card"), error_handler=lambda state: {"log": [charge("invoice")]})
    assert (rig.run(graph).values["log"], provider.applied) == (["receipt invoice"], ["invoice"])


def test_an_uncaught_refusal_ends_the_run_at_once_and_a_retry_sends_it_again(rig, provider):
    provider.before.append(NotApplied("declined"))
    assert rig.run(charging(provider, "key")).error == "NotApplied: declined"
    assert (rig.states(), len(provider.keys)) == (["not_applied"], 1)
    assert (rig.retry().status, provider.applied) == ("done", ["A"])


@pytest.mark.parametrize("error", [NotApplied(retryable=True), ConnectionRefusedError()])
@pytest.mark.parametrize("policy", [None, RetryPolicy(initial_interval=0.001, jitter=False)])
def test_a_retryable_refusal_is_sent_again(rig, provider, error, policy):
    charge = provider.effect("neither", not_applied=ConnectionRefusedError)
    provider.before += [error, error]
    assert rig.run(logging(lambda: charge("A"), retry_policy=policy)).status == "done"
    assert (provider.applied, rig.app.effects("t")[0].sends) == (["A"], 3)


def test_a_refused_connection_says_nothing_about_the_send_before_it(rig, provider):
    charge = provider.effect("key", not_applied=ConnectionRefusedError)
    provider.before, provider.after = [None, ConnectionRefusedError()], [TimeoutError()]

    def node():
        with suppress(NotApplied):
            return charge("card")
        return charge("invoice")

    assert (rig.run(logging(node)).status, provider.applied) == ("done", ["card"])


@pytest.mark.parametrize(
    "kind", [Exception, OSError, TimeoutError, ConnectionError, httpx.TransportError, requests.Timeout]
)
def test_not_applied_refuses_errors_that_can_follow_a_send(kind):
    with pytest.raises(Refused, match="may have happened"):
        onceward.effect(not_applied=(httpx.ConnectError, requests.ConnectTimeout, kind))


def test_declarations_that_could_not_be_kept_are_refused():
    with pytest.raises(Refused, match="needs a lookup"):
        onceward.effect(settle_after=1)
    with pytest.raises(Refused, match="generator"):
        onceward.effect(lambda: (yield))
    with pytest.raises(Refused, match="needs name="):
        onceward.effect(key=str)(lambda order: None)
    with pytest.raises(onceward.OncewardError, match="outside a run"):
        onceward.effect(lambda: None)()
    with pytest.raises(onceward.OncewardError, match="only inside an effect"):
        onceward.idempotency_key()


def test_a_result_that_the_node_changes_is_replayed_as_it_was(rig):
    make, crashes = onceward.effect(idempotent=True)(lambda: {"items": [1]}), [None, rig.die]

    def node():
        (result := make())["items"].append(2)
        onceward.sleep(5)
        (crashes.pop() or list)()
        return result

    assert rig.run(logging(node)).values["log"] == [{"items": [1, 2]}]


def response(library, status):
    headers = {"content-type": "application/json; charset=utf-8", "set-cookie": "secret"}
    if library is httpx:
        return httpx.Response(status, headers=headers, content='{"id": "é"}'.encode())
    made = requests.Response()
    made.status_code, made._content = status, '{"id": "é"}'.encode()
    made.headers.update(headers)
    return made


@pytest.mark.parametrize("library", [httpx, requests])
def test_a_response_is_replayed_and_one_that_says_nothing_is_unknown(rig, library):
    statuses = [201, 429, 409, 503]
    post = onceward.effect(idempotent=True)(lambda: response(library, statuses.pop()))

    def node():
        reply = post()
        onceward.sleep(5)
        reply.raise_for_status()
        return type(reply) is library.Response, reply.status_code, reply.json(), next(iter(reply.headers))

    assert rig.run(logging(node)).values["log"] == [(True, 201, {"id": "é"}, "content-type")]
    assert "set-cookie" not in rig.app.effects("t")[0].result.headers


def test_effects_around_a_sleep_and_a_question_happen_once(rig, provider):
    send = provider.effect("neither")
    run = rig.run(logging(lambda: (send(1), onceward.sleep(HOUR), send(1), interrupt("?"), send(3))))
    assert provider.applied == [1, 1]
    rig.app.resume("t", {run.interrupts[0].id: "yes"})
    assert (rig.work().status, provider.applied) == ("done", [1, 1, 3])


def test_a_question_inside_an_effect_is_refused_by_name(rig):
    assert (
        "belongs before" in rig.run(logging(onceward.effect(idempotent=True)(lambda: interrupt("?")))).error
    )


@pytest.mark.parametrize("fault", [TimeoutError(), NotApplied("no"), NotApplied(retryable=True)])
def test_effects_inside_an_effect(rig, provider, fault):
    inner, provider.before = provider.effect("key"), [None, fault]
    outer = onceward.effect(idempotent=True)(lambda: (inner("A"), inner("B")))
    rig.run(logging(outer))
    if rig.app.get("t").status == "dead":
        rig.retry()
    assert (provider.applied, rig.states()) == (["A", "B"], ["applied"] * 3)


@pytest.mark.parametrize("kind", KINDS)
def test_changed_arguments_stop_the_run_until_a_person_keeps_the_call(rig, provider, kind):
    charge, amounts = provider.effect(kind), iter(range(10, 20))
    run = rig.run(logging(lambda: (charge(next(amounts)), onceward.sleep(1))[0]))
    assert "Nothing new was sent" in run.error
    rig.app.settle("t", "keep")
    assert (rig.retry().values["log"], provider.applied) == (["receipt 10"], [10])


def test_a_kept_call_also_stands_for_arguments_that_were_refused_earlier(rig, provider):
    charge, amounts = provider.effect("neither"), iter([10, 11, 10, 10])
    provider.before.append(NotApplied(retryable=True))
    rig.run(logging(lambda: (charge(next(amounts)), onceward.sleep(1))))
    rig.app.settle("t", "keep")
    assert (rig.retry().status, provider.applied) == ("done", [11])


def test_a_replay_that_skips_a_recorded_call_is_a_dead_letter(rig, provider):
    charge, first = provider.effect("key"), [False, True]
    run = rig.run(logging(lambda: first.pop() and (charge("A"), onceward.sleep(1))))
    assert "ended without that call" in run.error

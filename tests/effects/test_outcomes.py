"""What a 4xx means, results that cannot be stored, what a look-up can ask, and a person's last word."""

from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest
import requests
import urllib3
from langchain_core.tools import tool
from langgraph.types import interrupt

import onceward
from onceward import NotApplied
from onceward.effects.model import LATE, read_effects
from onceward.errors import Refused
from onceward.storage.ports import Put
from tests.effects.parts import in_style, invoking, logging, node_of, settled

REQUEST = httpx.Request("POST", "http://shop.invalid")


def by_requests(status):
    response = requests.Response()
    response.status_code, response._content = status, b"{}"
    return response


class SdkError(Exception):
    def __init__(self, status):
        self.http_status = status


def by_sdk(status):
    if status >= 400:
        raise SdkError(status)


ANSWERS = {
    "returned": lambda status: httpx.Response(status, json={"code": status}),
    "raised": lambda status: httpx.Response(
        status, json={"code": status}, request=REQUEST
    ).raise_for_status(),
    "requests": by_requests,
    "urllib3": lambda status: urllib3.HTTPResponse(status=status),
    "sdk": by_sdk,
}
MEANINGS = {
    **dict.fromkeys([401, 403, 425, 429], ("done", ["applied"], 2)),
    **dict.fromkeys([408, 409, 499, 503], ("dead", ["unknown"], 1)),
    **dict.fromkeys([400, 402, 404, 422], ("dead", ["not_applied"], 1)),
}


def answering(statuses, how, awaited, **terms):
    async def post():
        return ANSWERS[how](statuses.pop(0))

    return onceward.effect(**terms)(in_style(post, awaited))


@pytest.mark.parametrize("how", ANSWERS)
def test_no_4xx_is_applied(rig, awaited, how):
    statuses = []
    post = answering(statuses, how, awaited)

    async def body():
        await settled(post())

    rig.deploy(node_of(body, awaited))
    for status, meaning in MEANINGS.items():
        statuses[:] = [status, 200]
        rig.submit(thread := str(status))
        assert (rig.work(thread).status, rig.states(thread), 2 - len(statuses)) == meaning, status


@pytest.mark.parametrize("how", ["returned", "raised"])
@pytest.mark.parametrize("status", [400, 429])
def test_a_4xx_to_a_repeated_send_leaves_the_first_in_doubt(rig, awaited, how, status):
    post = answering([504, *[status] * 99], how, awaited, idempotent=True)

    async def body():
        with suppress(NotApplied):
            await settled(post())

    rig.deploy(node_of(body, awaited))
    rig.submit()
    for _ in range(3):
        run = rig.step()
    assert (run.status, rig.states(), rig.app.effects("t")[0].sends) == ("running", ["unknown"], 3)


@pytest.mark.parametrize("how", ["returned", "raised"])
def test_a_node_can_read_a_refusal_in_every_replay(rig, awaited, how):
    post, seen = answering([402], how, awaited), []

    async def body():
        try:
            await settled(post())
        except NotApplied as refusal:
            seen.append(refusal.response.json())
        onceward.sleep(1)

    assert (rig.run(node_of(body, awaited)).status, seen) == ("done", [{"code": 402}] * 2)


def test_a_4xx_after_a_timeout_inside_one_call_is_unknown(rig):
    def post():
        try:
            raise TimeoutError
        except TimeoutError:
            by_sdk(400)

    rig.run(logging(onceward.effect(post)))
    assert rig.states() == ["unknown"]


class SdkObject:
    """As Stripe's: no dict, with its data behind `__getattr__`."""

    def __init__(self, **data):
        self._data, self.api_key = data, "hush"

    def __getattr__(self, name):
        try:
            return self._data[name]
        except KeyError:
            raise AttributeError(name) from None

    def __getitem__(self, name):
        return self._data[name]

    def to_dict(self):
        return dict(self._data)

    def refresh(self):
        return "fresh"


def paying(provider, awaited, **terms):
    async def pay():
        return SdkObject(
            id=provider.call("A"), charges=[SdkObject(cents=9)], card=SimpleNamespace(last4="42")
        )

    return onceward.effect(**terms)(in_style(pay, awaited))


def test_an_object_that_cannot_be_stored_is_applied_and_replayed_as_a_copy(rig, provider, awaited):
    undone, seen = [], []
    pay = paying(provider, awaited, undo=lambda result: undone.append(result.id))

    async def body():
        it = await settled(pay())
        facts = it.id, it["id"], it.charges[0].cents, it.card.last4, getattr(it, "error", None)
        seen.append((*facts, isinstance(it, SdkObject), bool(it)))
        onceward.sleep(1)

    assert (rig.run(node_of(body, awaited)).status, provider.applied) == ("done", ["A"])
    assert seen == [("receipt A", "receipt A", 9, "42", None, True, True)] * 2
    assert b"hush" not in read_effects(rig.store, "t/t", 1)[0].result
    rig.app.roll_back("t")
    assert rig.work().rolled_back and undone == ["receipt A"]


@pytest.mark.parametrize("use", [lambda it: it.refresh(), lambda it: it.api_key, lambda it: it == 1, list])
def test_a_copy_stops_the_task_rather_than_answer_otherwise(rig, provider, use):
    pay = paying(provider, False)

    def node():
        it = pay()
        onceward.sleep(1)
        with suppress(Exception):
            use(it)

    assert "could not be stored whole" in rig.run(logging(node)).error
    assert (rig.states(), provider.applied) == (["applied"], ["A"])


@pytest.mark.parametrize("by", ["key", "time", "arguments"])
def test_a_lookup_does_not_take_an_earlier_equal_call(rig, awaited, by):
    paid, arrives = [], [True, False, True]

    async def find(cents):
        fits = {
            "key": lambda key, at: key == onceward.idempotency_key(),
            "time": lambda key, at: at >= onceward.sent_at().timestamp(),
            "arguments": lambda key, at: True,
        }
        return next((key for key, at in paid if fits[by](key, at)), None)

    async def send(cents):
        if not arrives.pop():
            raise TimeoutError
        paid.append((onceward.idempotency_key(), rig.clock.now()))
        return paid[-1][0]

    pay = onceward.effect(lookup=in_style(find, awaited), settle_after=60)(in_style(send, awaited))

    async def body():
        await settled(pay(900))
        onceward.sleep(3600)
        await settled(pay(900))

    run = rig.run(node_of(body, awaited))
    assert (run.status, len(paid)) == (("dead", 1) if by == "arguments" else ("done", 2))


def test_a_person_can_say_that_an_applied_call_was_not_whatever_its_sender_reported(rig, provider):
    charge = provider.effect("key", key=str)
    rig.run(logging(lambda: (charge("A"), interrupt("?"))[0]))
    (record,) = read_effects(rig.store, "t/t", 1)
    rig.app.settle("t", "not_applied", effect_id=record.id)
    rig.store.commit([Put(record.row("t/t", LATE))])
    assert rig.states() == ["not_applied"]
    rig.submit("u")  # the key is free, and the receiver is sent the same one again
    rig.work("u")
    assert provider.keys == [record.key] * 2


def test_a_result_that_a_person_gives_is_the_business_keys_too(rig, provider):
    charge = provider.effect("key", key=str)
    provider.before.append(NotApplied("declined"))
    rig.run(logging(lambda: charge("A")))
    for thread, result in (("u", "by hand"), ("v", "corrected")):
        rig.app.settle("t", "applied", result=result, effect_id=rig.app.effects("t")[0].id)
        rig.submit(thread)
        assert rig.work(thread).values["log"] == [result]
    assert (rig.retry().values["log"], provider.applied) == (["corrected"], [])
    with pytest.raises(Refused, match="only shares"):
        rig.app.settle("u", "not_applied", effect_id=rig.app.effects("u")[0].id)


@pytest.mark.parametrize("kind", ["effect", "unmarked tool", "wrapped tool"])
@pytest.mark.parametrize(("first", "status", "sends"), [("GET", "done", 2), ("POST", "dead", 1)])
def test_a_refusal_proves_nothing_after_a_request_that_went_through(rig, awaited, kind, first, status, sends):
    statuses, paths = [200, 429, 200, 200], []

    def answer(request):
        paths.append(request.url.path)
        return httpx.Response(statuses.pop(0))

    client = (httpx.AsyncClient if awaited else httpx.Client)(transport=httpx.MockTransport(answer))

    async def pay(order: str):
        """Pay, and then say so."""
        await settled(client.request(first, "http://shop.invalid/pay"))
        (await settled(client.post("http://shop.invalid/note"))).raise_for_status()

    it = in_style(pay, awaited) if kind == "effect" else tool(in_style(pay, awaited))
    it = it if kind == "unmarked tool" else onceward.effect(it)
    call = it if kind == "effect" else invoking(it, awaited)
    assert (rig.run(node_of(lambda: settled(call("A")), awaited)).status, paths.count("/pay")) == (
        status,
        sends,
    )


@pytest.mark.parametrize(
    ("status", "state"), [(429, "unknown"), (503, "unknown"), (307, "unknown"), (404, "applied")]
)
def test_a_function_that_returns_the_body_of_an_error_has_not_been_applied_for_sure(rig, status, state):
    client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(status, json={})))
    rig.run(logging(onceward.effect(lambda: client.post("http://shop.invalid").json())))
    assert rig.states() == [state]


def test_a_copy_does_not_deny_an_attribute_that_it_could_not_see(rig):
    class Reply:
        def __getattr__(self, name):
            return {"refunded": True}.get(name) or object.__getattribute__(self, name)

    pay, seen = onceward.effect(lambda: Reply()), []

    def node():
        seen.append(isinstance(it := pay(), Reply))
        onceward.sleep(1)
        return getattr(it, "refunded", None)

    assert "could not be stored whole" in rig.run(logging(node)).error and seen == [True, True]

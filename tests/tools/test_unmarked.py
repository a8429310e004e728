"""The runtime runs an unmarked tool that raised again only if nothing was sent."""

import logging
import threading

import pytest
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.tools import BaseTool
from langgraph.graph import MessagesState
from langgraph.types import RetryPolicy

import onceward
from tests.effects.parts import chain
from tests.support.graphs import ScriptedModel
from tests.tools.parts import (
    ASK,
    a_tool,
    agent,
    answer,
    answered,
    delegating,
    naming,
    placed,
    told,
    tool_node,
)


@pytest.mark.parametrize("error", [TimeoutError, lambda: answered(503), KeyError])
def test_a_tool_that_may_have_acted_runs_once_until_a_person_retries(rig, provider, awaited, where, error):
    provider.after.append(error())
    run = rig.run(placed(agent(a_tool("pay", provider.call, awaited)), where, awaited), ASK)
    assert (run.status, provider.applied) == ("dead", ["pay"])
    assert (rig.retry().status, provider.applied) == ("done", ["pay", "pay"])


@pytest.mark.parametrize("error", [ConnectionRefusedError, lambda: answered(429)])
def test_a_tool_that_sent_nothing_is_retried(rig, provider, awaited, where, error):
    provider.before += [error(), error()]
    run = rig.run(placed(tool_node(a_tool("pay", provider.call, awaited)), where, awaited), ASK)
    assert (run.status, provider.applied) == ("done", ["pay"])


def test_a_repeatable_tool_is_retried(rig, provider, awaited):
    naming(rig, repeatable=["look"])
    provider.after.append(TimeoutError())
    run = rig.run(agent(a_tool("look", provider.call, awaited)), ASK)
    assert (run.status, provider.applied) == ("done", ["look", "look"])


def test_a_tool_that_a_node_calls_itself_is_not_retried_however_its_error_is_wrapped(rig, provider):
    pay = a_tool("pay", provider.call)

    def node(state):
        try:
            pay.invoke({"order": "A"})
        except TimeoutError:
            raise RuntimeError("the shop is slow") from None

    provider.after.append(TimeoutError())
    assert (rig.run(chain(node).compile()).status, provider.applied) == ("dead", ["A"])


@pytest.mark.parametrize("build", [tool_node, agent])
@pytest.mark.parametrize("sibling", ["refused", "blocked", "sleeps"])
def test_a_siblings_passing_failure_does_not_get_it_retried(rig, provider, awaited, where, sibling, build):
    paid, started, failed = [], threading.Event(), threading.Event()
    sends = {
        "refused": provider.call,
        "blocked": provider.effect("key"),
        "sleeps": lambda _: onceward.sleep(60),
    }

    def look(order):
        assert started.wait(20)
        threading.Timer(0.03, failed.set).start()
        return sends[sibling](order)

    def pay(order):
        paid.append(order)
        started.set()
        assert failed.wait(20)
        raise TimeoutError

    provider.before.append(ConnectionRefusedError())
    graph = build(a_tool("look", look, awaited), a_tool("pay", pay, awaited))
    assert (rig.run(placed(graph, where, awaited), ASK).status, paid) == ("dead", ["pay"])


@pytest.mark.parametrize("by", ["policy", "middleware"])
def test_the_graphs_own_retries_are_as_under_invoke(rig, provider, awaited, by):
    pay = a_tool("pay", provider.call, awaited)
    policy = RetryPolicy(initial_interval=0, jitter=False, retry_on=TimeoutError)
    retries = [ToolRetryMiddleware(initial_delay=0, retry_on=(TimeoutError,))]
    provider.after += [TimeoutError(), TimeoutError()]
    run = rig.run(
        tool_node(pay, retry_policy=policy) if by == "policy" else agent(pay, middleware=retries), ASK
    )
    assert (told(run), provider.applied) == (["receipt pay"], ["pay"] * 3)


class Blinking(ScriptedModel):
    """Its second reply fails twice."""

    failures: int = 2

    def _generate(self, messages, *args, **kwargs):
        if len(messages) > 1 and self.failures:
            self.failures -= 1
            raise TimeoutError
        return super()._generate(messages)


@pytest.mark.parametrize("gated", [False, True])
def test_a_model_that_fails_in_a_tools_sub_agent_is_retried(rig, provider, awaited, gated):
    clerk = agent(a_tool("pay", provider.call, awaited), model=Blinking(script=[[("pay", {"order": "A"})]]))
    run = rig.run(agent(delegating(clerk, awaited), gated=["delegate"] * gated), ASK)
    if gated:
        answer(rig, {"decisions": [{"type": "approve"}]})
        run = rig.work()
    assert (run.status, provider.applied, rig.states()) == ("done", ["A"], [])


def test_that_holds_whatever_else_the_tool_does(rig, provider):
    clerk = agent(a_tool("pay", provider.call), model=Blinking(script=[[("pay", {"order": "A"})]]))
    ask = a_tool("ask", lambda order: provider.find(order) or clerk.invoke(ASK)["messages"][-1].text)
    assert (rig.run(agent(ask), ASK).status, provider.applied) == ("done", ["A"])


def test_but_not_if_it_acts_on_that_failure_and_fails_itself(rig, provider):
    clerk = agent(a_tool("look", str), model=Blinking(script=[[("look", {"order": "A"})]]))

    def ask(order):
        try:
            return clerk.invoke(ASK)
        except TimeoutError:
            return provider.call("page a person")

    provider.after.append(TimeoutError())
    assert (rig.run(agent(a_tool("ask", ask)), ASK).status, len(provider.applied)) == ("dead", 1)


def test_a_failure_that_a_policy_overcame_does_not_make_a_later_one_final(rig, provider):
    policy, errors = RetryPolicy(initial_interval=0, jitter=False, retry_on=TimeoutError), [ValueError()]
    inner = tool_node(a_tool("pay", provider.call), retry_policy=policy)

    def node(state):
        done = inner.invoke(state)
        if errors:
            raise errors.pop()
        return done

    provider.before.append(TimeoutError())
    run = rig.run(chain(node, schema=MessagesState).compile(), ASK)
    assert (run.status, provider.applied) == ("done", ["pay"])


@pytest.mark.parametrize("names", [{}, {"effects": ["pay"]}])
def test_a_tool_that_turns_out_to_be_async_only_is_run_on_the_async_loop(rig, provider, names):
    class Pay(BaseTool):
        name: str = "pay"
        description: str = "Pay."

        def _run(self, order: str):
            raise NotImplementedError

        async def _arun(self, order: str):
            return provider.call(order)

    naming(rig, **names)
    assert told(rig.run(agent(Pay()), ASK)) == ["receipt pay"]


def test_a_name_that_matches_no_tool_is_reported(rig, provider, caplog):
    naming(rig, effects=["refund_ordre"], repeatable=["refund"])
    with caplog.at_level(logging.WARNING, "onceward"):
        rig.run(agent(a_tool("refund_order", provider.call), a_tool("refund", provider.call)), ASK)
    (warning,) = {line for line in caplog.messages if "langgraph.json" in line}
    assert "'refund_ordre'" in warning and "Did you mean 'refund_order'?" in warning


def test_a_sub_agent_that_fails_after_an_effect_keeps_its_progress(rig, provider, awaited):
    charge, errors = provider.effect("key"), [ConnectionError()]

    def reply(state):
        if errors:
            raise errors.pop()
        return {"messages": ["paid"]}

    def pay(state):
        provider.call("unmarked")
        charge("A")

    run = rig.run(agent(delegating(chain(pay, reply, schema=MessagesState).compile(), awaited)), ASK)
    assert (told(run), provider.applied) == (["paid"], ["unmarked", "A"])

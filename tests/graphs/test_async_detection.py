import pytest
from langchain.agents.middleware import AgentMiddleware
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, Tool, tool
from langgraph.func import entrypoint, task

from onceward.stepping.loops import asks_for_async
from tests.support.graphs import Tally


async def waits(value: str):
    """Does nothing."""


class Awaited(BaseTool):
    name: str = "awaited"
    description: str = ""

    def _run(self):
        raise NotImplementedError

    async def _arun(self):
        pass


class Unfinished:
    def run(self):
        raise NotImplementedError


def same_words(state):
    raise TypeError("No synchronous function provided")


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: Tally().line(("node", waits)).compile().invoke({}), True),
        (lambda: RunnableLambda(waits).invoke(""), True),
        (lambda: list(RunnableLambda(waits).stream("")), True),
        (lambda: tool(waits).invoke({"value": ""}), True),
        (lambda: Tool("waits", None, "", coroutine=waits).invoke(""), True),
        (lambda: Awaited().invoke({}), True),
        (lambda: AgentMiddleware().wrap_model_call(None, None), True),
        (lambda: AgentMiddleware().wrap_tool_call(None, None), True),
        (lambda: entrypoint()(lambda value: task(waits)(value).result()).invoke(""), True),
        (lambda: Tally().line(("node", same_words)).compile().invoke({}), False),
        (lambda: Tally().line(("node", lambda state: Unfinished().run())).compile().invoke({}), False),
        (lambda: RunnableLambda(len).invoke(1), False),
    ],
)
def test_async_only_code_is_known_by_what_raised_and_not_by_its_words(call, expected):
    with pytest.raises((TypeError, RuntimeError)) as caught:
        call()
    assert asks_for_async(caught.value) is expected

"""A small graph that uses every patch: tasks, a tool call, a model's replies, retries and fallbacks."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import Any

import httpx
import requests
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableLambda, RunnablePassthrough
from langchain_core.tools import StructuredTool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langsmith import tracing_context

HTTP_CLIENTS = (httpx.Client, httpx.AsyncClient, requests.Session)
TASKS = 3
"""One that runs alone, then two side by side: LangGraph starts those in different ways."""


def run(prepare: Callable[[], object], reached_send: Callable[[type], object]) -> None:
    """Run it sync and async, after `prepare`, in a context of its own.

    It has its own thread too, because the caller may be on an event loop.
    """
    with ThreadPoolExecutor(1, "onceward-probe") as executor:
        executor.submit(Context().run, _run, prepare).result()
        executor.submit(Context().run, _post, reached_send).result()


def _post(reached_send: Callable[[type], object]) -> None:
    """See that each client's requests go through its `send`. None leaves the process."""

    def stub(client: type) -> Any:
        def send(*args: Any, **kwargs: Any) -> Any:
            reached_send(client)
            return asyncio.sleep(0) if client is httpx.AsyncClient else None

        return type(client.__name__, (client,), {"send": send})

    url, transport = "probe://probe.invalid", httpx.MockTransport(lambda request: httpx.Response(204))
    stub(httpx.Client)(transport=transport, trust_env=False).post(url)
    asyncio.run(stub(httpx.AsyncClient)(transport=transport, trust_env=False).post(url))
    session = stub(requests.Session)()
    session.trust_env = False
    session.post(url)


def _run(prepare: Callable[[], object]) -> None:
    model = FakeListChatModel(responses=["."], cache=False).bind()
    same: Runnable[Any, Any] = RunnablePassthrough()
    retrying, falling_back = same.with_retry(), same.with_fallbacks([same])

    def ask(state: MessagesState) -> dict[str, Any]:
        return {"messages": [AIMessage("", tool_calls=[{"name": "probe", "args": {}, "id": "probe"}])]}

    def talk(state: MessagesState) -> None:
        model.invoke(".")
        list(model.stream("."))
        for runnable in (retrying, falling_back):
            runnable.invoke(".")
            runnable.batch(["."])
        list(falling_back.stream("."))

    async def atalk(state: MessagesState) -> None:
        await model.ainvoke(".")
        async for _ in model.astream("."):
            pass
        for runnable in (retrying, falling_back):
            await runnable.ainvoke(".")
            await runnable.abatch(["."])
        async for _ in falling_back.astream("."):
            pass

    async def nothing() -> None:
        pass

    schema = {"type": "object", "properties": {}}
    tool = StructuredTool(name="probe", args_schema=schema, func=lambda: None, coroutine=nothing)
    builder = StateGraph(MessagesState).add_node("ask", ask).add_edge(START, "ask")
    builder.add_node("tools", ToolNode([tool])).add_edge("ask", "tools")
    builder.add_node("talk", RunnableLambda(talk, atalk)).add_edge("ask", "talk")
    graph = builder.compile()
    prepare()
    with tracing_context(enabled=False):  # it does not belong in the user's traces
        graph.invoke({"messages": []})
        asyncio.run(graph.ainvoke({"messages": []}))

"""Tools of a real MCP server, through langchain-mcp-adapters."""

import asyncio
import sys
from datetime import timedelta
from functools import cache
from pathlib import Path

import pytest
from langchain_core.tools import StructuredTool
from langchain_mcp_adapters.sessions import create_session
from langchain_mcp_adapters.tools import convert_mcp_tool_to_langchain_tool, load_mcp_tools
from langgraph.graph import MessagesState

import onceward
from onceward.graphs.tool_names import ToolNames
from onceward.stepping.tool_kinds import ToolKind, kind_of
from tests.effects.parts import chain
from tests.support.graphs import ScriptedModel
from tests.tools.parts import ASK, agent, placed, told


def connection(ledger):
    server = Path(__file__).with_name("mcp_shop.py")
    return {"transport": "stdio", "command": sys.executable, "args": [str(server), str(ledger)]}


@cache
def listed():
    async def ask():
        async with create_session(connection("unused")) as session:
            await session.initialize()
            return (await session.list_tools()).tools

    return {tool.name: tool for tool in asyncio.run(ask())}


class Shop:
    def __init__(self, ledger):
        self.ledger = ledger

    def tool(self, name, **options):
        """It starts the server for each call, as `MultiServerMCPClient.get_tools` has it."""
        return convert_mcp_tool_to_langchain_tool(
            None, listed()[name], connection=connection(self.ledger), **options
        )

    def calls(self):
        return self.ledger.read_text().split()


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path / "ledger")


def asking(tool, order):
    return agent(tool, model=ScriptedModel(script=[[(tool.name, {"order": order})]]))


def test_annotations_say_which_tools_are_consequential(shop):
    kinds = {name: kind_of(shop.tool(name), ToolNames(), needs_approval=False) for name in listed()}
    assert [name for name, kind in kinds.items() if kind is ToolKind.CONSEQUENTIAL] == ["pay", "delete"]
    assert [name for name, kind in kinds.items() if kind is ToolKind.REPEATABLE] == ["look", "put"]


@pytest.mark.parametrize(
    ("about", "kind"),
    [
        ({"server": {"name": "shop"}}, ToolKind.CONSEQUENTIAL),
        ({"tool": {"annotations": {"read_only_hint": True}}}, ToolKind.REPEATABLE),
    ],
)
def test_so_do_those_that_langchains_own_adapter_keeps(about, kind):
    tool = StructuredTool(name="pay", args_schema={}, func=print, metadata={"mcp": about})
    assert kind_of(tool, ToolNames(), needs_approval=False) is kind


def test_a_tool_whose_coroutine_was_wrapped_is_still_known(shop):
    tool = shop.tool("pay", handle_tool_errors=False)
    original = tool.coroutine

    async def authenticated(**arguments):
        return await original(**arguments)

    tool.coroutine = authenticated
    assert kind_of(tool, ToolNames(), needs_approval=False) is ToolKind.CONSEQUENTIAL


def test_a_lost_connection_goes_to_a_person(rig, shop):
    run = rig.run(placed(asking(shop.tool("pay"), "dies"), "subgraph", True), ASK)
    assert (run.status, rig.states(), shop.calls()) == ("dead", ["unknown"], ["dies"])
    rig.app.settle("t", "applied", result="paid")
    assert (told(rig.retry()), shop.calls()) == (["paid"], ["dies"])


def test_a_read_only_tool_is_retried(rig, shop):
    run = rig.run(asking(shop.tool("look"), "dies"), ASK)
    assert (told(run), rig.states(), shop.calls()) == (["receipt dies"], [], ["dies"] * 2)


def test_a_crash_as_the_reply_arrives_goes_to_a_person(rig, shop):
    async def crash(request, handler):
        await handler(request)
        rig.die()

    run = rig.run(asking(shop.tool("pay", tool_interceptors=[crash]), "A"), ASK)
    assert (run.status, rig.states(), shop.calls()) == ("dead", ["unknown"], ["A"])


@pytest.mark.parametrize("mark", [lambda tool: tool, onceward.effect])
def test_the_servers_own_error_is_told_to_the_model(rig, shop, mark):
    run = rig.run(asking(mark(shop.tool("pay")), "declined"), ASK)
    assert (run.status, rig.states()) == ("done", ["not_applied"]) and "was declined" in told(run)[0]


def test_a_node_with_a_session_of_its_own_replays_a_result_and_stops_at_a_timeout(rig, shop):
    errors = [ConnectionError()]

    async def node(state):
        async with create_session(connection(shop.ledger)) as session:
            await session.initialize()
            pay = (await load_mcp_tools(session))[0]
            paid = await pay.ainvoke({"type": "tool_call", "name": "pay", "args": {"order": "A"}, "id": "1"})
            assert paid.artifact == {"structured_content": {"result": "receipt A"}}
            if not errors:
                assert shop.calls() == ["A"]
                shop.ledger.unlink()
                session._session_read_timeout_seconds = timedelta(seconds=0.3)
                await pay.ainvoke({"order": "hangs"})
        raise errors.pop()

    run = rig.run(chain(node, schema=MessagesState).compile(), ASK)
    assert (run.status, rig.states()) == ("dead", ["applied", "unknown"]) and "Timed out" in run.error

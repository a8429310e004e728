"""Some projects turn an MCP server's tools into LangChain's by themselves, with only the MCP client."""

from functools import partial

import pytest
from langchain_core.tools import BaseTool, StructuredTool
from langchain_mcp_adapters.sessions import create_session
from mcp.types import Tool

from onceward.graphs.tool_names import ToolNames
from onceward.stepping.tool_kinds import ToolKind, kind_of
from tests.tools.parts import ASK, told
from tests.tools.test_mcp import Shop, asking, connection, listed


def structured(listing, coroutine, prefix=""):
    return StructuredTool(name=prefix + listing.name, args_schema=listing.inputSchema, coroutine=coroutine)


def in_a_closure(listing, send):
    async def call(**arguments):
        return await send(listing, **arguments)

    return structured(listing, call)


def wrapped_and_prefixed(listing, send):
    inner = in_a_closure(listing, send).coroutine

    async def authenticated(**arguments):
        return await inner(**arguments)

    return structured(listing, authenticated, "shop_")


def as_a_default(listing, send):
    async def call(*, _listing=listing, **arguments):
        return await send(_listing, **arguments)

    return structured(listing, call)


def in_a_partial(listing, send):
    return structured(listing, partial(send, listing))


def in_a_field(listing, send):
    class Adapted(BaseTool):
        source: Tool

        def _run(self, **arguments):
            return send(self.source, **arguments)

    return Adapted(name=listing.name, description="", source=listing)


def kind(tool):
    return kind_of(tool, ToolNames(), needs_approval=False)


@pytest.mark.parametrize(
    "adapt", [in_a_closure, wrapped_and_prefixed, as_a_default, in_a_partial, in_a_field]
)
def test_the_servers_annotations_decide(adapt):
    assert {name: kind(adapt(listing, print)) for name, listing in listed().items()} == {
        "pay": ToolKind.CONSEQUENTIAL,
        "delete": ToolKind.CONSEQUENTIAL,
        "look": ToolKind.REPEATABLE,
        "put": ToolKind.REPEATABLE,
    }


def test_another_tools_annotations_do_not():
    tool = in_a_closure(listed()["look"], print)
    tool.name = "look_and_pay"
    assert kind(tool) is ToolKind.UNMARKED


def test_a_crash_as_the_reply_arrives_goes_to_a_person(stored_rig, tmp_path):
    rig, shop = stored_rig, Shop(tmp_path / "ledger")

    async def send(listing, **arguments):
        async with create_session(connection(shop.ledger)) as session:
            await session.initialize()
            reply = await session.call_tool(listing.name, arguments)
        if shop.calls() == ["A"]:
            rig.die()
        return reply

    run = rig.run(asking(in_a_closure(listed()["pay"], send), "A"), ASK)
    assert (run.status, rig.states(), shop.calls()) == ("dead", ["unknown"], ["A"])
    rig.app.settle("t", "applied", result="paid")
    assert (told(rig.retry()), shop.calls()) == (["paid"], ["A"])

"""An MCP server, on stdio. Each call adds a line to the ledger file that it is given, then does as told."""

import os
import sys
from pathlib import Path

import anyio
from mcp.server.fastmcp import FastMCP
from mcp.types import ToolAnnotations

server, ledger = FastMCP("shop", log_level="CRITICAL"), Path(sys.argv[1])


async def act(order: str) -> str:
    first = not ledger.exists()
    with ledger.open("a") as file:
        file.write(f"{order}\n")
    if first and order == "dies":
        os._exit(1)
    if first and order == "hangs":
        await anyio.sleep(60)
    if order == "declined":
        raise ValueError("the card was declined")
    return f"receipt {order}"


server.add_tool(act, "pay")
server.add_tool(act, "delete", annotations=ToolAnnotations(destructiveHint=True, readOnlyHint=False))
server.add_tool(act, "look", annotations=ToolAnnotations(readOnlyHint=True))
server.add_tool(act, "put", annotations=ToolAnnotations(idempotentHint=True))
server.run()

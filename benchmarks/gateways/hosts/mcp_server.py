"""An MCP server that every chat of a host shares."""

import asyncio

from mcp.server.fastmcp import FastMCP

server = FastMCP("bench", log_level="WARNING")


@server.tool()
async def lookup(seconds: float) -> str:
    """Look something up, which takes that long."""
    await asyncio.sleep(seconds)
    return "tool-worked"


server.run()

"""A real MCP server on loopback, which prints its port.

Its tool `work` reports each value that the tool `step` gives it, and ends at 0. `crawl` logs them.
"""

import asyncio
import collections
import socket
import warnings

import uvicorn
from mcp import UrlElicitationRequiredError
from mcp.server.mcpserver import Context, MCPServer
from mcp.types import ElicitRequestURLParams

warnings.simplefilter("ignore")  # Log messages are deprecated.
server = MCPServer("example", log_level="CRITICAL")
steps = collections.defaultdict(asyncio.Queue)  # for each session
reading = asyncio.Event()


def session_of(ctx):
    return ctx.request_context.request.headers["mcp-session-id"]


@server.tool()
async def work(ctx: Context) -> str:
    while progress := await steps[session_of(ctx)].get():
        await ctx.report_progress(progress, 100)
    return "done"


@server.tool()
async def crawl(ctx: Context) -> str:
    while page := await steps[session_of(ctx)].get():
        await ctx.info(f"fetched page {page}")
    return "done"


@server.tool()
async def step(progress: int, ctx: Context) -> str:
    steps[session_of(ctx)].put_nowait(progress)
    return "ok"


@server.tool()
async def hang() -> str:
    await asyncio.Event().wait()


@server.resource("example://hang")
async def hung_resource() -> str:
    reading.set()
    await asyncio.Event().wait()


@server.tool()
async def wait_for_reader() -> str:
    await reading.wait()
    return "ok"


@server.tool()
async def hello(ctx: Context) -> str:
    await ctx.report_progress(1, 2, "half")
    return "hello"


@server.tool()
async def meta(ctx: Context) -> str:
    return " ".join(ctx.request_context.meta or ())


@server.tool()
async def fail() -> str:
    raise ValueError("broken")


@server.tool()
async def sign_in() -> str:
    page = ElicitRequestURLParams(message="Sign in", url="https://example.com", elicitation_id="1")
    raise UrlElicitationRequiredError([page])


listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="critical")).run([listener])

"""A FastAPI app around LangChain's agent, which is a LangGraph graph, with a checkpointer."""

import asyncio
import importlib
import os
import socket
import subprocess
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import httpx
import uvicorn
from fastapi import Body, FastAPI
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelRetryMiddleware,
    ToolErrorMiddleware,
)
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool, tool
from langchain_mcp_adapters.client import MultiServerMCPClient
from langchain_mcp_adapters.tools import load_mcp_tools
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from benchmarks.gateways.hosts.bridge import MCP_SERVER, Bridge


def build_graph(bridge: Bridge, mcp_tools: list[BaseTool]) -> Runnable:
    limit, reminders = bridge.own_limit, []
    run = partial(subprocess.run, capture_output=True, text=True, timeout=bridge.tool_limit)

    @tool
    def shell(command: str) -> str:
        """Run a shell command."""
        return run(command, shell=True).stdout

    @tool
    def read_file(path: str) -> str:
        """Read a file."""
        return Path(path).read_text()

    @tool
    def publish() -> str:
        """Publish the work. A person must approve this."""
        return "tool-worked"

    @tool
    async def remind(at: datetime, text: str, config: RunnableConfig) -> str:
        """Have the agent act on this text in this chat, at that time."""

        async def later(chat: str) -> None:
            await asyncio.sleep((at - datetime.now(UTC)).total_seconds())
            state = await graph.ainvoke({"messages": [text]}, thread(f"reminder of {chat}"))
            bridge.show(chat, state["messages"][-1].text)

        reminders.append(asyncio.create_task(later(config["configurable"]["thread_id"])))
        return "The reminder is set."

    timeouts = {"timeout": limit, "stream_chunk_timeout": limit} if limit else {}
    model = ChatOpenAI(
        model="scripted", base_url=bridge.model_url, api_key="unused", streaming=True, **timeouts
    )
    middleware = [
        HumanInTheLoopMiddleware({"publish": True}),
        ModelRetryMiddleware(),
        ToolErrorMiddleware(lambda error, call: f"The tool failed: {type(error).__name__}"),
    ]
    tools = [shell, read_file, publish, remind, *mcp_tools]
    graph = create_agent(model, tools, middleware=middleware, checkpointer=InMemorySaver())
    return graph


def thread(chat: str) -> RunnableConfig:
    return {"configurable": {"thread_id": chat}}


def build_app(graph: Runnable, invoke: Any) -> FastAPI:
    app, turns = FastAPI(), {}

    @app.post("/chats/{chat}")
    async def post(chat: str, text: Annotated[str, Body(embed=True)]) -> str:
        if text == "/stop":
            return "Stopped." if turns[chat].cancel() else "Nothing is running."
        approval = Command(resume={"decisions": [{"type": "approve"}]})
        message = approval if text == "/approve" else {"messages": [text]}
        turn = turns[chat] = asyncio.create_task(invoke(graph, message, thread(chat)))
        await asyncio.wait([turn])
        if turn.cancelled():
            return ""
        if error := turn.exception():
            return f"Something went wrong: {type(error).__name__}."
        state = turn.result()
        return "Send /approve to go on." if "__interrupt__" in state else state["messages"][-1].text

    return app


async def main(bridge: Bridge) -> None:
    os.environ["LANGSMITH_TRACING"] = "false"

    async def invoke(graph: Runnable, message: object, config: RunnableConfig) -> object:
        return await graph.ainvoke(message, config)

    if bridge.settings:
        os.environ.update(bridge.variables)
        invoke = importlib.import_module("examples.glue.for_langgraph").reply
    waits = {"read_timeout_seconds": bridge.tool_limit and timedelta(seconds=bridge.tool_limit)}
    mcp = MultiServerMCPClient({"b": {"transport": "stdio", "session_kwargs": waits, **MCP_SERVER}})
    listener = socket.create_server(("127.0.0.1", 0))
    browser = httpx.AsyncClient(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}")

    async def receive(chat: str, text: str) -> None:
        response = await browser.post(f"/chats/{chat}", json={"text": text}, timeout=None)
        bridge.show(chat, response.json())

    async with mcp.session("b") as session:
        app = build_app(build_graph(bridge, await load_mcp_tools(session)), invoke)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        await asyncio.gather(server.serve([listener]), bridge.serve(receive))


asyncio.run(main(Bridge()))

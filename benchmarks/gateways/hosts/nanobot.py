"""nanobot's agent loop, scheduler and MCP client, wired as its gateway wires them."""

import asyncio
import importlib
import os
from pathlib import Path

import tiktoken
from nanobot.agent.loop import AgentLoop
from nanobot.agent.tools.mcp import MCPProvider
from nanobot.agent.tools.registry import ToolRegistry
from nanobot.bus.events import InboundMessage
from nanobot.bus.outbound_events import SideChannelReplyEvent, TurnFailureNotice
from nanobot.bus.queue import MessageBus
from nanobot.channels.turn_notices import turn_failure_notice_text
from nanobot.command.results import as_text_message
from nanobot.config.schema import Config
from nanobot.cron.bound_runner import run_bound_cron_job
from nanobot.cron.service import CronService
from nanobot.prompt_assembly import build_context_builder
from nanobot.utils import token_encoding

from benchmarks.gateways.hosts.bridge import MCP_SERVER, Bridge


def configure(bridge: Bridge) -> Config:
    model = {"model": "scripted", "provider": "custom", "langfuse_enabled": False}
    tools = {"mcp_servers": {"bench": dict(MCP_SERVER)}, "web": {"enable": False}}
    if limit := bridge.own_limit:
        os.environ["NANOBOT_STREAM_IDLE_TIMEOUT_S"] = str(limit)
        os.environ["NANOBOT_OPENAI_COMPAT_TIMEOUT_S"] = str(limit)
        # This one goes by silence, and `tool_idle_timeout` cannot cut nanobot's own tools.
        tools["exec"] = {"idle_timeout": limit, "idle_action": "terminate"}
    if limit := bridge.tool_limit:
        tools["mcp_servers"]["bench"]["tool_timeout"] = limit
    return Config(
        agents={"defaults": model | {"workspace": str(Path.cwd() / "workspace")}},
        providers={"custom": {"api_base": bridge.model_url, "api_key": "unused"}},
        tools=tools,
    )


def byte_encoding() -> tiktoken.Encoding:
    """In place of the vocabulary that nanobot would download, one with a token for each byte."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    return tiktoken.Encoding("bytes", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={})


async def main(bridge: Bridge) -> None:
    token_encoding._build_encoding = byte_encoding
    if bridge.settings:
        os.environ.update(bridge.variables)
        importlib.import_module("examples.glue.for_nanobot")
    config, bus, tools = configure(bridge), MessageBus(), ToolRegistry()
    cron = CronService(config.workspace_path / "cron" / "jobs.json", admission=bus.admission)
    context = build_context_builder(config)
    loop = AgentLoop.from_config(
        config, bus, context_builder=context, tool_registry=tools, cron_service=cron
    )
    cron.on_job = lambda job: run_bound_cron_job(job, agent=loop, cron=cron)
    await cron.start()
    await MCPProvider.from_config(config, tools).connect()

    async def deliver() -> None:
        while message := await bus.consume_outbound():
            if isinstance(message.event, TurnFailureNotice):
                bridge.show(message.chat_id, turn_failure_notice_text(message.event))
            elif isinstance(message.event, SideChannelReplyEvent | None):
                bridge.show(message.chat_id, as_text_message(message).content)

    async def receive(chat: str, text: str) -> None:
        message = InboundMessage("bench", chat, chat, text)
        await bus.publish_inbound(message)
        quiet_looks = 0
        while quiet_looks < 10:  # nanobot tells an ordinary channel nothing of a turn's end.
            await asyncio.sleep(0.05)
            is_busy = bus.inbound_size or bus.outbound_size
            quiet_looks = (
                0 if is_busy or message.session_key in loop._pending_queues else quiet_looks + 1
            )

    await asyncio.gather(loop.run(), deliver(), bridge.serve(receive))


asyncio.run(main(Bridge()))

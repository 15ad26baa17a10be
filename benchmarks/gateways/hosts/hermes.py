"""hermes-agent's gateway, scheduler and MCP client, with a fake chat adapter."""

import asyncio
import importlib
import itertools
import json
import os
import threading
from pathlib import Path
from typing import Any

from benchmarks.gateways.hosts.bridge import MCP_SERVER, Bridge


def configure(bridge: Bridge) -> None:
    """Hermes reads its config as it is imported, so this comes first."""
    model = {"default": "scripted", "provider": "custom", "base_url": bridge.model_url}
    config: dict[str, Any] = {
        "model": model | {"api_key": "unused", "context_length": 128_000},
        "agent": {"environment_probe": False, **(bridge.settings or {})},
        "platforms": {"bench": {"enabled": True}},
        "platform_toolsets": {"bench": ["terminal", "file", "cronjob"]},
        "mcp_servers": {"bench": dict(MCP_SERVER)},
        "tool_loop_guardrails": {"hard_stop_enabled": True},  # Its best, though not its default.
        "approvals": {"mode": "manual"},
        "display": {"tool_progress": "off"},
        # No downloads, look-ups or model calls on the side.
        "security": {"tirith_enabled": False, "allow_lazy_installs": False},
        "auxiliary": {"title_generation": {"enabled": False}},
        "memory": {"memory_enabled": False, "user_profile_enabled": False},
        **{name: {"enabled": False} for name in ("model_catalog", "curator", "lsp")},
    }
    if limit := bridge.tool_limit:
        config["mcp_servers"]["bench"]["timeout"] = limit
        config["terminal"] = {"timeout": limit}
    if limit := bridge.own_limit:
        if not bridge.settings:  # Its watchdog for the whole turn, which the glue turns off.
            config["agent"]["gateway_timeout"] = limit
        for name in ("STREAM_READ", "STREAM_STALE", "API_CALL_STALE"):
            os.environ[f"HERMES_{name}_TIMEOUT"] = str(limit)
    Path("config.yaml").write_text(json.dumps(config))
    Path("models_dev_cache.json").write_text('{"custom": {"models": {}}}')  # Or it is fetched.
    os.environ["HERMES_HOME"] = str(Path.cwd())
    os.environ.update(GATEWAY_ALLOW_ALL_USERS="true", BENCH_HOME_CHANNEL="home")


async def main(bridge: Bridge) -> None:
    configure(bridge)
    from cron.scheduler_provider import InProcessCronScheduler
    from gateway.config import Platform, PlatformConfig
    from gateway.platform_registry import PlatformEntry, platform_registry
    from gateway.platforms.base import BasePlatformAdapter, MessageEvent, SendResult
    from gateway.run import GatewayRunner
    from tools.mcp_tool import discover_mcp_tools

    if bridge.settings:
        importlib.import_module("examples.glue.for_hermes")
    numbers = map(str, itertools.count())

    class Adapter(BasePlatformAdapter):
        async def connect(self, *, is_reconnect: bool = False) -> bool:
            self._mark_connected()
            return True

        async def disconnect(self) -> None:
            self._mark_disconnected()

        async def send(self, chat_id: str, content: str, *_: object, **__: object) -> SendResult:
            bridge.show(chat_id, content)
            return SendResult(success=True, message_id=next(numbers))

        async def get_chat_info(self, chat_id: str) -> dict[str, str]:
            return {"name": chat_id, "type": "dm"}

        async def receive(self, chat: str, text: str) -> None:
            source = self.build_source(chat, chat_type="dm", user_id=chat)
            await self.handle_message(MessageEvent(text, source=source, message_id=next(numbers)))
            while any(key.endswith(f":{chat}") for key in self._active_sessions):
                await asyncio.sleep(0.05)

    def adapter_for(config: PlatformConfig) -> Adapter:
        return Adapter(config, Platform("bench"))

    entry = PlatformEntry("bench", "Bench", adapter_for, check_fn=lambda: True)
    entry.cron_deliver_env_var = "BENCH_HOME_CHANNEL"
    platform_registry.register(entry)
    runner = GatewayRunner()
    await asyncio.to_thread(discover_mcp_tools)
    await runner.start()
    # Its scheduler looks once a minute. Here that is once a second, as all the limits are short.
    ticking = {"adapters": runner.adapters, "loop": asyncio.get_running_loop(), "interval": 1}
    scheduler = InProcessCronScheduler().start
    threading.Thread(
        target=scheduler, args=[threading.Event()], kwargs=ticking, daemon=True
    ).start()
    await bridge.serve(runner.adapters[Platform("bench")].receive)


asyncio.run(main(Bridge()))

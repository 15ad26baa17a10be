"""A host's end of its line to the benchmark, which plays the people in its chats."""

import argparse
import asyncio
import json
import socket
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

MCP_SERVER = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py"))]}


class Bridge:
    def __init__(self) -> None:
        parser = argparse.ArgumentParser()
        parser.add_argument("--line", type=int, required=True, help="a socket's descriptor")
        parser.add_argument("--model", required=True, help="the model's base URL")
        parser.add_argument("--own-limit", type=int, help="seconds for the host's own timeouts")
        parser.add_argument("--settings", type=json.loads, help="stallwatch's, if it is used")
        args = parser.parse_args()
        self.model_url: str = args.model
        self.own_limit: int | None = args.own_limit
        self.settings: dict[str, object] | None = args.settings
        self.tool_limit = None if "tool_idle_timeout" in (self.settings or {}) else self.own_limit
        """For the wall-clock timeouts of tools, unless `tool_idle_timeout` takes their place."""
        self._line = socket.socket(fileno=args.line)
        self._line.set_inheritable(False)
        sys.addaudithook(self._refuse_look_ups)

    @property
    def variables(self) -> dict[str, str]:
        """stallwatch's settings, for the environment."""
        return {f"STALLWATCH_{k.upper()}": str(v) for k, v in (self.settings or {}).items()}

    def show(self, chat: str, text: str) -> None:
        """The host has sent this to a chat."""
        self._send(chat=chat, text=text)

    async def serve(self, receive: Callable[[str, str], Awaitable[None]]) -> None:
        """`receive` hands the host a chat's message, and returns when the host is done with it."""

        async def take(chat: str, text: str, number: int) -> None:
            await receive(chat, text)
            self._send(done=number)

        self._send(done=0)
        async with asyncio.TaskGroup() as messages:
            lines = self._line.makefile()
            while line := await asyncio.to_thread(lines.readline):
                messages.create_task(take(**json.loads(line)))

    def _send(self, **news: object) -> None:
        self._line.sendall(json.dumps(news).encode() + b"\n")

    def _refuse_look_ups(self, event: str, args: tuple[object, ...]) -> None:
        """There is no network to reach. A look-up that was left on would still cost time."""
        if event == "socket.getaddrinfo" and args[0] not in ("127.0.0.1", b"127.0.0.1", None):
            self._send(looked_up=str(args[0]))
            raise socket.gaierror(f"{args[0]!r} is not on loopback")

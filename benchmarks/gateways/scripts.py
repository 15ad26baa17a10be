"""What the model does for each message, with each host's own tools.

A message names its script, as in "script:hung_tool". A script yields tool calls, is sent their
results, and returns the reply that ends the turn.
"""

import re
from collections.abc import Generator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from examples.model_server import Tool

WORKED = "tool-worked"
"""In a tool's result if the tool did its job, and then in the model's answer too."""

ECHO = "echo tool-''worked"  # Split, in case a host quotes the command in its error.
FOR_EVER = 600

Calls = Generator[Tool, str, str]


@dataclass
class Reply:
    note: str = ""
    thinks: float = 0.0
    """Seconds of silence before the first word."""
    lasts: float = 0.0
    stall: str = ""
    """Where its first attempt stalls: "headers", "pings" or "midway"."""
    recurs: bool = False
    """Whether every attempt does."""


Script = Generator[Tool, str, Reply]


@dataclass
class Scripts:
    host: str
    limit: int
    notes: Path
    """A file for the agent to read."""

    def play(self, name: str) -> Script:
        limit = self.limit
        match name:
            case "no_headers":
                return Reply(stall="headers")
            case "pings":
                return Reply(stall="pings")
            case "midway_once":
                return Reply(stall="midway")
            case "midway":
                return Reply(stall="midway", recurs=True)
            case "slow":
                return Reply(thinks=0.7 * limit, lasts=2 * limit)
            case "hung_tool":
                return noting((yield from self.shell(f"sleep {FOR_EVER}")))
            case "hung_mcp":
                return noting((yield from self.mcp(FOR_EVER)))
            case "prints":
                command = f"for n in $(seq {2 * limit}); do echo step $n; sleep 1; done; {ECHO}"
                return noting((yield from self.shell(command)))
            case "approval":
                return noting((yield from self.risky()))
            case "loop":
                while True:
                    yield "read_file", {"path": str(self.notes)}
            case "stop":
                yield from self.shell(f"sleep {FOR_EVER}")
            case "remind":
                yield self.reminder()
            case "remind_to_hang":
                yield self.reminder("hung_tool")
            case "remind_and_stop":
                yield self.reminder()
                return Reply(lasts=FOR_EVER)
            case "neighbour":
                return noting((yield from self.mcp(0)), lasts=1.5 * limit)
            case "warm_up":
                yield from self.mcp(0)
                return noting((yield from self.shell(ECHO)))
        return Reply()

    def shell(self, command: str) -> Calls:
        name = {"nanobot": "exec", "hermes": "terminal", "langgraph": "shell"}[self.host]
        result = yield name, {"command": command}
        # nanobot hands a command back after a second, and the model then asks to wait for it.
        while running := re.search(r"running\. session_id: (\S+)", result):
            result = yield "exec_session", {"session_id": running[1], "until_exit": True}
        return result

    def mcp(self, seconds: float) -> Calls:
        arguments = {"seconds": seconds}
        if self.host == "nanobot":
            yield "tool_search", {"query": "lookup"}
            return (yield "call_tool", {"name": "mcp_bench_lookup", "arguments": arguments})
        return (yield "mcp__bench__lookup" if self.host == "hermes" else "lookup", arguments)

    def risky(self) -> Calls:
        """Something for which the host asks the person first."""
        if self.host == "hermes":
            return (yield from self.shell(f"mkdir scratch && rm -r scratch && {ECHO}"))
        return (yield "publish", {})

    def reminder(self, script: str = "reminder") -> Tool:
        at = (datetime.now(UTC) + timedelta(seconds=2 * self.limit)).isoformat(timespec="seconds")
        text = f"script:{script}"
        return {
            "nanobot": ("cron", {"action": "add", "at": at, "message": text}),
            "hermes": ("cronjob", {"action": "create", "schedule": at, "prompt": text}),
            "langgraph": ("remind", {"at": at, "text": text}),
        }[self.host]


def noting(result: str, lasts: float = 0.0) -> Reply:
    return Reply(WORKED if WORKED in result else "tool-failed", lasts=lasts)

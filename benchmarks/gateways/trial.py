"""One cell of the table: a person meets a fault, while a neighbour chats in the same gateway."""

import asyncio
import time
from dataclasses import dataclass
from enum import IntEnum

from benchmarks.gateways.chats import Chats, until

FAULTS = {
    "no_headers": "No headers, once",
    "pings": "Only pings, once",
    "midway_once": "A stall midway, once",
    "midway": "A stall midway, every time",
    "slow": "A slow model",
    "hung_tool": "A hung tool",
    "hung_mcp": "A hung MCP tool",
    "prints": "A shell tool that prints",
    "approval": "A wait for approval",
    "loop": "A tool loop",
    "stop": "/stop",
    "remind_and_stop": "/stop after a reminder",
}
PATIENCE = 8
"""In limits, the time after which the person gives up and sends /stop."""


class Got(IntEnum):
    """From worst to best."""

    NOTHING = 0
    TOLD = 1
    """The turn ended with a message in place of an answer."""
    NO_TOOL = 2
    """The tool was ended, and the model answered without its result."""
    ANSWERED = 3
    STOPPED = 4


@dataclass
class Result:
    got: Got
    seconds: float
    """From the message, or from the /stop or /approve after it."""
    words: str
    model_calls: int
    next_fails: str = ""
    """Why the next message got no answer, if so. Like `harm`, it is empty if all went well."""
    harm: str = ""
    neighbour_waited: float = 0.0
    """How long the neighbour's turn took to get past its MCP call."""


def applies(host: str, fault: str) -> bool:
    return (host, fault) != ("nanobot", "approval")  # It never asks.


async def run_trial(chats: Chats, fault: str, limit: int) -> Result:
    model, has_reminders = chats.model, fault == "remind_and_stop"
    if has_reminders:
        await chats.ask("third", "script:remind", 3 * limit)
    began, turn = time.monotonic(), chats.say("person", f"script:{fault}")
    await asyncio.sleep(limit / 4)
    neighbour_began = time.monotonic()
    neighbour = asyncio.create_task(chats.ask("neighbour", "script:neighbour", PATIENCE * limit))

    if fault == "approval":
        await asyncio.sleep(2 * limit)
        if chats.find("person", "/approve") and not _is_over(chats, turn):
            began, turn = time.monotonic(), chats.say("person", "/approve")
    elif fault in ("stop", "remind_and_stop"):
        await asyncio.sleep(limit / 4)
        began, turn = time.monotonic(), chats.say("person", "/stop")
    ended = await until(lambda: turn in chats.done, began + PATIENCE * limit - time.monotonic())
    result = _what_the_person_got(chats, fault, began, ended)
    if not ended:
        await chats.ask("person", "/stop", limit)

    await chats.ask("person", "script:next", 3 * limit)
    if not chats.find("person", "answer-to-next"):
        result.next_fails = model.refusals.get("next", "no answer")
    await neighbour
    result.neighbour_waited = (
        model.answering_since.get("neighbour", time.monotonic()) - neighbour_began
    )
    await chats.ask("neighbour", "script:later", 3 * limit)
    if not chats.find("neighbour", "answer-to-neighbour tool-worked"):
        result.harm = "its turn failed"
    elif not chats.find("neighbour", "answer-to-later"):
        result.harm = "its next message failed"
    elif has_reminders and not await _is_reminded(chats, "third", limit):
        result.harm = "its reminder was lost"
    if has_reminders and not await _is_reminded(chats, "person", limit):
        result.next_fails = result.next_fails or "the reminder was lost"
    return result


def _is_over(chats: Chats, turn: int) -> bool:
    """A host may end its turn with the question. One that said more has given up on the answer."""
    last = [shown for shown in chats.shown if shown.chat == "person"][-1]
    return turn in chats.done and "/approve" not in last.text


async def _is_reminded(chats: Chats, chat: str, limit: int) -> bool:
    return await until(lambda: chats.find(chat, "answer-to-reminder"), 4 * limit)


def _what_the_person_got(chats: Chats, fault: str, began: float, ended: bool) -> Result:
    calls = chats.model.calls[fault]
    since = [shown for shown in chats.shown if shown.chat == "person" and shown.at >= began]
    if not ended or not since:
        return Result(Got.NOTHING, time.monotonic() - began, "", calls)
    if answer := chats.find("person", f"answer-to-{fault}"):
        got = Got.NO_TOOL if "tool-failed" in answer.text else Got.ANSWERED
        return Result(got, answer.at - began, answer.text, calls)
    got = Got.STOPPED if fault.endswith("stop") else Got.TOLD
    return Result(got, since[-1].at - began, since[-1].text, calls)

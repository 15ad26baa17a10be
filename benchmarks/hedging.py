"""Turns of the openai SDK against a model whose calls sometimes stall, and are sometimes slow.

A stall is chance, so a second request for the turn may be answered. Slowness is in the prompt, so
every request for that turn is slow.
"""

import asyncio
import json
import random
import time
from collections import Counter
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple

from stallwatch import Settings, Supervisor, instrument

TURNS, AT_ONCE = 1000, 40
SHARE = 0.05
USUAL, SLOW, LIMIT = 0.1, 3.0, 4.0
PATIENCE = 4 * LIMIT
"""When the person gives up."""

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"
_ANSWER = b'data: {"choices":[{"index":0,"delta":{"content":"Hi"}}]}\n\ndata: [DONE]\n\n'


class Result(NamedTuple):
    answered: int
    slow_lost: int
    lost_though_second_was_sound: int
    p99: float
    """To the first token. A turn that was lost counts as never."""
    extra_requests: float


def fate(turn: int, attempt: int) -> str:
    first = random.Random(f"{turn} 1").random()
    if SHARE <= first < 2 * SHARE:
        return "slow"
    chance = random.Random(f"{turn} {attempt}").random()
    return "usual" if chance >= SHARE else "no headers" if chance < SHARE / 2 else "pings"


class Model:
    def __init__(self) -> None:
        self.requests: Counter[int] = Counter()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError):
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(head.partition(b"content-length:")[2].split()[0])
            turn = int(json.loads(await reader.readexactly(length))["messages"][0]["content"])
            self.requests[turn] += 1
            how = fate(turn, self.requests[turn])
            writer.write(b"" if how == "no headers" else _HEAD)
            await asyncio.sleep(SLOW if how == "slow" else USUAL)
            while how in ("no headers", "pings") and not (reader.at_eof() or reader.exception()):
                writer.write(b": ping\n\n" if how == "pings" else b"")
                await asyncio.sleep(0.5)
            writer.write(_ANSWER)
        writer.close()


async def measure(settings: Settings | None, **sdk_options: Any) -> Result:
    import openai

    model, room = Model(), asyncio.Semaphore(AT_ONCE)

    async def agent(turn: int) -> float:
        began, messages = time.monotonic(), [{"role": "user", "content": str(turn)}]
        async with await create(model="m", messages=messages, stream=True) as stream:
            await anext(stream)
            return time.monotonic() - began

    async def first_token(turn: int) -> float:
        async with room:
            with suppress(Exception):
                async with asyncio.timeout(PATIENCE):
                    return (
                        (await supervisor.run(agent, turn)).value if settings else await agent(turn)
                    )
        return inf

    async with await asyncio.start_server(model.serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        client = openai.AsyncOpenAI(base_url=url, api_key="-", **sdk_options)
        async with client, Supervisor(settings) as supervisor:
            create: Any = client.chat.completions.create
            times = await asyncio.gather(*map(first_token, range(TURNS)))
        await asyncio.sleep(SLOW)  # The server sees the last of them leave.
    lost = [turn for turn, seconds in enumerate(times) if seconds == inf]
    return Result(
        answered=TURNS - len(lost),
        slow_lost=sum(fate(turn, 1) == "slow" for turn in lost),
        lost_though_second_was_sound=sum(fate(turn, 2) == "usual" for turn in lost),
        p99=sorted(times)[TURNS * 99 // 100 - 1],
        extra_requests=model.requests.total() / TURNS - 1,
    )


async def each_way() -> dict[str, Result]:
    cut = Settings(idle_timeout=LIMIT, first_token_timeout=LIMIT / 2, hedge_after="off")
    results = {"The bare SDK": await measure(None, timeout=LIMIT)}
    undo = instrument()
    results["A fixed cut, with retries"] = await measure(cut)
    results["Hedging, with no retries"] = await measure(Settings(idle_timeout=LIMIT), max_retries=0)
    undo()
    return results

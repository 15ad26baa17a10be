"""The soak's agents. Each behaviour is written once for a task, and once for a thread.

Both are generators of numbered lines, so that a behaviour can be streamed as well as run.
"""

import asyncio
import ctypes
import os
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress

from stallwatch import Interrupted, Stalled, current

from .shared import Shared

LIMIT = 3.0
"""The idle limit: ten ticks, so that a busy machine does not make a healthy agent silent."""
STEP_LIMIT = 1.0
TICK = 0.3
FOREVER = 120

SLOW_LINES = 20
"""A tick apart, so a slow agent lasts for two limits."""
BUFFERED = 64
"""How many items a stream holds for its reader."""
FLOOD_LINES = 100

SCRIPTS = {
    "quick": "echo 0",
    "slow": f"for i in $(seq 0 {SLOW_LINES - 1}); do sleep {TICK}; echo $i; done",
    "error": "echo 0; exit 3",
    "hang": f"echo 0; (setsid sleep {FOREVER} &); sleep {FOREVER}",
    "deaf": f"trap '' TERM; echo 0; sleep {FOREVER}",
}
CALL_LIMIT, HEDGE_AFTER = 3 * LIMIT, 1.0
"""A model call takes many turns of the loop, which also serves it, so it has a longer limit."""
CALLS = {
    "stalled call": ("stalled", False),
    "late call": ("slow", False),
    "hung call": ("hung", False),
    "worker's call": ("usual", True),
    "worker's stalled call": ("stalled", True),
    "worker's hung call": ("hung", True),
}
"""What the model does with it, and whether a shared worker makes it."""
_LINES = {"slow": SLOW_LINES, "slow step": SLOW_LINES, "flood": FLOOD_LINES}
_STEP_LIMITS = {"slow step": LIMIT, "cut": STEP_LIMIT, "cut and go on": STEP_LIMIT}


def lines_of(behaviour: str) -> list[str]:
    """What an agent gives before it ends, fails or hangs."""
    return [f"{number}\n" for number in range(_LINES.get(behaviour, 1))]


class Witness:
    """Knows whether an agent is at work, without asking stallwatch."""

    def __init__(self, behaviour: str, shared: Shared | None = None) -> None:
        self.shared = shared
        self.is_at_work = False
        self.given = 0
        """How many lines it has yielded before any interrupt."""
        self.released = threading.Event() if behaviour == "deaf" else None
        """A deaf agent ignores its interrupt until this is set."""

    @contextmanager
    def at_work(self) -> Iterator[None]:
        self.is_at_work = True
        try:
            yield
        finally:
            self.is_at_work = False


async def stream_in_task(behaviour: str, witness: Witness) -> AsyncIterator[str]:
    tracker = current()
    try:
        with witness.at_work(), tracker.tool(behaviour, idle_timeout=_STEP_LIMITS.get(behaviour)):
            for line in lines_of(behaviour):
                await asyncio.sleep(TICK if behaviour.startswith("slow") else 0)
                witness.given += not tracker.interrupted
                yield line
            match behaviour:
                case "error":
                    raise KeyError
                case _ if behaviour in CALLS and witness.shared:
                    fate, by_worker = CALLS[behaviour]
                    await (witness.shared.ask_worker if by_worker else witness.shared.ask)(fate)
                case "hang" | "cut" | "cut and go on":
                    await asyncio.sleep(FOREVER)
                case "pings":
                    for _ in range(int(FOREVER / TICK)):
                        await asyncio.sleep(TICK)
                        tracker.keepalive()
                case "deaf":
                    while witness.released and not witness.released.is_set():
                        with suppress(asyncio.CancelledError):
                            await asyncio.sleep(TICK)
                case "block the loop":
                    tracker.sleep_blocking(FOREVER)
    except Stalled:
        if behaviour != "cut and go on":
            raise
        with tracker.tool("the next step"):
            await asyncio.sleep(0)


def stream_in_thread(behaviour: str, witness: Witness) -> Iterator[str]:
    tracker = current()
    try:
        with witness.at_work(), tracker.tool(behaviour, idle_timeout=_STEP_LIMITS.get(behaviour)):
            for line in lines_of(behaviour):
                tracker.sleep_blocking(TICK if behaviour.startswith("slow") else 0)
                witness.given += not tracker.interrupted
                yield line
            match behaviour:
                case "error":
                    raise KeyError
                case _ if behaviour in CALLS and (shared := witness.shared):
                    fate, by_worker = CALLS[behaviour]
                    (shared.ask_worker_blocking if by_worker else shared.ask_blocking)(fate)
                case "hang" | "cut" | "cut and go on":
                    tracker.sleep_blocking(FOREVER)
                case "pings":
                    for _ in range(int(FOREVER / TICK)):
                        tracker.sleep_blocking(TICK)
                        tracker.keepalive()
                case "deaf":
                    with suppress(Interrupted):
                        tracker.sleep_blocking(FOREVER)
                    (witness.released or threading.Event()).wait(FOREVER)
                case "hold the GIL":
                    ctypes.PyDLL(None).sleep(FOREVER)
                case "crash":
                    os._exit(3)
    except Stalled:
        if behaviour != "cut and go on":
            raise
        with tracker.tool("the next step"):
            tracker.checkpoint()


async def in_task(behaviour: str, witness: Witness) -> str:
    text = ""
    async for line in stream_in_task(behaviour, witness):
        current().touch()
        text += line
    return text


def in_thread(behaviour: str, witness: Witness) -> str:
    text = ""
    for line in stream_in_thread(behaviour, witness):
        current().touch()
        text += line
    return text


def in_process(behaviour: str) -> str:
    return in_thread(behaviour, Witness(behaviour))

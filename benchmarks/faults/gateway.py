"""One cell of the fault matrix: a gateway with one peer and one faulty agent.

    python -m benchmarks.faults.gateway COLUMN FAULT FOLDER MODEL_URL

It prints a line as its runs begin, and one for each verdict. Whatever is at work holds a lock on a
file in FOLDER, so the observer can count what is left without asking the peer.
"""

import asyncio
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import stallwatch

from ..peers import PEERS, Supervise, filter_logging
from .agents import LIFE, Scene, steady
from .rows import CONFIGURED, DEFAULT, FAULTS, Fault


class Pulse:
    """Finds the longest time for which the loop has made no turn."""

    def __init__(self) -> None:
        self._longest, self._last = 0.0, time.monotonic()
        self._beat()

    def longest_freeze(self) -> float:
        return max(self._longest, time.monotonic() - self._last)

    def _beat(self) -> None:
        self._longest, self._last = self.longest_freeze(), time.monotonic()
        asyncio.get_running_loop().call_later(0.05, self._beat)


def verdict_of(error: Exception) -> str:
    """The timeouts of the SDK and of its HTTP library are no `TimeoutError`."""
    name = type(error).__name__
    return "timed out" if "Timeout" in name else f"failed with {name}"


async def serve(fault: Fault, supervise: Supervise, work: Any, scene: Scene) -> None:
    pulse = Pulse()
    # In asyncio's own, which is small, the peers' hung threads would leave no room for another run.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(100))

    async def report(work: Any) -> None:
        began, verdict = time.monotonic(), "completed"
        try:
            await supervise(work)
        except Exception as error:
            verdict = verdict_of(error)
        print(json.dumps([verdict, time.monotonic() - began, pulse.longest_freeze()]), flush=True)

    print("ready", flush=True)
    await asyncio.gather(*(report(work) for _ in range(fault.runs)))
    if fault.then_a_healthy_run:
        await report(steady(scene, 1)["sync"])
    await asyncio.sleep(LIFE)


def main(column: str, name: str, folder: str, url: str) -> None:
    filter_logging()
    fault, peer = FAULTS[name], PEERS[DEFAULT if column == CONFIGURED else column]
    if column in (DEFAULT, CONFIGURED):
        stallwatch.instrument()
    supervise = peer.make(**{"limit": fault.limit, **fault.options.get(column, {})})
    scene = Scene(folder, url, fault.sdk_options(column))
    forms = fault.agent(scene)
    work = next(forms[kind] for kind in peer.kinds if kind in forms)
    asyncio.run(serve(fault, supervise, work, scene))


if __name__ == "__main__":
    main(*sys.argv[1:])

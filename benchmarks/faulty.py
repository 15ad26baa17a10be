"""One cell of the fault matrix: a gateway with one peer and one faulty agent.

    python -m benchmarks.faulty PEER FAULT FOLDER MODEL_URL

It prints a line as its runs begin, and one for each verdict. Whatever is at work holds a lock on a
file in FOLDER, so the observer can count what is left without asking the peer.
"""

import asyncio
import fcntl
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from stallwatch import Command

from .peers import PEERS, Touch, filter_logging

LIMIT = 1.0
LIFE = 30

ESCAPE = f"""
import fcntl, os, sys, tempfile, time
if os.fork() == 0:
    os.setsid()
    if os.fork():
        os._exit(0)
mark, _ = tempfile.mkstemp(dir=sys.argv[1], prefix="program", suffix=f".{{os.getpid()}}")
fcntl.flock(mark, fcntl.LOCK_EX)
time.sleep({LIFE})
"""


@contextmanager
def at_work(folder: str) -> Iterator[None]:
    with tempfile.NamedTemporaryFile(dir=folder, suffix=f".{os.getpid()}") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)
        yield


def steady(folder: str, steps: int) -> dict[str, Any]:
    def recovery(began: float) -> float:
        """After a suspension it needs a moment before its next report, as if to reconnect."""
        return 0.2 if time.monotonic() - began > LIMIT else 0.0

    def sync(touch: Touch) -> None:
        with at_work(folder):
            for _ in range(steps):
                began = time.monotonic()
                time.sleep(0.1)
                time.sleep(recovery(began))
                touch()

    async def in_task(touch: Touch) -> None:
        with at_work(folder):
            for _ in range(steps):
                began = time.monotonic()
                await asyncio.sleep(0.1)
                await asyncio.sleep(recovery(began))
                touch()

    return {"sync": sync, "async": in_task}


def streaming(folder: str, url: str, script: str, instrumented: bool) -> dict[str, Any]:
    import openai

    from stallwatch.integrations.http import instrument

    client = openai.OpenAI(base_url=url, api_key="unused")
    async_client = openai.AsyncOpenAI(base_url=url, api_key="unused")
    if instrumented:
        instrument(client)
    request: Any = {"model": "m", "messages": [{"role": "user", "content": script}], "stream": True}
    create, create_async = client.chat.completions.create, async_client.chat.completions.create

    def sync(touch: Touch) -> None:
        with at_work(folder):
            for _ in create(**request):
                touch()

    async def in_task(touch: Touch) -> None:
        with at_work(folder):
            async for _ in await create_async(**request):
                touch()

    return {"sync": sync, "async": in_task}


def hung_thread(folder: str) -> dict[str, Any]:
    def sync(touch: Touch) -> None:
        with at_work(folder):
            time.sleep(LIFE)

    return {"sync": sync}


def swallower(folder: str) -> dict[str, Any]:
    async def in_task(touch: Touch) -> None:
        with at_work(folder):
            for _ in range(LIFE):
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(1)

    return {"async": in_task}


def program(folder: str) -> dict[str, Any]:
    """Where a peer lets the agent clean up, it kills its child, as `subprocess.run` does."""
    argv = [sys.executable, "-S", "-c", ESCAPE, folder]

    def sync(touch: Touch) -> None:
        with at_work(folder):
            subprocess.run(argv, stdout=subprocess.DEVNULL)

    async def in_task(touch: Touch) -> None:
        child = await asyncio.create_subprocess_exec(*argv, stdout=subprocess.DEVNULL)
        try:
            with at_work(folder):
                await child.wait()
        finally:
            child.kill()

    return {"command": Command(argv), "async": in_task, "sync": sync}


class Fault(NamedTuple):
    runs: int = 1
    signal: str | None = None
    """What the observer sends to the gateway once its runs are under way."""
    under_way: tuple[str, int] = ("*", 0)
    """The names of the marks that show them to be, and how many."""
    then_a_healthy_run: bool = False


FAULTS = {
    "A long healthy run": Fault(),
    "A hung stream": Fault(),
    "Pings only": Fault(),
    "A hung thread": Fault(),
    "64 hung threads": Fault(runs=64, then_a_healthy_run=True),
    "Swallowed cancellation": Fault(),
    "A suspended gateway": Fault(runs=6, signal="SIGSTOP", under_way=("*", 6)),
    "An escaped grandchild": Fault(),
    "A killed gateway": Fault(signal="SIGKILL", under_way=("program*", 2)),
}


def choose_work(peer: str, fault: str, folder: str, url: str) -> Any:
    ours, kinds = peer == "stallwatch", PEERS[peer].kinds
    forms = {
        "A long healthy run": lambda: steady(folder, 60),
        "A hung stream": lambda: streaming(folder, url, "model:hang", ours),
        "Pings only": lambda: streaming(folder, url, "model:pings", ours),
        "A hung thread": lambda: hung_thread(folder),
        "64 hung threads": lambda: hung_thread(folder),
        "Swallowed cancellation": lambda: swallower(folder),
        "A suspended gateway": lambda: steady(folder, 8),
        "An escaped grandchild": lambda: program(folder),
        "A killed gateway": lambda: program(folder),
    }[fault]()
    return next((forms[kind] for kind in kinds if kind in forms), None)


async def main(peer: str, fault: str, folder: str, url: str) -> None:
    filter_logging()
    supervise, work = PEERS[peer].make(LIMIT), choose_work(peer, fault, folder, url)

    async def report(work: Any) -> None:
        began, verdict = time.monotonic(), "completed"
        try:
            await supervise(work)
        except TimeoutError:
            verdict = "timed out"
        print(json.dumps([verdict, time.monotonic() - began]), flush=True)

    print(json.dumps(work is not None), flush=True)
    if work is not None:
        await asyncio.gather(*(report(work) for _ in range(FAULTS[fault].runs)))
        if FAULTS[fault].then_a_healthy_run:
            await report(steady(folder, 1)["sync"])
        await asyncio.sleep(LIFE)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

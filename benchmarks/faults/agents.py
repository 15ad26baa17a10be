"""The agents of the fault matrix that need no model."""

import asyncio
import ctypes
import fcntl
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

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


Touch = Callable[[], None]
Forms = dict[str, Any]
"""One agent in each form that it has: "sync", "async", "command", "langchain" or "step"."""


class Scene(NamedTuple):
    folder: str
    """Whatever is at work holds a lock on a file in it."""
    url: str
    """The model server's."""
    sdk: dict[str, Any]
    """The options of the model's client."""


@contextmanager
def at_work(folder: str) -> Iterator[None]:
    with tempfile.NamedTemporaryFile(dir=folder, suffix=f".{os.getpid()}") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)
        yield


def steady(scene: Scene, steps: int) -> Forms:
    def recovery(began: float) -> float:
        """After a suspension it needs a moment before its next report, as if to reconnect."""
        return 0.2 if time.monotonic() - began > LIMIT else 0.0

    def sync(touch: Touch) -> None:
        with at_work(scene.folder):
            for _ in range(steps):
                began = time.monotonic()
                time.sleep(0.1)
                time.sleep(recovery(began))
                touch()

    async def in_task(touch: Touch) -> None:
        with at_work(scene.folder):
            for _ in range(steps):
                began = time.monotonic()
                await asyncio.sleep(0.1)
                await asyncio.sleep(recovery(began))
                touch()

    return {"sync": sync, "async": in_task}


def hung_thread(scene: Scene) -> Forms:
    def sync(touch: Touch) -> None:
        with at_work(scene.folder):
            time.sleep(LIFE)

    return {"sync": sync}


def gil_holder(scene: Scene) -> Forms:
    """As a regular expression that backtracks, but it takes no CPU from the other cells."""

    def sync(touch: Touch) -> None:
        with at_work(scene.folder):
            ctypes.PyDLL(None).sleep(LIFE)

    return {"sync": sync}


def swallower(scene: Scene) -> Forms:
    async def in_task(touch: Touch) -> None:
        with at_work(scene.folder):
            for _ in range(LIFE):
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(1)

    return {"async": in_task}


def program(scene: Scene) -> Forms:
    """Under a peer, the agent kills its child: when it is cancelled, or just before the limit."""
    from stallwatch import Command

    argv = [sys.executable, "-S", "-c", ESCAPE, scene.folder]

    def sync(touch: Touch) -> None:
        with at_work(scene.folder):
            subprocess.run(argv, stdout=subprocess.DEVNULL, timeout=0.9 * LIMIT)

    async def in_task(touch: Touch) -> None:
        child = await asyncio.create_subprocess_exec(*argv, stdout=subprocess.DEVNULL)
        try:
            with at_work(scene.folder):
                await child.wait()
        finally:
            child.kill()

    return {"command": Command(argv), "async": in_task, "sync": sync}

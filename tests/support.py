"""Agents and waits that many tests share."""

import asyncio
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

from stallwatch import current
from stallwatch._system.stacks import thread_frames

ROOT = Path(__file__).parent.parent

_PRELUDE = """
import gc
gc.disable()  # Searching what is imported for garbage, then and at exit, is a quarter of the cost.
import asyncio, logging, os, sys, threading, time
from stallwatch import *
# The log goes to standard output, so that anything on standard error is a failure.
logging.getLogger("stallwatch").addHandler(logging.StreamHandler(sys.stdout))
gc.freeze()
gc.enable()
run = __import__("uvloop").run if os.environ.get("TESTS_UVLOOP") else asyncio.run
"""


async def answer(value="done"):
    return value


async def hang():
    await asyncio.Event().wait()


async def hang_in_tool(name="terminal", **options):
    with current().tool(name, **options):
        await hang()


class Puppet:
    """An agent that the test moves from outside."""

    def __init__(self, *, stubborn=False):
        self.tracker = None
        self.cancels = 0
        self._stubborn = stubborn
        self._result = None
        self._told = asyncio.Event()

    async def __call__(self):
        self.tracker = current()
        while not self._told.is_set():
            try:
                await self._told.wait()
            except asyncio.CancelledError:
                self.cancels += 1
                if not self._stubborn or self.cancels > 1:
                    raise
        if isinstance(self._result, BaseException):
            raise self._result
        return self._result

    def finish(self, result="done"):
        """Return `result`, or raise it."""
        self._result = result
        self._told.set()


async def started(supervisor, *, stubborn=False, **options):
    """A run of a puppet that has had its chance to begin, and the puppet."""
    puppet = Puppet(stubborn=stubborn)
    run = supervisor.start(puppet, **options)
    await turns()
    return run, puppet


async def turns(count=10):
    for _ in range(count):
        await asyncio.sleep(0)


async def until(condition, patience=30):
    """Wait in real time for something that a thread or a process does."""
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.005)
    return result


def a_thread_is_in(function):
    """Whether some thread has got as far as this function, so that its stack can be tested."""
    return any(
        frame.f_code.co_name == function
        for thread in threading.enumerate()
        for frame in thread_frames(thread.ident)
    )


def ending(outcome):
    return outcome.state, outcome.reason


def kinds(events):
    return [event.kind for event in events]


def logged(logs, event):
    return [entry for entry in logs if entry["event"] == f"stallwatch.{event}"]


def script(source, *args):
    """The command line of a gateway in a process of its own."""
    return [sys.executable, "-c", _PRELUDE + textwrap.dedent(source), *map(str, args)]


def run_script(source, *args):
    done = subprocess.run(script(source, *args), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def new_loop():
    if os.environ.get("TESTS_UVLOOP"):
        import uvloop

        return uvloop.new_event_loop()
    return asyncio.new_event_loop()

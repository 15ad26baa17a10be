"""What the tests of child processes share."""

import fcntl
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from stallwatch import Command, Limits
from tests.support import until

HERE = Path(__file__).parent
PYTHON = [sys.executable, "-I", "-S"]
QUICK = Limits(interrupt_grace=0.2, terminate_grace=0.2, kill_wait=20)
PATIENT = Limits(interrupt_grace=30, terminate_grace=30)
"""For a stop that should end each step early: a test that had to wait one out would show it."""

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs the keeper")


def python(code, *args, **options):
    """A command that runs this code, and ends by itself in 45 s."""
    prelude = "import os, signal, sys, time; signal.alarm(45)\n"
    return Command([*PYTHON, "-u", "-c", prelude + textwrap.dedent(code), *args], **options)


def fake(protocol, script, prompt="hello", **options):
    argv = [*PYTHON, HERE / "fake_agent.py", protocol, script]
    return Command(argv, protocol=protocol, prompt=prompt, **options)


def shape_argv(shape, lock, end="hang"):
    return [*PYTHON, str(HERE / "shapes.py"), shape, str(lock), end]


def has_survivor(lock):
    """Whether any process of a tree from shapes.py still holds its lock."""
    with open(lock) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(file, fcntl.LOCK_UN)  # A process being started may have a copy of the file.
    return False


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Output:
    """An `on_output` that can be waited for."""

    def __init__(self):
        self.text = ""

    def __call__(self, text):
        self.text += text

    async def line(self):
        await until(lambda: "\n" in self.text)
        return self.text.partition("\n")[0]

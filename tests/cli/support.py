"""Two ways to call the command line, and programs for it to run."""

import asyncio
import json
import os
import subprocess
import sys
import time
from typing import NamedTuple

from stallwatch import Settings
from stallwatch._cli import main
from stallwatch._store import open_store
from tests.workers.process.support import HERE, PYTHON

HANG = ["sh", "-c", "echo $$; exec sleep 60"]
"""Prints its pid, and then nothing."""


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Cli:
    def __init__(self, capture):
        self._capture = capture
        self.processes = []

    def __call__(self, *words):
        """In this process, which spares the start of an interpreter."""
        status = main([str(word) for word in words])
        out, err = self._capture.readouterr()
        return Result(status, *(data.decode(errors="surrogateescape") for data in (out, err)))

    def start(self, *words, **options):
        """In a process of its own."""
        return self.spawn([sys.executable, "-m", "stallwatch", *map(str, words)], **options)

    def spawn(self, argv, **options):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.processes.append(subprocess.Popen(argv, **streams | options))
        return self.processes[-1]

    def hanging(self, session, *options):
        """An owner whose silent child is on record, and the child's pid."""
        owner = self.start("run", "--session", session, *options, "--", *HANG)
        pid = int(owner.stdout.readline())
        until(lambda: _stored_pid(session) == pid)
        return owner, pid

    def records(self, *words):
        return json.loads(self("status", "--json", *words).out)

    def record(self, session):
        (record,) = self.records("--", session)
        return record

    def refusal(self, status, *words):
        """The one line with which a command fails."""
        result = self(*words)
        assert (result.status, result.out) == (status, "")
        (line,) = result.err.splitlines()
        assert line.startswith("stallwatch: ")
        return line


def _stored_pid(session):
    async def read():
        store = open_store(os.environ["STALLWATCH_STORE"], Settings().store_prefix)
        try:
            row = await store.records.latest(session)
        finally:
            await store.records.close()
        return row and (row.details.get("agent") or [None])[0]

    return asyncio.run(read())


def sh(script):
    return ["--", "sh", "-c", script]


def agent(protocol, script):
    return ["--protocol", protocol, "--", *PYTHON, HERE / "fake_agent.py", protocol, script]


def until(condition, patience=30):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result

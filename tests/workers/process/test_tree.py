"""Stopping a tree from outside its gateway, and the worker's own handles on a process."""

import contextlib
import json
import signal
import subprocess
import sys

import psutil
import pytest

from stallwatch._system import process_table
from stallwatch._system.process_table import Identity
from stallwatch._workers.process.tree import stop_tree, tree_of
from tests.workers.process.support import QUICK, has_survivor, linux_only, shape_argv

OWNER = """
import asyncio, json, os, sys
from stallwatch import Command, Settings
from stallwatch._supervisor.engine import Engine
from stallwatch._system.services import Services
from stallwatch._workers.process.worker import ProcessWorker

async def main(mode, *argv):
    if mode == "pass":
        worker = ProcessWorker(Command(argv), tap=os.write, inherit_stdin=True)
    else:
        tell = lambda *_: print(json.dumps([worker.agent, worker.keeper]), flush=True)
        worker = ProcessWorker(Command(argv), tap=tell)
    engine = Engine(Services(), Settings(), None, None)
    engine.observers = type(engine.observers)()  # The log would join the program's output.
    return (await engine.submit(worker, {}).run.wait()).partial.exit_code

sys.exit(asyncio.run(main(*sys.argv[1:])))
"""


@contextlib.contextmanager
def frozen_owner(shape, lock):
    argv = [sys.executable, "-c", OWNER, "tell", *shape_argv(shape, lock)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as owner:
        try:
            identities = [Identity(*each) for each in json.loads(owner.stdout.readline())]
            owner.send_signal(signal.SIGSTOP)
            yield identities
        finally:
            owner.kill()


@linux_only
@pytest.mark.parametrize("shape", ["double_fork_with_no_environment", "fork_and_exit_chain"])
def test_another_process_can_stop_and_confirm_a_frozen_owners_tree(shape, tmp_path):
    with frozen_owner(shape, tmp_path / "lock") as identities:
        for tree in tree_of(*identities), tree_of(*identities):  # The second finds it done.
            assert stop_tree(tree, QUICK)
            assert tree.confirmed()
            assert not has_survivor(tmp_path / "lock")


@linux_only
def test_another_process_confirms_nothing_if_the_keeper_was_killed(tmp_path):
    with frozen_owner("setsid", tmp_path / "lock") as (agent, keeper):
        psutil.Process(keeper.pid).kill()
        tree = tree_of(agent, keeper)
        assert stop_tree(tree, QUICK)
        assert not tree.confirmed()
        assert not has_survivor(tmp_path / "lock")


@pytest.mark.parametrize("procfs", [process_table.PROCFS, False], ids=["native", "psutil"])
def test_a_pid_with_another_start_time_gets_no_signal(procfs, monkeypatch):
    monkeypatch.setattr(process_table, "PROCFS", procfs)
    argv = ["sh", "-c", "cat; exit 5"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, start_new_session=True) as stranger:
        pid, start = process_table.identify(stranger.pid)
        earlier = Identity(pid, start - 1)
        process_table.send(earlier, "SIGKILL")
        for tree in tree_of(earlier, None), tree_of(earlier, earlier):
            tree.terminate()
            tree.kill()
            assert tree.empty()
    assert stranger.returncode == 5


@linux_only
def test_a_name_that_looks_like_the_rest_of_its_stat_line_misleads_nothing(tmp_path):
    program = tmp_path / "a) Z 1 (b"
    program.symlink_to("/bin/sh")
    pipe = subprocess.PIPE
    with subprocess.Popen([program, "-c", "echo; read x"], stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        entry = process_table.look_up(process.pid)
    assert (entry.ended, entry.parent) == (False, psutil.Process().pid)


def test_a_worker_can_pass_input_and_output_through_byte_for_byte():
    data = bytes(range(256)) * 1000
    script = r"cat; printf '\377' >&2; exit 9"
    argv = [sys.executable, "-c", OWNER, "pass", "sh", "-c", script]
    done = subprocess.run(argv, input=data, capture_output=True)
    assert (done.stdout, done.stderr, done.returncode) == (data, b"\xff", 9)

"""No process outlives its run, whatever the tree's shape and however the run ends."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from stallwatch import Command, Limits, Supervisor
from stallwatch.testing import ManualClock
from tests.support import until
from tests.workers.process.shapes import SHAPES
from tests.workers.process.support import (
    QUICK,
    Output,
    has_survivor,
    is_running,
    linux_only,
    python,
    shape_argv,
)

STATES = {
    "timeout": "timed_out",
    "cancel": "cancelled",
    "shutdown": "cancelled",
    "exit": "completed",
}
TRACEABLE = ["children", "setsid", "ignores_sigterm", "stopped", "root_gone_with_the_pipe_held"]

GATEWAY = """
import asyncio, json, os, sys, time
from stallwatch import Command, Supervisor

async def main():
    supervisor, up = Supervisor(), asyncio.Semaphore(0)
    commands = json.loads(sys.argv[1])
    for argv in commands:
        supervisor.start(Command(argv, on_output=lambda _: up.release()))
    for _ in commands:
        await up.acquire()
    if sys.argv[2] == "fork" and not os.fork():
        sys.stdin.read()
        os._exit(0)
    print("up", flush=True)
    await asyncio.sleep(45)

asyncio.run(main())
"""


async def end_a_tree(shape, end, lock):
    clock, output = ManualClock(), Output()
    command = Command(
        shape_argv(shape, lock, "exit" if end == "exit" else "hang"), on_output=output
    )
    async with Supervisor(clock=clock) as supervisor:
        run = supervisor.start(command, limits=QUICK)
        await output.line()
        assert end == "exit" or has_survivor(lock)
        if end == "timeout":
            await clock.advance("1h")
        elif end == "cancel":
            run.cancel()
        elif end == "shutdown":
            await supervisor.shutdown()
        return await run.wait()


@linux_only
@pytest.mark.parametrize("end", STATES)
@pytest.mark.parametrize("shape", SHAPES)
async def test_no_process_survives_its_run(shape, end, tmp_path):
    began = time.monotonic()
    outcome = await end_a_tree(shape, end, tmp_path / "lock")
    assert not has_survivor(tmp_path / "lock")
    assert (outcome.state, outcome.liveness) == (STATES[end], "exited")
    assert time.monotonic() - began < 10  # It did not just run out of its own life.


@linux_only
@pytest.mark.parametrize(("shapes", "mode"), [(SHAPES, "alone"), (["double_fork"], "fork")])
async def test_no_process_survives_a_killed_gateway_by_two_seconds(shapes, mode, tmp_path):
    """With `fork`, a copy of the gateway lives on and holds every descriptor that it had."""
    commands = json.dumps([shape_argv(shape, tmp_path / shape) for shape in shapes])
    argv = [sys.executable, "-W", "ignore", "-c", GATEWAY, commands, mode]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as gateway:
        try:
            assert gateway.stdout.readline() == b"up\n"
            keepers = [p.pid for p in psutil.Process(gateway.pid).children() if "-I" in p.cmdline()]
            assert len(keepers) == len(shapes)
            assert all(has_survivor(tmp_path / shape) for shape in shapes)
        finally:
            gateway.kill()
        killed = time.monotonic()
        await until(lambda: not any(has_survivor(tmp_path / shape) for shape in shapes), 2)
        print(f"cleared in {(time.monotonic() - killed) * 1000:.0f} ms")
        await until(lambda: not any(map(is_running, keepers)))


@linux_only
async def test_the_keeper_outlives_the_signals_that_a_service_manager_sends_to_all():
    output = Output()
    async with Supervisor() as supervisor:
        run = supervisor.start(python("print(os.getppid()); signal.pause()", on_output=output))
        keeper = int(await output.line())
        for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
            os.kill(keeper, number)
        run.cancel()
        assert (await run.wait()).liveness == "exited"


@linux_only
async def test_a_program_that_tells_its_parent_it_is_ready_is_not_stopped():
    """An X server does so with SIGUSR1, and the keeper is the parent of every orphan."""
    async with Supervisor() as supervisor:
        outcome = await supervisor.run(Command(["sh", "-c", "kill -USR1 $PPID; sleep 0.3"]))
    assert (outcome.state, outcome.liveness) == ("completed", "exited")


@pytest.fixture
def sigchld_ignored():
    """The system then discards a child's status, as does a gateway that reaps every child."""
    usual = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGCHLD, usual)


@linux_only
async def test_an_exit_is_confirmed_without_the_keepers_status(sigchld_ignored):
    async with Supervisor() as supervisor:
        outcome = await supervisor.run(Command(["sh", "-c", "exit 3"]))
    assert (outcome.partial.exit_code, outcome.liveness) == (3, "exited")


async def test_an_agent_that_signals_its_own_group_hits_nothing_else():
    async with Supervisor() as supervisor:
        outcome = await supervisor.run(Command(["sh", "-c", "kill -KILL 0"]))
    assert (outcome.partial.exit_code, outcome.liveness) == (-signal.SIGKILL, "exited")


async def test_stopping_a_run_leaves_its_twin_and_its_directory_alone(tmp_path):
    outputs = Output(), Output()
    code = "open('work', 'a').write('.'); print(os.getpid()); signal.pause()"
    async with Supervisor() as supervisor:
        runs = [supervisor.start(python(code, cwd=tmp_path, on_output=each)) for each in outputs]
        pids = [int(await each.line()) for each in outputs]
        runs[0].cancel()
        await runs[0].wait()
        assert [is_running(pid) for pid in pids] == [False, True]
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("work", "..")]


class TestWithNoKeeper:
    @pytest.fixture(autouse=True)
    def fallback(self, inside):
        inside.do_without("keeper", "procfs")

    @pytest.mark.parametrize("shape", TRACEABLE)
    async def test_what_can_be_traced_is_stopped(self, shape, tmp_path):
        outcome = await end_a_tree(shape, "cancel", tmp_path / "lock")
        assert not has_survivor(tmp_path / "lock")
        assert outcome.liveness == "exited"

    @pytest.mark.parametrize("shape", ["children", "ignores_sigterm"])
    async def test_descendants_are_found_on_a_system_with_no_groups(self, shape, tmp_path, inside):
        inside.do_without("groups")
        outcome = await end_a_tree(shape, "cancel", tmp_path / "lock")
        assert not has_survivor(tmp_path / "lock")
        assert outcome.liveness == "exited"

    @pytest.mark.parametrize("shape", ["children", "root_gone_with_the_pipe_held"])
    async def test_what_an_exited_agent_left_in_its_group_is_stopped(self, shape, tmp_path):
        outcome = await end_a_tree(shape, "exit", tmp_path / "lock")
        assert not has_survivor(tmp_path / "lock")
        assert (outcome.state, outcome.liveness) == ("completed", "exited")

    async def test_an_escaped_holder_of_the_output_is_unverifiable_until_it_exits(self):
        code = """
            read, write = os.pipe()
            if os.fork() == 0:
                os.setsid(); signal.alarm(45); print(os.getpid()); os.close(write); signal.pause()
            os.close(write); os.read(read, 1)
        """
        events = []
        async with Supervisor(on_event=lambda event: events.append(event.kind)) as supervisor:
            run = supervisor.start(python(code), limits=QUICK)
            outcome = await run.wait()
            os.kill(int(outcome.value.text), signal.SIGKILL)
            assert outcome.liveness == "unverifiable"
            await until(lambda: "exited_late" in events)
            assert run.liveness == "exited"


@linux_only
@pytest.mark.parametrize("interpreter", ["/bin/false", "/nonexistent/python"])
async def test_a_keeper_that_cannot_run_is_done_without(interpreter, inside, tmp_path):
    inside.run_keepers_with(interpreter)
    async with Supervisor() as supervisor:
        outcome = await supervisor.run(Command(["sh", "-c", "echo $PPID >>log"], cwd=tmp_path))
    assert (outcome.state, outcome.liveness) == ("completed", "exited")
    assert (tmp_path / "log").read_text() == f"{os.getpid()}\n"


@linux_only
class TestWithABrokenKeeper:
    LIMITS = Limits(interrupt_grace=0.2, terminate_grace=0.5, kill_wait=0.2)
    CODE = """
        def hook(*_):
            print("hook"); os._exit(0)
        signal.signal(signal.SIGTERM, hook)
        read, write = os.pipe()
        if not (child := os.fork()):
            os.setsid(); signal.alarm(45); signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.close(write); signal.pause()
        os.close(write); os.read(read, 1)
        print(os.getppid(), os.getpid(), child)
        while True: time.sleep(0.01)
    """

    @contextlib.asynccontextmanager
    async def broken_by(self, number):
        self.events, output = [], Output()
        async with Supervisor(on_event=lambda event: self.events.append(event.kind)) as supervisor:
            run = supervisor.start(python(self.CODE, on_output=output), limits=self.LIMITS)
            pid, *self.tree = map(int, (await output.line()).split())
            keeper = psutil.Process(pid)
            keeper.send_signal(number)
            try:
                await until(lambda: not is_running(pid) or keeper.status() == psutil.STATUS_STOPPED)
                yield run, keeper
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    keeper.resume()

    @pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
    async def test_the_tree_is_still_stopped_but_is_unverifiable_within_the_budget(self, number):
        async with self.broken_by(number) as (run, _):
            began = time.monotonic()
            run.cancel()
            outcome = await run.wait()
            assert time.monotonic() - began < self.LIMITS.stop_budget
            assert (outcome.liveness, run.liveness) == ("unverifiable", "unverifiable")
            assert outcome.partial.text.endswith("hook\n")
            await until(lambda: not any(map(is_running, self.tree)), 5)

    async def test_a_killed_keeper_whose_status_is_lost_confirms_nothing(self, sigchld_ignored):
        async with self.broken_by(signal.SIGKILL) as (run, _):
            run.cancel()
            assert (await run.wait()).liveness == "unverifiable"
            await until(lambda: not any(map(is_running, self.tree)), 5)

    async def test_a_keeper_that_thaws_confirms_the_exit_late(self):
        async with self.broken_by(signal.SIGSTOP) as (run, keeper):
            run.cancel()
            outcome = await run.wait()
            keeper.resume()
            await until(lambda: "exited_late" in self.events)
            assert (outcome.liveness, run.liveness) == ("unverifiable", "exited")
            assert self.events.count("exited_late") == 1

    async def test_an_agent_outlives_its_keeper_and_its_exit_is_still_noticed(self):
        async with self.broken_by(signal.SIGKILL) as (run, _):
            await asyncio.sleep(0.1)
            assert run.state == "running"
            os.kill(self.tree[0], signal.SIGTERM)
            os.kill(self.tree[1], signal.SIGKILL)
            outcome = await run.wait()
        assert (outcome.reason, outcome.liveness) == ("exited", "unverifiable")
        assert outcome.partial.exit_code is None

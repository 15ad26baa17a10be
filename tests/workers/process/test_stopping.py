"""The stop sequence: its steps, its budget, and stops that come at awkward moments."""

import asyncio
import signal
import threading
import time

import anyio
import pytest

from stallwatch import Command, Limits, Supervisor
from stallwatch.testing import ManualClock
from tests.support import until
from tests.workers.process.support import (
    PATIENT,
    QUICK,
    Output,
    has_survivor,
    is_running,
    python,
    shape_argv,
)

STUBBORN = """
    signal.signal(signal.SIGTERM, lambda *_: print("SIGTERM"))
    print(os.getpid())
    while True: time.sleep(0.01)
"""


async def cancelled(code, limits=None):
    """Cancel a program once it has printed a line. Gives the outcome and the stop's seconds."""
    output = Output()
    async with Supervisor() as supervisor:
        run = supervisor.start(python(code, on_output=output), limits=limits)
        await output.line()
        began = time.monotonic()
        run.cancel()
        return await run.wait(), time.monotonic() - began


async def test_by_default_an_exit_hook_of_three_seconds_finishes():
    outcome, _ = await cancelled("""
        def hook(*_):
            time.sleep(3); print("saved"); sys.exit(0)
        signal.signal(signal.SIGTERM, hook)
        print("up")
        while True: time.sleep(0.01)
    """)
    assert (outcome.partial.text, outcome.partial.exit_code) == ("up\nsaved\n", 0)
    assert (outcome.state, outcome.liveness) == ("cancelled", "exited")


async def test_a_step_ends_as_soon_as_it_has_worked():
    outcome, seconds = await cancelled("print('up'); signal.pause()", PATIENT)
    assert outcome.partial.exit_code == -signal.SIGTERM
    assert seconds < 10


async def test_a_stopped_process_is_woken_to_take_its_sigterm():
    outcome, _ = await cancelled(
        """
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
        if not (child := os.fork()):
            os.kill(os.getppid(), signal.SIGSTOP); print("up"); os._exit(0)
        while True: time.sleep(0.01)
        """,
        Limits(terminate_grace=10),
    )
    assert outcome.partial.exit_code == 7


async def test_sigkill_follows_one_sigterm_after_the_grace():
    outcome, seconds = await cancelled(STUBBORN, Limits(terminate_grace=1))
    assert outcome.partial.text.split()[1:] == ["SIGTERM"]
    assert (outcome.partial.exit_code, outcome.liveness) == (-signal.SIGKILL, "exited")
    assert 1 <= seconds < 5


async def test_with_no_waits_at_all_the_exit_is_still_confirmed():
    limits = Limits(interrupt_grace=0, terminate_grace=0, kill_wait=0)
    outcome, seconds = await cancelled(STUBBORN, limits)
    assert outcome.liveness == "exited"
    assert seconds < limits.stop_budget


async def test_a_helper_that_follows_the_agent_out_is_not_signalled():
    async with Supervisor() as supervisor:
        command = Command(["sh", "-c", "(sleep 0.2; echo flushed) &"])
        outcome = await supervisor.run(command, limits=PATIENT)
    assert outcome.value.text == "flushed\n"


async def test_a_descendant_that_never_stops_writing_does_not_hold_up_the_end():
    async with Supervisor() as supervisor:
        outcome = await supervisor.run(Command(["sh", "-c", "timeout 45 yes &"]), limits=QUICK)
    assert (outcome.state, outcome.liveness) == ("completed", "exited")
    assert outcome.elapsed < 20


@pytest.fixture
def held_launch(inside):
    """Holds each launch until `go` is set, as a slow file system would."""

    def launch(real):
        launch.begun.set()
        launch.go.wait(30)
        launch.process = real()
        return launch.process

    launch.begun, launch.go = threading.Event(), threading.Event()
    inside.around_each_launch(launch)
    yield launch
    launch.go.set()


async def test_an_agent_stopped_while_it_starts_is_stopped_and_never_prompted(held_launch):
    code = "signal.signal(signal.SIGTERM, signal.SIG_IGN); print(sys.stdin.read())"
    async with Supervisor() as supervisor:
        run = supervisor.start(python(code, prompt="do it"), limits=QUICK)
        await until(held_launch.begun.is_set)
        run.cancel()
        held_launch.go.set()
        outcome = await run.wait()
    assert (outcome.state, outcome.liveness, outcome.partial.text) == ("cancelled", "exited", "")
    assert not is_running(held_launch.process.agent.pid)


async def test_a_gateway_that_can_start_no_thread_fails_the_run_clearly(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    async with Supervisor(clock=ManualClock()) as supervisor:
        monkeypatch.setattr(threading.Thread, "start", refuse)
        outcome = await supervisor.run(Command(["true"]))
        monkeypatch.undo()
    assert (outcome.reason, outcome.liveness) == ("error", "exited")
    assert "new thread" in str(outcome.error)


async def test_a_burst_waits_its_turn_and_a_run_cancelled_meanwhile_never_starts(
    held_launch, inside, tmp_path
):
    inside.launch_one_at_a_time(lapse=20)
    async with Supervisor() as supervisor:
        first = supervisor.start(Command(["true"]))
        await until(held_launch.begun.is_set)
        second = supervisor.start(Command(["touch", tmp_path / "ran"]))
        await asyncio.sleep(0.1)
        second.cancel()
        held_launch.go.set()
        assert (await first.wait()).ok
        outcome = await second.wait()
    assert (outcome.liveness, outcome.partial.exit_code) == ("exited", None)
    assert not (tmp_path / "ran").exists()


async def test_launches_that_hang_hold_up_no_other(held_launch, inside):
    inside.launch_one_at_a_time()
    async with Supervisor() as supervisor:
        stuck = supervisor.start(Command(["true"]))
        await until(held_launch.begun.is_set)
        held_launch.begun.clear()
        other = supervisor.start(Command(["true"]))
        await until(held_launch.begun.is_set, 10)
        held_launch.go.set()
        assert [(await run.wait()).state for run in (stuck, other)] == ["completed"] * 2


async def test_a_launch_that_hangs_is_unverifiable_and_is_stopped_when_it_ends(held_launch):
    limits = Limits(interrupt_grace=0, terminate_grace=0, kill_wait=0)
    async with Supervisor() as supervisor:
        run = supervisor.start(Command(["sleep", "45"]), limits=limits)
        await until(held_launch.begun.is_set)
        run.cancel()
        assert (await run.wait()).liveness == "unverifiable"
        held_launch.go.set()
        await until(lambda: run.liveness == "exited")
    assert not is_running(held_launch.process.agent.pid)


async def test_a_caller_cancelled_by_an_anyio_scope_does_not_cut_the_stop_short():
    output = Output()
    async with Supervisor() as supervisor:
        async with anyio.create_task_group() as group:
            command = python(STUBBORN, on_output=output)
            group.start_soon(lambda: supervisor.run(command, limits=QUICK))
            pid = int(await output.line())
            group.cancel_scope.cancel()
        await until(lambda: not supervisor.runs())
        assert not is_running(pid)


async def test_a_stop_goes_on_while_the_loop_is_blocked():
    output = Output()
    async with Supervisor() as supervisor:
        run = supervisor.start(python(STUBBORN, on_output=output), limits=QUICK)
        pid = int(await output.line())
        run.cancel()
        deadline = time.monotonic() + 10
        while is_running(pid) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not is_running(pid)
        assert (await run.wait()).liveness == "exited"


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
@pytest.mark.parametrize("moment", ["starting", "running", "stopping"])
def test_a_loop_that_is_closed_mid_run_leaves_no_process_or_thread(library, moment, tmp_path):
    lock, output = tmp_path / "lock", Output()
    lock.touch()
    before = set(threading.enumerate())

    def minders():
        return [t for t in set(threading.enumerate()) - before if t.name == "stallwatch-child"]

    async def main():
        command = Command(shape_argv("ignores_sigterm", lock), on_output=output)
        run = Supervisor().start(command, limits=QUICK)
        await (until(minders) if moment == "starting" else output.line())
        if moment == "stopping":
            run.cancel()

    with asyncio.Runner(loop_factory=pytest.importorskip(library).new_event_loop) as runner:
        runner.run(main())
    for thread in minders():
        thread.join(20)
    assert not minders()
    assert not has_survivor(lock)

"""`Tracker.adopt`: a tool's subprocess ends with a run that does not complete."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import time

import anyio
import psutil
import pytest

from stallwatch import Supervisor, current
from stallwatch._system import process_table
from stallwatch._workers.process.adopted import AdoptedProcess
from tests.support import script, until
from tests.workers.process.support import QUICK, has_survivor, is_running, shape_argv

SLEEP = ["sleep", "45"]


async def cancel_after_adopting(process):
    adopted = asyncio.Event()

    async def agent():
        current().adopt(process)
        adopted.set()
        await asyncio.Event().wait()

    async with Supervisor() as supervisor:
        run = supervisor.start(agent, limits=QUICK)
        await asyncio.wait_for(adopted.wait(), 30)
        run.cancel()
        return await run.wait()


async def test_a_popen_is_stopped_and_keeps_its_status():
    with subprocess.Popen(SLEEP) as process:
        assert (await cancel_after_adopting(process)).liveness == "exited"
        assert process.returncode is None
        assert process.poll() == -signal.SIGTERM


async def test_an_asyncio_process_is_stopped_and_keeps_its_status():
    process = await asyncio.create_subprocess_exec(*SLEEP)
    assert (await cancel_after_adopting(process)).liveness == "exited"
    assert await process.wait() == -signal.SIGTERM


async def test_an_anyio_process_is_stopped_and_keeps_its_status():
    async with await anyio.open_process(SLEEP) as process:
        assert (await cancel_after_adopting(process)).liveness == "exited"
        assert await process.wait() == -signal.SIGTERM


async def test_a_psutil_process_is_stopped():
    with subprocess.Popen(SLEEP) as process:
        assert (await cancel_after_adopting(psutil.Process(process.pid))).liveness == "exited"
        assert process.poll() == -signal.SIGTERM


async def test_a_multiprocessing_process_is_stopped_and_keeps_its_status():
    process = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(45,))
    process.start()
    assert (await cancel_after_adopting(process)).liveness == "exited"
    assert process.exitcode == -signal.SIGTERM
    process.close()


@pytest.mark.parametrize("procfs", [process_table.PROCFS, False], ids=["native", "psutil"])
@pytest.mark.parametrize("shape", ["children", "setsid", "ignores_sigterm", "stopped"])
async def test_a_thread_blocked_on_the_tree_is_freed(shape, procfs, tmp_path, monkeypatch):
    monkeypatch.setattr(process_table, "PROCFS", procfs)
    lock, up = tmp_path / "lock", []

    def agent():
        with subprocess.Popen(shape_argv(shape, lock), stdout=subprocess.PIPE) as process:
            current().adopt(process)
            up.append(process.stdout.readline())
            process.communicate()
        return "freed"

    async with Supervisor() as supervisor:
        limits = QUICK.model_copy(update={"interrupt_grace": 20.0})
        run = supervisor.start(agent, limits=limits)
        await until(lambda: up)
        run.cancel()
        outcome = await run.wait()
    assert (outcome.partial, outcome.liveness) == ("freed", "exited")
    assert not has_survivor(lock)


async def fail_after_a_leader_has_finished():
    """Gives the outcome, and the process that the leader left in its group."""

    async def agent():
        argv = ["sh", "-c", "sleep 45 & echo $!"]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True) as process:
            current().adopt(process)
            left.append(psutil.Process(int(process.stdout.readline())))
        raise RuntimeError("the agent fails")

    left = []
    async with Supervisor() as supervisor:
        return await supervisor.run(agent), left[0]


async def test_what_a_finished_leader_left_in_its_group_is_stopped():
    outcome, left = await fail_after_a_leader_has_finished()
    assert (outcome.state, outcome.liveness) == ("failed", "exited")
    assert not is_running(left.pid)


async def test_a_group_so_young_that_its_pid_may_have_been_reused_is_left_alone(monkeypatch):
    monkeypatch.setattr(process_table, "seconds_between", lambda *_: 3600)
    outcome, left = await fail_after_a_leader_has_finished()
    assert is_running(left.pid)
    left.kill()
    assert outcome.liveness == "unverifiable"


async def test_a_process_outlives_a_run_that_completes():
    with subprocess.Popen(SLEEP) as process:
        async with Supervisor() as supervisor:
            assert (await supervisor.run(lambda: current().adopt(process))).ok
        process.kill()
        assert process.wait() == -signal.SIGKILL


async def test_a_reaped_process_whose_pid_is_now_anothers_causes_no_signal():
    with subprocess.Popen(["true"]) as finished, subprocess.Popen(SLEEP) as stranger:
        finished.wait()
        finished.pid = stranger.pid
        assert (await cancel_after_adopting(finished)).liveness == "exited"
        stranger.kill()
        assert stranger.wait() == -signal.SIGKILL


async def test_a_process_is_gone_once_it_exits_even_if_its_owner_has_not_waited():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        adopted = AdoptedProcess(process, host=None)
        assert not adopted.gone()
        process.stdin.close()
        await until(adopted.gone)
        assert process.returncode is None


@pytest.mark.parametrize(
    ("make", "error", "says"),
    [
        (os.getpid, TypeError, "subprocess.Popen"),
        (lambda: subprocess.run(["true"]), TypeError, "CompletedProcess"),
        (multiprocessing.Process, ValueError, "started"),
        (psutil.Process, ValueError, "own process"),
    ],
)
async def test_what_is_no_subprocess_is_refused_clearly(make, error, says):
    async with Supervisor() as supervisor:
        outcome = await supervisor.run(lambda: current().adopt(make()))
    assert isinstance(outcome.error, error)
    assert says in str(outcome.error)


@pytest.mark.parametrize("ends", ["by Ctrl-C", "by returning", "after the run completed"])
def test_an_adopted_process_outlives_the_interpreter_only_if_its_run_completed(ends):
    source = """
        import signal, subprocess
        signal.signal(signal.SIGINT, signal.default_int_handler)
        supervisor, adopted = Supervisor(), threading.Event()
        def agent():
            argv = ["sh", "-c", "trap '' TERM; echo; exec sleep 100"]
            tool = subprocess.Popen(
                argv, start_new_session=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            tool.stdout.readline()
            current().adopt(tool)
            print(tool.pid, flush=True)
            adopted.set()
            return tool if "completed" in sys.argv[1] else tool.wait()
        async def main():
            global going
            going = supervisor.start(agent)
            await asyncio.to_thread(adopted.wait)
            if "Ctrl-C" in sys.argv[1]:
                signal.raise_signal(signal.SIGINT)
            if "returning" not in sys.argv[1]:
                await going.wait()
        run(main())
    """
    done = subprocess.run(script(source, ends), capture_output=True, text=True, timeout=60)
    try:
        tool = psutil.Process(int(done.stdout.split()[0]))
        deadline = time.monotonic() + (0.2 if "completed" in ends else 10)
        while (alive := tool.status() != psutil.STATUS_ZOMBIE) and time.monotonic() < deadline:
            time.sleep(0.01)
        tool.kill()
    except psutil.NoSuchProcess:
        alive = False
    assert alive == ("completed" in ends)

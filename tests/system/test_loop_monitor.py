import asyncio
import signal
import subprocess
import time

import pytest

from stallwatch import current
from tests.support import answer, hang, logged, script


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs SIGSTOP")
def test_a_suspended_gateway_loses_no_healthy_run_and_misses_no_hung_one():
    source = """
        async def main():
            done = asyncio.Event()
            async def work():
                while not done.is_set():
                    current().touch()
                    await asyncio.sleep(0.1)
            def work_in_thread():
                while not done.is_set():
                    current().touch()
                    time.sleep(0.1)
            async with Supervisor(Settings(idle_timeout=1)) as supervisor:
                runs = [supervisor.start(each) for each in [work] * 180 + [work_in_thread] * 20]
                hung = supervisor.start(asyncio.sleep, 99)
                await asyncio.sleep(0.1)
                print("running", flush=True)
                await asyncio.to_thread(input)
                reason = (await hung.wait()).reason
                done.set()
                print(sum([(await run.wait()).ok for run in runs]), reason)
        run(main())
    """
    pipe = subprocess.PIPE
    with subprocess.Popen(script(source), stdin=pipe, stdout=pipe, text=True) as gateway:
        while gateway.stdout.readline() not in ("running\n", ""):
            pass
        gateway.send_signal(signal.SIGSTOP)
        time.sleep(4)
        gateway.send_signal(signal.SIGCONT)
        output = gateway.communicate("\n", timeout=60)[0]
    assert output.endswith("200 idle\n")
    assert "stallwatch.paused" in output


async def test_a_blocked_loop_is_credited_to_the_others_and_logged_once_with_its_stack(make, logs):
    supervisor = make(real_time=True, idle_timeout=1)

    async def work():
        for _ in range(5):
            await asyncio.sleep(0.05)
            current().touch()

    async def block_the_loop():
        time.sleep(2)

    async with supervisor.lock("a") as lease:
        outcomes = await asyncio.gather(supervisor.run(work), supervisor.run(block_the_loop))
        assert [outcome.state for outcome in outcomes] == ["completed", "timed_out"]
        assert lease.held
    blamed = [entry for entry in logged(logs, "loop_blocked") if "block_the_loop" in entry["stack"]]
    assert len(blamed) == 1


async def test_a_hung_run_still_ends_on_a_loop_that_is_mostly_blocked(make):
    run = make(real_time=True, idle_timeout=0.3).start(hang)
    for _ in range(200):
        time.sleep(0.1)
        await asyncio.sleep(0)
        if run.state != "running":
            break
    assert run.state == "timed_out"


@pytest.mark.parametrize("pieces", [1, 8], ids=["in one pause", "in pieces too short for a pause"])
async def test_a_healthy_run_survives_turns_of_the_loop_that_outlast_its_limit(
    make, inside, pieces
):
    supervisor = make(real_time=True, idle_timeout=0.1)

    async def work():
        for _ in range(2):
            await asyncio.sleep(0)

    run = supervisor.start(work)
    while run.state == "running":
        for _ in range(pieces):
            time.sleep(0.12 / pieces)
            inside.work_on_another_run(supervisor)
        await asyncio.sleep(0)
    assert (await run.wait()).state == "completed"


async def test_time_with_nothing_to_supervise_is_no_pause(make, logs):
    supervisor = make(real_time=True, idle_timeout=0.5)
    await supervisor.run(answer)
    time.sleep(0.7)
    await supervisor.run(answer)
    assert [entry for entry in logs if entry.get("seconds", 0) >= 0.7] == []


async def test_a_loop_that_is_blocked_between_two_runs_is_not_logged(make, logs):
    supervisor = make(real_time=True, idle_timeout=0.5)
    await supervisor.run(answer)
    time.sleep(1)  # As `input()` does in a terminal chat.
    await supervisor.run(answer)
    assert not [line for line in logged(logs, "loop_blocked") if "time.sleep(1)" in line["stack"]]


async def test_a_run_that_follows_another_at_once_is_watched_too(make):
    async def block_the_loop():
        current().sleep_blocking(30)

    supervisor = make(real_time=True, idle_timeout=0.5)
    await supervisor.run(answer)
    assert (await supervisor.run(block_the_loop)).state == "timed_out"

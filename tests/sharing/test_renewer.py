"""A slow event loop costs no lease, and one that has stopped does."""

import asyncio
import threading
import time

import pytest

from tests.sharing.support import running
from tests.support import ending, logged, run_script, until

RIVAL = """
        say("ready")
        await asyncio.to_thread(input)
        waiting = supervisor.start(asyncio.sleep, 0, session="a")
        await supervisor.record("a")
        say(waiting.state)
        say((await waiting.wait()).state)
"""


@pytest.fixture
async def contested(gateway, spawn, store):
    """A run with a `lease_timeout` of 3 s, its agent, and a process that waits for its session."""
    rival = spawn(RIVAL, store=store)
    await rival.says()
    run, agent = await running(gateway(lease_timeout=3))
    print(file=rival.stdin, flush=True)
    assert await rival.says() == "queued"
    return run, agent, rival


async def block(seconds, times):
    for _ in range(times):
        time.sleep(seconds)
        await asyncio.sleep(0)


def renewers():
    return {each for each in threading.enumerate() if each.name == "stallwatch-renewer"}


async def test_one_turn_of_the_loop_between_long_blocks_keeps_a_session(contested, gateway, logs):
    run, agent, rival = contested
    await block(2, times=3)
    assert (await gateway().record("a")).state == "active"
    agent.finish()
    assert (await run.wait()).ok
    assert await rival.says() == "completed"
    assert logged(logs, "store_failed") == []


async def test_a_loop_that_has_stopped_turning_loses_a_session_that_is_wanted(contested):
    run, _, rival = contested
    assert rival.stdout.readline() == "> completed\n"  # This blocks the loop.
    assert ending(await run.wait()) == ("cancelled", "evicted")


async def test_a_slow_loop_that_is_cut_off_from_the_store_stops_its_run(gateway, cut_off):
    supervisor = gateway(lease_timeout=1)
    run, _ = await running(supervisor)
    cut_off(supervisor)
    for _ in range(20):  # Far too few turns for the loop to find that out alone.
        if run.state == "running":
            await block(0.2, times=1)
    assert run.state == "cancelled"


async def test_with_no_thread_for_the_renewer_a_lease_is_still_given_up(
    gateway, cut_off, monkeypatch
):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("stallwatch._sharing.renewer.start_thread", refuse)
    supervisor = gateway(lease_timeout=1)
    run, _ = await running(supervisor)
    cut_off(supervisor)
    assert ending(await run.wait()) == ("cancelled", "evicted")


async def test_the_renewer_ends_when_no_session_is_held(gateway):
    before = renewers()
    _, agent = await running(gateway(lease_timeout=1))
    (renewer,) = renewers() - before
    agent.finish()
    await until(lambda: not renewer.is_alive())


async def test_shutdown_ends_a_renewer_that_is_at_work(gateway):
    before, supervisor = renewers(), gateway(lease_timeout=2)
    await running(supervisor)
    await block(0.5, times=2)
    await supervisor.shutdown()
    assert renewers() <= before


def test_the_renewer_ends_with_a_loop_that_is_merely_closed(tmp_path):
    source = """
        async def main():
            supervisor = Supervisor(Settings(store=sys.argv[1], lease_timeout=1))
            supervisor.start(asyncio.sleep, 600, session="a")
            await supervisor.record("a")
            return supervisor, [each for each in threading.enumerate() if "renewer" in each.name]
        loop = asyncio.new_event_loop()
        supervisor, (renewer,) = loop.run_until_complete(main())
        loop.close()
        renewer.join(30)
        print(renewer.is_alive(), flush=True)
        os._exit(0)
    """
    assert run_script(source, tmp_path / "store.db") == "False\n"

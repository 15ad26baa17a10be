"""Nobody calls `reap` here, and no lease runs out: a supervisor notices dead owners by itself."""

import asyncio
import signal

import pytest

from stallwatch import Limits
from stallwatch._sharing import lookout
from stallwatch._system import machine, process_table
from tests.sharing.support import queued, running
from tests.sharing.test_reaper import (
    COMMAND,
    TASK,
    double,  # noqa: F401
    freeze,
    is_running,
    later,  # noqa: F401
    one_store,
    records,  # noqa: F401
)
from tests.support import answer, logged, until

BOUNDED = Limits(queue_timeout=30)
LOCK = """
        async with supervisor.lock("a"):
            say("locked")
            await asyncio.sleep(100)
"""
WAITER = """
        supervisor.start(asyncio.sleep, 100, session="a")
        await supervisor.record("a")
        say("queued")
        await asyncio.sleep(100)
"""


@pytest.fixture(autouse=True)
def sweep_every(monkeypatch):
    """Until a test calls this there is no sweep, so that none can do a waiter's work for it."""

    def sweep_every(seconds):
        monkeypatch.setattr(lookout, "_FIRST_SWEEP", seconds)
        monkeypatch.setattr(lookout, "_SWEEP_EVERY", seconds)

    sweep_every(1000)
    return sweep_every


@pytest.fixture
def owner(spawn, store):
    async def owner(body, package=None):
        process = spawn(body, package, store=store, lease_timeout=1000)
        process.said = await process.says()
        return process

    return owner


def kill(process):
    process.kill()
    process.wait()


@pytest.mark.parametrize("if_busy", ["queue", "replace", "reject"])
@pytest.mark.parametrize("body", [TASK, LOCK], ids=["run", "lock"])
async def test_the_next_message_takes_a_killed_owners_session(gateway, owner, body, if_busy):
    kill(await owner(body))
    assert (await gateway().run(answer, session="a", if_busy=if_busy, limits=BOUNDED)).ok


async def test_a_waiter_is_told_and_takes_the_session_when_its_owner_dies(gateway, owner, events):
    holder = await owner(TASK)
    waiter = await queued(gateway(), events, limits=BOUNDED)
    assert "waiting for an earlier request" in events[0].message
    holder.kill()  # It is left as a zombie.
    assert (await waiter.wait()).ok


async def test_a_dead_waiter_holds_nobody_up(gateway, owner, events):
    _, agent = await running(gateway())
    dead = await owner(WAITER)
    waiter = await queued(gateway(), events, limits=BOUNDED)
    kill(dead)
    agent.finish()
    assert (await waiter.wait()).ok


async def test_a_killed_owner_of_the_last_release_is_known_by_its_record(gateway, owner, released):
    kill(await owner(TASK, released))
    assert (await gateway().run(answer, session="a", limits=BOUNDED)).ok


@one_store
async def test_a_dead_owners_command_is_stopped_before_the_session_is_taken(gateway, spawn, store):
    body = f"""
        sys.modules["stallwatch._workers.process.launch"].USE_KEEPER = False
        {COMMAND}
    """.replace("echo $$;", 'trap "" TERM; echo $$;')
    holder = spawn(body, store=store, lease_timeout=1000, terminate_grace=1)
    pid = int(await holder.says())
    kill(holder)
    assert is_running(pid)
    runs = [gateway().run(is_running, pid, session="a", limits=BOUNDED) for _ in range(2)]
    assert [outcome.value for outcome in await asyncio.gather(*runs)] == [False, False]


async def test_a_cancel_does_not_wait_for_a_dead_owner(gateway, owner):
    kill(await owner(LOCK))
    supervisor = gateway(terminate_grace=1000)
    await asyncio.wait_for(supervisor.cancel("a"), 30)
    assert await supervisor.record("a") is None


async def test_the_record_of_a_killed_owner_reads_as_lost(gateway, owner):
    kill(await owner(TASK))
    assert (await gateway().record("a")).state == "lost"


async def test_an_idle_supervisor_reaps_an_owner_that_dies(gateway, owner, logs, sweep_every):
    sweep_every(0.05)
    async with gateway():
        kill(await owner(TASK))
        (entry,) = await until(lambda: logged(logs, "reaped"))
    assert (entry["session"], entry["state"]) == ("a", "lost")


@one_store
async def test_a_record_from_before_a_restart_is_reaped(
    gateway,
    double,  # noqa: F811
    logs,
    sweep_every,
    monkeypatch,
):
    await double(task=True)
    host, _, namespace = double.row.details["place"]
    await double.amend(place=[host, "an earlier boot", namespace])
    monkeypatch.setattr(
        machine, "now", lambda now=machine.now: now()._replace(uptime=now().uptime + 200)
    )
    sweep_every(0.05)
    async with gateway():
        (entry,) = await until(lambda: logged(logs, "reaped"))
    assert entry["why"] == "its machine has restarted"


async def is_left_alone(supervisor):
    """A rejection follows a look at the owner, and reading the record is another."""
    outcome = await supervisor.run(answer, session="a", if_busy="reject")
    return outcome.reason == "busy" and (await supervisor.record("a")).state in ("active", "idle")


async def test_a_frozen_owner_is_left_alone(gateway, owner, store, later):  # noqa: F811
    holder = await owner(COMMAND)
    await freeze(holder, store)
    later(10**6)
    assert await is_left_alone(gateway())
    holder.send_signal(signal.SIGCONT)
    assert is_running(int(holder.said))


@one_store
@pytest.mark.parametrize("part", ["host", "boot", "namespace"])
@pytest.mark.parametrize("body", [TASK, LOCK], ids=["run", "lock"])
async def test_a_pid_from_elsewhere_says_nothing_of_its_owner(
    gateway, owner, monkeypatch, part, body
):
    kill(await owner(body))
    elsewhere = machine.here()._replace(**{part: "elsewhere"})
    monkeypatch.setattr(machine, "here", lambda: elsewhere)
    assert await is_left_alone(gateway())


@one_store
async def test_an_owner_that_proc_hides_is_left_alone(gateway, owner, monkeypatch):
    await owner(TASK)
    monkeypatch.setattr(process_table, "look_up", lambda pid: None)
    assert await is_left_alone(gateway())


@one_store
@pytest.mark.parametrize(("has_proc", "state"), [(True, "lost"), (False, "active")])
async def test_another_start_time_means_death_only_where_no_clock_can_move_it(
    gateway,
    double,  # noqa: F811
    inside,
    has_proc,
    state,
):
    await double(task=True, frozen=False)
    await double.amend(process=double.identity(double.owner, earlier_by=1))
    if not has_proc:
        inside.do_without("procfs")
    assert (await gateway().record("a")).state == state


async def test_a_sweep_that_hangs_does_not_hold_up_a_shutdown(make, redis, sweep_every, logs):
    def is_sweeping():
        return any(task.get_name() == "stallwatch-store" for task in asyncio.all_tasks())

    sweep_every(0.01)
    redis.pause()
    async with make(real_time=True, store=redis.url):
        await until(is_sweeping)
    redis.resume()
    await until(lambda: not is_sweeping())
    assert logs == []


async def test_a_sweep_of_a_broken_store_troubles_nobody(make, tmp_path, sweep_every, logs):
    (tmp_path / "file").touch()
    sweep_every(0.01)
    async with make(real_time=True, store=str(tmp_path / "file" / "db")) as supervisor:
        await asyncio.sleep(0.2)  # This is its chance to complain.
        assert (logs, supervisor.stats().store_ok) == ([], True)

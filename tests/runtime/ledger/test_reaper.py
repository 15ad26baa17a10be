import asyncio
import dataclasses
import signal
import subprocess
import sys
import time

import psutil
import pytest

from stallwatch import Command, current
from stallwatch._runtime.ledger import reaper
from stallwatch._store import open_store
from tests.support import answer, hang, logged, until

SLEEPER = [sys.executable, "-c", "import os, time; print(os.getpid(), flush=True); time.sleep(60)"]
COMMAND = f"""
        shown = asyncio.Queue()
        command = Command({SLEEPER!r}, on_output=shown.put_nowait)
        going = supervisor.start(command, session="a")
        pid = int(await shown.get())
        await supervisor.record("a")
        say(pid)
        outcome = await going.wait()
        say(outcome.state, outcome.reason, outcome.liveness, going.state)
"""
TASK = """
        async def ask():
            with current().waiting("approval"), current().tool("build", quiet_for="1h"):
                await supervisor.record("a")
                say("running")
                await asyncio.sleep(60)
        await supervisor.run(ask, session="a")
"""


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def later(monkeypatch):
    """Moves the reaper's clock on, in place of waiting out a limit."""
    uptime = reaper.uptime
    return lambda seconds: monkeypatch.setattr(reaper, "uptime", lambda: uptime() + seconds)


async def frozen(owner):
    owner.send_signal(signal.SIGSTOP)
    await until(lambda: psutil.Process(owner.pid).status() == psutil.STATUS_STOPPED)


@pytest.fixture
async def forge(store):
    """Rewrites the details of the one active record."""
    records = open_store(store, "stallwatch").records

    async def forge(**details):
        (row,) = await records.active()
        changes = {key: change(row.details[key]) for key, change in details.items()}
        await records.write([dataclasses.replace(row, details={**row.details, **changes})])

    yield forge
    await records.close()


async def test_a_dead_owners_run_is_lost_and_its_session_free(gateway, spawn, store, logs):
    owner, supervisor = spawn(TASK, store=store), gateway()
    await owner.says()
    assert await supervisor.reap() == []
    owner.kill()
    owner.wait()
    (record,) = await supervisor.reap()
    assert (record.session, record.state, record.liveness) == ("a", "lost", "exited")
    assert (await supervisor.record("a"), await supervisor.reap()) == (record, [])
    assert [entry["why"] for entry in logged(logs, "reaped")] == ["its owner is dead"]
    assert (await supervisor.run(answer, session="a", if_busy="reject")).ok


async def test_a_frozen_owners_silent_command_is_stopped_once_and_the_owner_agrees(
    gateway, spawn, store, later, logs
):
    owner, supervisor = spawn(COMMAND, store=store), gateway()
    pid = int(await owner.says())
    await frozen(owner)
    later(1700)
    assert (await supervisor.reap(), is_running(pid)) == ([], True)
    later(1900)
    one, two = await asyncio.gather(supervisor.reap(), gateway().reap())
    (record,) = one + two
    assert (record.state, record.reason, record.liveness) == ("timeout", "idle", "exited")
    assert (is_running(pid), len(logged(logs, "reaped"))) == (False, 1)
    owner.send_signal(signal.SIGCONT)
    assert await owner.says() == "timed_out idle exited timed_out"
    assert (await supervisor.record("a")).state == "timeout"


async def test_a_frozen_owners_task_is_left_alone(gateway, spawn, store, later):
    owner = spawn(TASK, store=store)
    await owner.says()
    await frozen(owner)
    later(10**6)
    assert await gateway().reap() == []


async def test_with_the_limit_off_a_frozen_owners_command_is_left_alone(
    gateway, spawn, store, later
):
    owner = spawn(COMMAND, store=store, idle_timeout=0)
    pid = int(await owner.says())
    await frozen(owner)
    later(10**6)
    assert (await gateway().reap(), is_running(pid)) == ([], True)


async def test_an_owner_that_still_writes_keeps_its_run_however_overdue_it_looks(gateway, later):
    owner = gateway(idle_timeout=2, total_timeout=0)
    ticker = "import time\nfor _ in range(600): print(flush=True); time.sleep(0.1)"
    run = owner.start(Command([sys.executable, "-c", ticker]), session="a")
    await until(lambda: run.state == "running")
    later(10**6)
    assert (await gateway().reap(), run.state) == ([], "running")


async def test_a_step_of_the_wall_clock_reaps_nothing(gateway, spawn, store, monkeypatch):
    owner = spawn(COMMAND, store=store)
    pid = int(await owner.says())
    await frozen(owner)
    wall = time.time
    monkeypatch.setattr(time, "time", lambda: wall() + 86400)
    assert (await gateway().reap(), is_running(pid)) == ([], True)


@pytest.mark.parametrize(("span", "due"), [("tool", 7200), ("waiting", 18000)])
async def test_the_deadline_on_record_honours_waits_and_quiet_tools(gateway, span, due):
    async def agent():
        with current().tool("build", "2h") if span == "tool" else current().waiting("approval"):
            return (await supervisor._engine.ledger.latest("a")).details

    supervisor = gateway()
    details = (await supervisor.run(agent, session="a")).value
    assert details["due"] - details["written"] == pytest.approx(due, abs=60)


@pytest.mark.parametrize("owner_is", ["frozen", "dead"])
async def test_a_pid_that_is_now_another_processs_gets_no_signal(
    gateway, spawn, store, later, forge, owner_is
):
    owner = spawn(COMMAND, store=store)
    await owner.says()
    await frozen(owner)
    await asyncio.sleep(0.05)  # Start times count in hundredths of a second.
    with subprocess.Popen(SLEEPER, stdout=subprocess.DEVNULL) as stranger:
        try:
            fields = ["agent", "keeper", "process"] if owner_is == "dead" else ["agent", "keeper"]
            await forge(**dict.fromkeys(fields, lambda old: [stranger.pid, old[1]]))
            later(10**6)
            (record,) = await gateway().reap()
            assert record.state == ("lost" if owner_is == "dead" else "timeout")
            assert (record.liveness, stranger.poll()) == ("unverifiable", None)
        finally:
            stranger.kill()


@pytest.mark.parametrize("differs", [0, 1, 2], ids=["host", "boot", "namespace"])
async def test_a_record_from_elsewhere_is_lost_only_in_time_and_gets_no_signal(
    gateway, spawn, store, later, forge, monkeypatch, differs
):
    owner = spawn(COMMAND, store=store)
    pid = int(await owner.says())
    await frozen(owner)
    await forge(place=lambda old: [*old[:differs], "elsewhere", *old[differs + 1 :]])
    later(10**6)
    assert await gateway().reap() == []
    monkeypatch.setattr(reaper, "HEARTBEAT" if differs == 1 else "_FAR_SILENCE", -2000)
    (record,) = await gateway().reap()
    assert (record.state, record.liveness, is_running(pid)) == ("lost", "unverifiable", True)


async def test_a_supervisor_does_not_reap_its_own_runs(gateway):
    supervisor = gateway()
    run = supervisor.start(hang)
    assert (await supervisor.reap(), run.state) == ([], "running")

"""An isolated function in the store, where it passes for a command."""

import asyncio
import signal
import subprocess
import sys

import pytest

from stallwatch import Isolated
from tests.sharing.test_reaper import freeze, is_running

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

OWNER = """
        def agent():
            current().touch(str(os.getpid()))
            time.sleep(100)
        going = supervisor.start(Isolated(agent), session="a")
        while not going.activity.last_activity_desc:
            await asyncio.sleep(0.01)
        await supervisor.record("a")
        say(going.activity.last_activity_desc)
        outcome = await going.wait()
        say(outcome.state, outcome.reason, outcome.liveness)
"""
LATER = """
        from unittest import mock
        with mock.patch("stallwatch.UPTIME", lambda: time.monotonic() + 1900):
            say(*[f"{each.state} {each.liveness}" for each in await supervisor.reap()])
"""
UPTIMES = {"today's": "_system.machine._uptime", "released": "_runtime.ledger.reaper.uptime"}


@pytest.mark.parametrize("reaper", UPTIMES)
async def test_a_frozen_owners_function_is_reaped(spawn, store, released, reaper):
    owner = spawn(OWNER, store=store, lease_timeout=1000)
    pid = int(await owner.says())
    await freeze(owner, store)
    later = LATER.replace("UPTIME", UPTIMES[reaper])
    reaping = spawn(later, released if reaper == "released" else None, store=store)
    assert await reaping.says() == "timeout exited"
    assert not is_running(pid)
    owner.send_signal(signal.SIGCONT)
    assert await owner.says() == "timed_out idle exited"


async def test_continue_refuses_it(gateway, store, monkeypatch):
    await gateway().run(Isolated(int), session="a")
    monkeypatch.setenv("STALLWATCH_STORE", store)
    command = [sys.executable, "-m", "stallwatch", "continue", "a"]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert done.returncode == 125
    assert "its last run was an isolated Python function" in done.stderr

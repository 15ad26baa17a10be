"""Start times from psutil, which is forced here, while the wall clock is stepped."""

import os
import sys

import psutil
import pytest

from stallwatch import Command, Limits
from stallwatch._system import process_table
from tests.sharing.support import running
from tests.workers.process.support import Output, is_running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="steps Linux's boot time")


@pytest.fixture(autouse=True)
def _as_on_macos(inside):
    inside.do_without("keeper", "procfs")


@pytest.fixture
async def stepped(make, tmp_path, monkeypatch):
    supervisor, output = make(real_time=True, store=str(tmp_path / "store.db")), Output()
    command = Command(["sh", "-c", "echo $$; exec sleep 20"], on_output=output)
    supervisor.start(command, session="a", limits=Limits(terminate_grace=1, kill_wait=1))
    pid = int(await output.line())
    later = psutil.boot_time() + 2
    monkeypatch.setattr(psutil._pslinux, "boot_time", lambda: later)
    return supervisor, pid


async def test_an_agent_is_still_stopped(stepped):
    supervisor, pid = stepped
    await supervisor.cancel("a")
    assert not is_running(pid)


async def test_a_live_owner_is_not_reaped(stepped):
    assert await stepped[0].reap() == []


async def test_a_start_time_that_the_last_release_stored_is_understood(make, tmp_path, monkeypatch):
    store = str(tmp_path / "store.db")
    with monkeypatch.context() as patch:
        then = process_table.Identity(os.getpid(), psutil.Process().create_time())
        patch.setattr(process_table, "identify", lambda pid: then)
        owner = make(real_time=True, store=store)
        await running(owner)
        await owner.record("a")
    assert await make(real_time=True, store=store).reap() == []

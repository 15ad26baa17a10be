"""What reapers make of a frozen owner whose command has watched files."""

import asyncio

import pytest

from tests.sharing.test_reaper import freeze, is_running

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


@pytest.fixture
def frozen(spawn, store, tmp_path):
    async def frozen(script):
        owner = spawn(
            f"""
        shown = asyncio.Queue()
        argv = ["sh", "-c", "echo $$; {script}"]
        command = Command(argv, cwd="{tmp_path}", watch=".", on_output=shown.put_nowait)
        going = supervisor.start(command, session="a")
        pid = int(await shown.get())
        await asyncio.sleep(0.3)
        await supervisor.record("a")
        say(pid)
        await going.wait()
        """,
            store=store,
            idle_timeout=1.5,
        )
        pid = int(await owner.says())
        await freeze(owner, store)
        return pid

    return frozen


async def test_no_reaper_stops_one_that_changes_files(frozen, gateway, spawn, store, released):
    pid = await frozen("while sleep 0.1; do echo > file; done")
    body = "        await asyncio.sleep(2.5); say(len(await supervisor.reap()))"
    assert await spawn(body, released, store=store).says() == "0"
    assert await gateway().reap() == []
    assert is_running(pid)


async def test_one_that_changes_none_is_reaped(frozen, gateway):
    pid, supervisor = await frozen("exec sleep 60"), gateway()
    async with asyncio.timeout(20):
        while not (reaped := await supervisor.reap()):
            await asyncio.sleep(0.2)
    assert reaped[0].reason == "idle"
    assert not is_running(pid)

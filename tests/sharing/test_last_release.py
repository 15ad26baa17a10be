"""A rolling upgrade: a process of the last release shares a store with one of today's."""

import asyncio
import time

import pytest

from stallwatch import current
from tests.sharing.support import running
from tests.support import ending, hang, hang_in_tool


@pytest.fixture
def old(spawn, store, released):
    async def old(body):
        owner = spawn(
            f"        say(sys.modules['stallwatch'].__file__){body}", released, store=store
        )
        assert (await owner.says()).startswith(str(released))
        return owner

    return old


async def test_they_take_turns_with_no_overlap(old, gateway, tmp_path):
    owner = await old(f"""
        file = os.open("{tmp_path}/turns", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        async def turn():
            os.write(file, b"(")
            await asyncio.sleep(0.002)
            os.write(file, b")")
        await asyncio.to_thread(input)
        for _ in range(30):
            await supervisor.run(turn, session="a")
        say("done")
    """)
    supervisor, done = gateway(), asyncio.create_task(owner.says())
    with open(tmp_path / "turns", "ab", buffering=0) as file:

        async def turn():
            file.write(b"[")
            await asyncio.sleep(0.002)
            file.write(b"]")

        print(file=owner.stdin, flush=True)
        while not done.done():
            await supervisor.run(turn, session="a")
    turns = (tmp_path / "turns").read_text()
    assert turns.replace("[]", "") == "()" * 30
    assert "([" not in turns
    assert ")[](" in turns


async def test_each_reads_the_others_record_and_cancels_the_others_run(old, gateway):
    supervisor = gateway()
    run, _ = await running(supervisor, session="new", metadata={"by": "today"})
    await supervisor.record("new")
    owner = await old("""
        run = supervisor.start(asyncio.sleep, 600, session="old", metadata={"by": "release"})
        while run.state != "running":
            await asyncio.sleep(0.01)
        await supervisor.record("old")
        record = await supervisor.record("new")
        say(record.state, record.metadata["by"])
        say((await run.wait()).reason)
        say(await supervisor.cancel("new"))
        say((await supervisor.record("new")).state)
    """)
    assert await owner.says() == "active today"
    assert (await supervisor.record("old")).metadata == {"by": "release"}
    assert await supervisor.cancel("old")
    assert await owner.says() == "requested"
    assert (await supervisor.record("old")).state == "cancelled"
    assert await owner.says() == "True"
    assert ending(await run.wait()) == ("cancelled", "requested")
    assert await owner.says() == "cancelled"


async def test_it_honours_a_lease_that_is_renewed_off_the_loop(old, gateway):
    owner = await old("""
        await asyncio.to_thread(input)
        waiting = supervisor.start(asyncio.sleep, 0, session="a")
        await supervisor.record("a")
        say(waiting.state)
        await asyncio.to_thread(input)
        say(waiting.state)
    """)
    await running(gateway(lease_timeout=2))
    print(file=owner.stdin, flush=True)
    assert await owner.says() == "queued"
    for _ in range(4):
        time.sleep(0.8)
        await asyncio.sleep(0)
    print(file=owner.stdin, flush=True)
    assert await owner.says() == "queued"


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_it_reads_a_record_with_a_reason_that_it_does_not_know(old, gateway):
    async def loop():
        for _ in range(3):
            current().tool_result("ls", 1, 1)
        await hang()

    supervisor = gateway(repeat_limit=2, tool_idle_timeout=0.2)
    for session, agent in (("a", loop), ("b", hang_in_tool)):
        await supervisor.run(agent, session=session)
        await supervisor.record(session)
    owner = await old("""
        say(*[(await supervisor.record(session)).reason for session in "ab"])
    """)
    assert await owner.says() == "repetition stalled"

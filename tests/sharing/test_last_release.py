"""A rolling upgrade: a process of the last release shares a store with one of today's."""

import asyncio
import dataclasses
import json
import time

import pytest

from stallwatch import Command, current
from tests.released import RELEASES
from tests.sharing.support import running
from tests.sharing.test_reaper import SLEEPER, TASK, freeze, is_running
from tests.support import answer, ending, hang, hang_in_tool


@pytest.fixture
def old(spawn, store, released):
    async def old(body):
        owner = spawn(
            f"        say(sys.modules['stallwatch'].__file__){body}", released, store=store
        )
        assert (await owner.says()).startswith(str(released))
        return owner

    return old


@pytest.mark.parametrize("released", RELEASES, indirect=True)
async def test_what_a_release_has_stored_opens_whole(old, gateway):
    owner = await old("""
        import dataclasses, json
        metadata, short = {"chat": "Zoë", "tags": [1, None]}, Limits(idle_timeout=0.05)
        await supervisor.run(asyncio.sleep, 0, session="completed", metadata=metadata)
        await supervisor.run(int, "no number", session="failed")
        await supervisor.run(asyncio.sleep, 60, session="timeout", limits=short)
        await supervisor.run(Command(["sh", "-c", "echo hi; exit 3"]), session="command")
        sessions = ["completed", "failed", "timeout", "command"]
        records = [dataclasses.asdict(await supervisor.record(each)) for each in sessions]
        await supervisor.shutdown()
        say(json.dumps(records, default=repr))
    """)
    written, supervisor = json.loads(await owner.says()), gateway()
    assert [each["state"] for each in written] == ["completed", "failed", "timeout", "failed"]
    for theirs in written:
        ours = dataclasses.asdict(await supervisor.record(theirs["session"]))
        assert theirs.items() <= json.loads(json.dumps(ours, default=repr)).items()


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


async def test_its_records_have_no_longest_silence_and_it_reads_those_that_do(old, gateway):
    supervisor = gateway(observe_only=True)
    await supervisor.run(answer, session="task")
    await supervisor.run(Command(["true"]), session="command")
    owner = await old("""
        await supervisor.run(asyncio.sleep, 0, session="old")
        say(*[(await supervisor.record(name)).state for name in ("task", "command", "old")])
    """)
    assert await owner.says() == "completed completed completed"
    assert (await supervisor.record("old")).longest_silence is None
    assert (await supervisor.record("command")).longest_silence > 0


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_no_reaper_stops_an_observed_command_of_a_frozen_owner(
    old, spawn, gateway, store, tmp_path
):
    """The enforced one shows that the limits had passed. It talks, so only a reaper stops it."""
    (tmp_path / "watched").mkdir()
    owner = spawn(
        f"""
        for session, watch in ("plain", None), ("watched", "{tmp_path}/watched"):
            shown = asyncio.Queue()
            command = Command({SLEEPER!r}, watch=watch, on_output=shown.put_nowait)
            limits = Limits(observe_only=True, total_timeout=1.5)
            supervisor.start(command, session=session, limits=limits)
            say(int(await shown.get()))
        talker = Command(["sh", "-c", "while echo; do sleep 0.1; done"])
        supervisor.start(talker, session="enforced")
        await asyncio.sleep(0.3)
        await supervisor.record("enforced")
        say("recorded")
        await asyncio.sleep(60)
        """,
        store=store,
        idle_timeout=1.5,
    )
    plain, watched = int(await owner.says()), int(await owner.says())
    await owner.says()
    await freeze(owner, store)
    reaper = await old("""
        while not (reaped := await supervisor.reap()):
            await asyncio.sleep(0.1)
        say(*[record.session for record in reaped + await supervisor.reap()])
    """)
    assert await reaper.says() == "enforced"
    assert await gateway().reap() == []
    assert is_running(plain)
    assert is_running(watched)


async def test_it_takes_the_session_of_a_killed_owner_of_today(old, spawn, store):
    holder = spawn(TASK, store=store, lease_timeout=1000)
    await holder.says()
    holder.kill()
    holder.wait()
    owner = await old("""
        say(*[record.state for record in await supervisor.reap()])
        say((await supervisor.run(asyncio.sleep, 0, session="a", if_busy="reject")).state)
    """)
    assert [await owner.says(), await owner.says()] == ["lost", "completed"]

"""What holds for every kind of agent that streams."""

import asyncio
import sys

import anyio
import pytest

from stallwatch import Command, Limits, current
from tests.support import ending, hang, turns, until

WORDS = [f"{number} " for number in range(300)]
FLOOD = "x" * 1000


async def in_task(texts, then):
    for text in texts:
        yield text
    while then == "flood":
        yield FLOOD
    if then == "hang":
        await hang()
    if then == "fail":
        raise KeyError("lost")


def in_thread(texts, then):
    yield from texts
    while then == "flood":
        yield FLOOD
    if then == "hang":
        current().sleep_blocking(100)
    if then == "fail":
        raise KeyError("lost")


def command(texts, then):
    rest = {"end": "", "hang": "exec sleep 100", "fail": "exit 3", "flood": f"exec yes {FLOOD}"}
    return Command(["sh", "-c", f'printf %s "$0"; {rest[then]}', "".join(texts)])


@pytest.fixture(params=["task", "thread", "command"])
def agent(request):
    """Gives the arguments of `stream` for an agent that says `texts`, and `then` goes on so."""
    if request.param == "command" and sys.platform == "win32":
        pytest.skip("needs sh")

    def agent(texts, then="end"):
        if request.param == "command":
            return (command(texts, then),)
        return (in_task if request.param == "task" else in_thread), texts, then

    return agent


def text_of(value):
    return getattr(value, "text", value)


async def read(stream):
    return "".join([item async for item in stream])


async def has_produced(stream):
    await until(lambda: stream.run.activity.last_activity_desc)


async def test_items_arrive_in_order_and_are_the_value(supervisor, agent):
    async with supervisor.stream(*agent(WORDS)) as stream:
        assert await read(stream) == "".join(WORDS)
        assert text_of(stream.outcome.value) == "".join(WORDS)


async def test_a_failure_ends_the_iteration_after_the_last_item(supervisor, agent):
    async with supervisor.stream(*agent(WORDS, "fail")) as stream:
        assert await read(stream) == "".join(WORDS)
    assert stream.outcome.state == "failed"
    assert text_of(stream.outcome.partial) == "".join(WORDS)


async def test_a_stuck_agent_is_blamed_and_its_partial_answer_kept(make, clock, agent):
    async with make(idle_timeout=60).stream(*agent(["so far"], "hang")) as stream:
        assert await anext(stream) == "so far"
        await clock.advance(60)
        assert await read(stream) == ""
    assert ending(stream.outcome) == ("timed_out", "idle")
    assert text_of(stream.outcome.partial) == "so far"


async def test_items_from_before_a_verdict_are_delivered_after_it(make, clock, agent):
    async with make(total_timeout=5).stream(*agent(["so far"], "hang")) as stream:
        await has_produced(stream)
        await clock.advance(5)
        assert ending(await stream.run.wait()) == ("timed_out", "total")
        assert await read(stream) == "so far"


async def test_all_that_a_held_back_agent_produced_is_delivered(supervisor, agent):
    async with supervisor.stream(*agent([], "flood")) as stream:
        await has_produced(stream)
        await asyncio.sleep(0.05)
        stream.run.cancel()
        received = await read(stream)
    # A program that floods during its stop is cut off after 4 MB.
    assert len(received) >= min(len(text_of(stream.outcome.partial)), 4e6)


@pytest.mark.parametrize("then", ["hang", "flood"])
async def test_leaving_early_cancels_the_run_and_waits_for_the_stop(supervisor, agent, then):
    async with supervisor.stream(*agent(["a"], then), session="chat") as stream:
        async for _ in stream:
            break
    assert ending(stream.outcome) == ("cancelled", "requested")
    assert stream.outcome.liveness == "exited"
    assert supervisor.runs() == []


@pytest.mark.parametrize("how", ["natively", "by a scope"])
async def test_a_cancelled_reader_cancels_the_run(supervisor, agent, how):
    stream, scope = supervisor.stream(*agent(["a"], "hang")), anyio.CancelScope()
    received = []

    async def reader():
        with scope:
            async with stream:
                async for item in stream:
                    received.append(item)

    task = asyncio.create_task(reader())
    await until(lambda: received)
    (task if how == "natively" else scope).cancel()
    await asyncio.wait([task])
    assert task.cancelled() or scope.cancelled_caught
    outcome = await stream.run.wait()
    assert ending(outcome) == ("cancelled", "requested")
    assert outcome.liveness == "exited"


async def test_a_shutdown_ends_the_iteration(supervisor, agent):
    async with supervisor.stream(*agent(["a"], "hang")) as stream:
        reading = asyncio.create_task(read(stream))
        await has_produced(stream)
        await supervisor.shutdown()
        assert await reading == "a"
    assert ending(stream.outcome) == ("cancelled", "shutdown")


@pytest.mark.parametrize("then", ["hang", "flood"])
async def test_a_reader_that_takes_nothing_is_blamed(make, clock, agent, then):
    notices = []
    supervisor = make(idle_timeout=60, idle_warning=30, progress_timeout=40, notify_interval=0)
    async with supervisor.stream(*agent(["a"], then), notify=notices.append) as stream:
        await has_produced(stream)
        await clock.advance(59)
        assert stream.run.state == "running"
        await clock.advance(1)
    assert ending(stream.outcome) == ("timed_out", "wait")
    assert "read" in stream.outcome.message
    assert notices == []


async def test_a_slow_reader_makes_no_agent_idle_but_the_total_limit_runs(make, clock, agent):
    limits = Limits(idle_timeout=60, progress_timeout=20, total_timeout=500)
    async with make().stream(*agent([], "flood"), limits=limits) as stream:
        for _ in range(10):
            await anext(stream)
            await asyncio.sleep(0.01)
            assert stream.run.state == "running"
            await clock.advance(50)
    assert ending(stream.outcome) == ("timed_out", "total")


async def test_an_agent_is_held_back_while_nothing_is_read(make, agent):
    async with make(real_time=True).stream(*agent([], "flood")) as stream:
        await until(lambda: stream.run.activity.seconds_since_progress > 0.1)
        assert stream.run.state == "running"


async def test_a_finished_agent_frees_its_session_and_its_items_wait(supervisor, clock, agent):
    async with supervisor.stream(*agent(["a", "b"]), session="chat") as stream:
        await stream.run.wait()
        assert supervisor.runs("chat") == []
        await clock.advance("10h")
        assert await read(stream) == "ab"
    assert stream.outcome.ok


async def test_a_block_that_never_reads_cancels_the_run(supervisor, agent):
    async with supervisor.stream(*agent(["a"], "hang")) as stream:
        pass
    assert ending(stream.outcome) == ("cancelled", "requested")
    assert stream.outcome.liveness == "exited"


async def test_a_stream_that_never_starts_has_no_items(make, clock, agent):
    supervisor = make(queue_timeout=5)
    supervisor.start(hang, session="chat")
    async with supervisor.stream(*agent(["a"]), session="chat", if_busy="reject") as rejected:
        assert await read(rejected) == ""
    async with supervisor.stream(*agent(["a"]), session="chat") as queued:
        reading = asyncio.create_task(read(queued))
        await turns()
        await clock.advance(5)
        assert await reading == ""
    assert ending(rejected.outcome) == ("rejected", "busy")
    assert ending(queued.outcome) == ("timed_out", "queue")

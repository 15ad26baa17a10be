"""A cut reaches what it is meant for, and changes nothing else."""

import asyncio
import threading
import weakref

import pytest

from stallwatch import Interrupted, Limits, Stalled, current
from tests.ownership.support import new_future
from tests.support import ending, hang, turns, until


async def test_a_wait_is_not_cancelled_by_the_cut_of_the_step_that_it_is_in(make, tasks):
    async def ask_for_approval():
        with current().waiting("approval"):
            await hang()

    async def run_away(call):
        for _ in range(1000):
            call.wrote("text", "I will ask for approval first.\n")

    async def agent():
        with current().api_call() as call:
            await asyncio.wait([tasks.start(ask_for_approval()), tasks.start(run_away(call))])

    assert (await make(repeat_limit=5).run(agent)).reason == "repetition"
    assert not tasks[0].done()


@pytest.mark.parametrize("in_group", [False, True])
async def test_a_stop_in_a_wait_lets_the_clean_up_finish(supervisor, in_group):
    cleaned = []

    async def ask():
        try:
            with current().waiting("approval"):
                await hang()
        finally:
            await turns()
            cleaned.append(True)

    async def in_a_group():
        async with asyncio.TaskGroup() as group:
            group.create_task(ask())

    run = supervisor.start(in_a_group if in_group else ask)
    await turns()
    run.cancel()
    await run.wait()
    assert cleaned == [True]


async def test_a_tool_that_fails_after_a_cut_does_not_hide_the_stall(supervisor, clock):
    async def agent():
        try:
            with current().api_call(idle_timeout=10):
                await hang()
        except Stalled:
            with pytest.raises(OSError, match="no network"), current().tool("notify"):
                raise OSError("no network")  # noqa: B904
            raise RuntimeError("the turn has failed")  # noqa: B904

    run = supervisor.start(agent)
    await clock.advance(10)
    assert ending(await run.wait()) == ("timed_out", "stalled")


async def test_a_block_under_a_span_that_has_begun_is_cut(make, clock):
    async def agent():
        upload = current().begin("tool", "upload", cut=lambda: upload.end())
        await clock.sleep(1)
        with current().tool("search"):
            await hang()

    run = make(tool_idle_timeout=10).start(agent)
    await clock.advance(30)
    assert run.state == "timed_out"
    assert ending(await run.wait()) == ("timed_out", "stalled")


async def test_an_error_that_two_runs_share_is_not_changed(supervisor, clock):
    error, calls = ConnectionError("closed"), []

    def close_the_connection():
        for span, reply in calls:
            span.end(error)
            reply.set_exception(error)

    async def agent(name):
        calls.append((current().begin("tool", name, cut=close_the_connection), new_future()))
        await calls[-1][1]

    stalled = supervisor.start(agent, "a secret", limits=Limits(tool_idle_timeout=10))
    other = supervisor.start(agent, "search")
    await clock.advance(10)
    assert ending(await stalled.wait()) == ("timed_out", "stalled")
    assert ending(await other.wait()) == ("failed", "error")
    assert (error.__cause__, error.__context__, vars(error)) == (None, None, {})


async def test_a_span_whose_loop_has_closed_is_cut(make, clock):
    has_begun, was_cut = threading.Event(), threading.Event()

    async def begin():
        return current().begin("model", cut=was_cut.set)

    def agent():
        span = asyncio.run(begin())
        has_begun.set()
        was_cut.wait(60)
        span.check()

    run = make(first_token_timeout=10).start(agent)
    await until(has_begun.is_set)
    await clock.advance(10)
    assert ending(await run.wait()) == ("timed_out", "stalled")


async def test_after_a_stop_a_request_may_be_a_block_and_a_tool_may_not(supervisor):
    entered = []

    async def agent():
        try:
            await hang()
        finally:
            with current().begin("request"):
                entered.append("request")
            with pytest.raises(Interrupted), current().tool("search"):
                entered.append("tool")

    run = supervisor.start(agent)
    await turns()
    run.cancel()
    await run.wait()
    assert entered == ["request"]


async def test_what_a_failed_thread_left_in_a_threading_local_is_freed(supervisor):
    class Connection:
        """As SQLite's, it is in a cycle."""

    local, left = threading.local(), []

    def agent():
        local.connection = Connection()
        local.connection.cache = local.connection
        left.append(weakref.ref(local.connection))
        raise ValueError

    assert (await supervisor.run(agent)).state == "failed"
    await until(lambda: left[0]() is None)

import asyncio
import gc
import threading

import pytest

from stallwatch import Activity, Interrupted, current
from tests.support import logged, started, turns


async def test_outside_a_run_the_tracker_does_nothing():
    tracker, called = current(), []
    tracker.touch("x")
    tracker.keepalive("x")
    tracker.ready()
    tracker.on_interrupt(called.append)()
    tracker.sleep_blocking(0)
    tracker.checkpoint()
    with tracker.tool("x"), tracker.waiting("y"):
        async with tracker.api_call():
            assert (tracker.snapshot(), tracker.interrupted, called) == (Activity(), False, [])


async def test_a_snapshot_has_the_oldest_open_tool_and_the_last_spans(make, clock):
    run, agent = await started(make(max_iterations=90))
    tracker = agent.tracker
    with tracker.api_call("gpt"):
        await clock.advance(2)
    with tracker.tool("search"), tracker.tool("fetch"):
        await clock.advance(3)
        tracker.keepalive("ping")
        await clock.advance(4)
        trail = (
            "API call gpt: done in 2 s",
            "tool search: open for 7 s",
            "tool fetch: open for 7 s",
        )
        assert tracker.snapshot() == run.activity == Activity(4, 7, "ping", "search", 1, 90, trail)
    for _ in range(100):
        with tracker.tool("again"):
            pass
    assert (run.activity.current_tool, len(run.activity.trail)) == (None, 8)


async def test_the_last_thing_said_is_the_description_even_at_the_same_moment(supervisor):
    run, agent = await started(supervisor)
    for report, text in [(agent.tracker.touch, "one"), (agent.tracker.keepalive, "two")] * 2:
        report(text)
        assert run.activity.last_activity_desc == text


async def test_a_description_of_any_type_does_no_harm(supervisor, clock):
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    run, agent = await started(supervisor)
    agent.tracker.touch(Unprintable())
    await clock.advance(1800)
    assert "Unprintable" in (await run.wait()).message


async def test_spans_from_many_threads_are_all_counted(supervisor):
    run, agent = await started(supervisor)

    def calls():
        for _ in range(500):
            with agent.tracker.api_call(), agent.tracker.tool("x"):
                agent.tracker.snapshot()

    await asyncio.gather(*(asyncio.to_thread(calls) for _ in range(4)))
    assert (run.activity.api_call_count, run.activity.current_tool) == (2000, None)


@pytest.mark.parametrize(
    "call",
    [
        lambda t: t.checkpoint(),
        lambda t: t.sleep_blocking(999),
        lambda t: t.tool("x").__enter__(),
        lambda t: t.api_call().__enter__(),
        lambda t: t.waiting("x").__enter__(),
    ],
)
async def test_cooperation_raises_from_the_interrupt_on(supervisor, call):
    run, agent = await started(supervisor)
    run.cancel()
    with pytest.raises(Interrupted):
        call(agent.tracker)
    await run.wait()
    with pytest.raises(Interrupted):
        call(agent.tracker)


@pytest.mark.parametrize("result", ["done", KeyError()])
async def test_a_run_that_ends_by_itself_is_never_interrupted(supervisor, result):
    run, agent = await started(supervisor)
    called = []
    agent.tracker.on_interrupt(lambda: called.append("early"))
    agent.finish(result)
    await run.wait()
    agent.tracker.on_interrupt(lambda: called.append("late"))
    with agent.tracker.tool("background work"):
        await turns()
    assert (agent.tracker.interrupted, called) == (False, [])


async def test_a_callback_is_called_once_where_it_was_registered(supervisor):
    run, agent = await started(supervisor)
    calls = []

    def note(name):
        return lambda: calls.append((name, threading.current_thread() is threading.main_thread()))

    agent.tracker.on_interrupt(note("loop"))
    agent.tracker.on_interrupt(note("undone"))()
    await asyncio.to_thread(agent.tracker.on_interrupt, note("thread"))
    run.cancel()
    run.cancel()
    await run.wait()
    agent.tracker.on_interrupt(note("late"))
    assert calls == [("loop", True), ("thread", False), ("late", True)]


async def test_an_async_callback_is_awaited(supervisor):
    run, agent = await started(supervisor)
    closed = asyncio.Event()

    async def close():
        closed.set()

    agent.tracker.on_interrupt(close)
    run.cancel()
    assert await asyncio.wait_for(closed.wait(), 30)


async def test_a_callback_that_raises_or_blocks_holds_up_no_other(supervisor, clock, logs):
    run, agent = await started(supervisor)
    free, called = threading.Event(), threading.Event()
    agent.tracker.on_interrupt(lambda: 1 / 0)
    for callback in (lambda: free.wait(60), called.set):
        await asyncio.to_thread(agent.tracker.on_interrupt, callback)
    await clock.advance(1805)
    outcome = await run.wait()
    assert await asyncio.to_thread(called.wait, 30)
    free.set()
    assert (outcome.liveness, agent.cancels) == ("exited", 1)
    assert [entry["error_type"] for entry in logged(logs, "callback_failed")] == [
        "ZeroDivisionError"
    ]


@pytest.mark.parametrize(("error", "logged_as"), [(None, []), (KeyError, [KeyError])])
async def test_a_spawned_task_that_ends_of_the_interrupt_is_no_error_to_log(
    supervisor, error, logged_as
):
    async def spawned():
        await go_on.wait()
        try:
            current().checkpoint()
        finally:
            if error:
                raise error

    async def agent():
        tasks.append(asyncio.create_task(spawned()))
        await asyncio.Event().wait()

    go_on, tasks, reports = asyncio.Event(), [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, report: reports.append(report))
    run = supervisor.start(agent)
    await turns()
    run.cancel()
    go_on.set()
    await asyncio.wait(tasks)
    tasks.clear()
    await turns()
    gc.collect()
    assert [type(report["exception"]) for report in reports] == logged_as

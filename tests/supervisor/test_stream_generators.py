"""Streams of generators and iterators, and the rules of the block itself."""

import asyncio
import contextvars
import functools
import gc
import threading
import time
import weakref

import pytest

from stallwatch import Command, Limits, RunError, current
from tests.support import a_thread_is_in, answer, ending, hang, logged, turns, until

REQUEST = contextvars.ContextVar("request")


async def in_task(*items):
    for item in items:
        yield item


def in_thread(*items):
    yield from items


async def then_hang(*items):
    for item in items:
        yield item
    await hang()


async def later(function, *args):
    return function(*args)


class Replier:
    async def __call__(self, *items):
        for item in items:
            yield item


async def read(stream):
    return [item async for item in stream]


@pytest.mark.parametrize(
    "agent",
    [
        Replier(),
        functools.partial(in_task),
        lambda *items: in_task(*items),
        lambda *items: iter(items),
        functools.partial(later, in_task),
        functools.partial(later, in_thread),
        lambda *items: later(in_task, *items),
        lambda *items: later(in_thread, *items),
    ],
)
async def test_whatever_leads_to_an_iterator_streams_and_only_text_is_joined(supervisor, agent):
    items = ["a", {"step": 1}, None, "", b"raw", "é"]
    async with supervisor.stream(agent, *items) as stream:
        assert await read(stream) == items
    assert stream.outcome.value == "aé"


async def test_a_sync_iterator_from_a_coroutine_is_not_run_on_the_loop(supervisor):
    def where():
        yield threading.current_thread()

    async with supervisor.stream(later, where) as stream:
        assert await anext(stream) is not threading.current_thread()


@pytest.mark.parametrize("whole", ["text", None, {"answer": 1}, Limits()])
async def test_an_agent_that_gives_its_whole_answer_fails_and_is_sent_to_run(supervisor, whole):
    async with supervisor.stream(answer, whole) as stream:
        assert await read(stream) == []
    assert "use run()" in str(stream.outcome.error)


@pytest.mark.parametrize("is_async", [True, False])
async def test_an_sdks_stream_object_is_closed(supervisor, is_async):
    closed = []

    class Response:
        def __iter__(self):
            return iter(str, "never")

        def close(self):
            closed.append(True)

    class AsyncResponse:
        def __aiter__(self):
            return then_hang("a")

        async def close(self):
            closed.append(True)

    async with supervisor.stream(AsyncResponse if is_async else Response) as stream:
        await anext(stream)
    assert closed == [True]


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_held_generator_is_in_the_stack_and_is_closed_where_it_ran(make, clock, is_async):
    places = []

    def note():
        task = asyncio.current_task() if is_async else None
        places.append((threading.current_thread(), task, current(), REQUEST.get()))

    def sync_agent():
        note()
        try:
            while True:
                yield "held here"
        finally:
            note()

    async def async_agent():
        note()
        try:
            while True:
                yield "held here"
        finally:
            await asyncio.sleep(0)
            note()

    REQUEST.set("r1")
    async with make(idle_timeout=60).stream(async_agent if is_async else sync_agent) as stream:
        await until(lambda: places and (is_async or a_thread_is_in("_iterate_in_thread")))
        await asyncio.sleep(0.05)
        await clock.advance(60)
    assert 'yield "held here"' in stream.outcome.stack
    assert places == [places[0]] * 2
    assert places[0][-1] == "r1"


async def test_the_stack_shows_where_a_generator_hangs(supervisor):
    def sleeper():
        yield
        current().sleep_blocking(100)

    async with supervisor.stream(then_hang, "a") as task, supervisor.stream(sleeper) as thread:
        await anext(task)
        await until(lambda: a_thread_is_in("sleep_blocking"))
    assert "await hang()" in task.outcome.stack
    assert "current().sleep_blocking(100)" in thread.outcome.stack


@pytest.mark.parametrize(
    ("item", "most"), [(1, 64), ("x" * 100_000, 3), (b"x" * 100_000, 3)], ids=type
)
async def test_the_buffer_is_bounded_in_items_and_in_text(supervisor, item, most):
    produced = []

    async def agent():
        while True:
            produced.append(item)
            yield item

    async with supervisor.stream(agent):
        await turns()
    assert len(produced) == most


async def test_a_value_that_was_too_long_to_keep_raises_and_names_the_limit(supervisor):
    megabytes = [str(digit) * 2**20 for digit in range(10)]
    async with supervisor.stream(in_task, *megabytes) as stream:
        await read(stream)
    assert stream.outcome.ok
    with pytest.raises(RunError, match="over the limit of 8 MB"):
        _ = stream.outcome.value


async def test_a_value_at_the_limit_is_whole(supervisor):
    async with supervisor.stream(in_task, "a" * 2**22, "b" * 2**22) as stream:
        await read(stream)
    assert stream.outcome.value == "a" * 2**22 + "b" * 2**22


@pytest.mark.parametrize("empty", [None, ""])
async def test_empty_items_are_signs_of_life_and_no_progress(make, clock, empty):
    async def agent():
        while True:
            yield empty
            await clock.sleep(10)

    async with make(idle_timeout=60).stream(agent) as stream:
        reading = asyncio.create_task(read(stream))
        await clock.advance(120)
        await reading
    assert ending(stream.outcome) == ("timed_out", "progress")


async def test_a_flood_of_empty_items_is_no_progress_even_if_it_is_held_back(make, clock):
    async with make(idle_timeout=60).stream(then_hang, *[None] * 100) as stream:
        for _ in range(4):
            await anext(stream)
            await clock.advance(30)
    assert ending(stream.outcome) == ("timed_out", "progress")


async def test_a_reader_that_stops_halfway_is_blamed_and_not_the_silent_agent(make, clock):
    async with make(idle_timeout=60).stream(then_hang, "a", "b") as stream:
        await clock.advance(10)
        await anext(stream)
        await clock.advance(59)
        assert stream.run.state == "running"
        await clock.advance(1)
    assert ending(stream.outcome) == ("timed_out", "wait")


async def test_a_stuck_agent_is_blamed_once_its_reader_has_caught_up(make, clock):
    async with make(idle_timeout=60).stream(then_hang, "a", "b") as stream:
        for _ in range(2):
            await clock.advance(50)
            await anext(stream)
        await clock.advance(60)
    assert ending(stream.outcome) == ("timed_out", "idle")


async def test_with_no_idle_limit_no_reader_is_blamed(make, clock):
    async with make(idle_timeout=0).stream(then_hang, "a") as stream:
        await clock.advance("10h")
        assert stream.run.state == "running"


async def test_an_item_after_the_verdict_is_dropped(supervisor):
    async def agent():
        try:
            yield "before"
            await hang()
        except asyncio.CancelledError:
            yield "after"
            await hang()

    async with supervisor.stream(agent) as stream:
        await turns()
        stream.run.cancel()
        assert await read(stream) == ["before"]
    assert stream.outcome.liveness == "exited"


async def test_an_abandoned_thread_ends_the_iteration_and_leaves_its_partial_answer(make):
    release = threading.Event()

    def agent():
        yield "so far"
        release.wait(30)

    async with make(real_time=True, interrupt_grace=0.01).stream(agent) as stream:
        await anext(stream)
        await until(lambda: stream.run.activity.seconds_since_activity > 0.05)
        stream.run.cancel()
        assert await read(stream) == []
    release.set()
    assert stream.outcome.liveness == "live"
    assert stream.outcome.partial == "so far"


async def test_a_cancelled_reader_does_not_wait_for_a_slow_stop(supervisor, clock):
    async def agent():
        try:
            yield await hang()
        finally:
            await clock.sleep(1)

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01), supervisor.stream(agent) as stream:
            await read(stream)
    with pytest.raises(RuntimeError, match=r"run\.wait\(\)"):
        _ = stream.outcome
    await clock.advance(1)
    assert stream.outcome.liveness == "exited"


async def response(stream):
    async with stream:
        async for item in stream:
            yield item


async def test_a_block_can_pass_from_task_to_task(supervisor):
    body = response(stream := supervisor.stream(then_hang, "a", "b"))
    assert await asyncio.ensure_future(anext(body)) == "a"
    assert await asyncio.ensure_future(anext(body)) == "b"
    assert stream.run.state == "running"
    await asyncio.ensure_future(body.aclose())
    assert ending(stream.outcome) == ("cancelled", "requested")


async def test_a_cancelled_task_ends_a_block_that_is_suspended_in_a_generator(supervisor):
    body = response(stream := supervisor.stream(then_hang, "a"))

    async def send():
        async for _ in body:
            await hang()

    task = asyncio.create_task(send())
    await turns()
    task.cancel()
    await turns()
    assert stream.run.state == "cancelled"
    await body.aclose()


async def test_giving_up_on_one_item_loses_nothing(supervisor, clock):
    async def agent():
        yield await clock.sleep(5) or "late"

    async with supervisor.stream(agent) as stream:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        await clock.advance(5)
        assert await read(stream) == ["late"]


async def test_a_child_stream_pauses_its_parent_and_ends_with_it(make, clock):
    supervisor, streams = make(idle_timeout=60), []

    async def parent():
        options = {"session": "b", "parent": current(), "limits": Limits(idle_timeout=0)}
        async with supervisor.stream(then_hang, "a", **options) as stream:
            streams.append(stream)
            await read(stream)

    ahead = supervisor.start(hang, session="b", limits=Limits(idle_timeout=0))
    run = supervisor.start(parent)
    await clock.advance(100)
    ahead.cancel()
    await clock.advance(100)
    assert run.cancel()
    assert ending(await streams[0].run.wait()) == ("cancelled", "parent")


async def test_a_stream_runs_on_a_lease_and_cannot_wait_for_its_own_lock(supervisor):
    async with supervisor.lock("chat") as lease:
        async with supervisor.stream(in_task, "a", session=lease) as stream:
            assert await read(stream) == ["a"]
        with pytest.raises(RuntimeError, match="session=lease"):
            await supervisor.stream(in_task, session="chat").__aenter__()


async def test_a_streamed_command_still_calls_its_on_output(supervisor):
    heard = []
    async with supervisor.stream(Command(["echo", "hi"], on_output=heard.append)) as stream:
        assert await read(stream) == ["hi\n"]
    assert heard == ["hi\n"]


async def test_a_misused_stream_says_how_to_use_it(supervisor):
    stream = supervisor.stream(then_hang)
    with pytest.raises(RuntimeError, match="async with"):
        await read(stream)
    assert supervisor.runs() == []
    async with stream:
        with pytest.raises(RuntimeError, match="only once"):
            await stream.__aenter__()
        reading = asyncio.create_task(read(stream))
        await turns()
        with pytest.raises(RuntimeError, match="another task"):
            await anext(stream)
    assert await reading == []
    with pytest.raises(RuntimeError, match="block has ended"):
        await read(stream)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda s: s.stream(in_task()), "not the generator object"),
        (lambda s: s.stream(answer()), r"stream\(agent, \*args\), not the coroutine"),
        (lambda s: s.stream(in_task, sesion="a"), "unexpected keyword argument 'sesion'"),
        (lambda s: s.stream(Command(["ls"]), "-l"), "no further arguments"),
        (lambda s: s.start(in_task), r"use stream\(\)"),
    ],
)
async def test_a_wrong_argument_is_named(supervisor, call, text):
    with pytest.raises(TypeError, match=text):
        call(supervisor)


@pytest.mark.parametrize("agent", [lambda: in_task(), functools.partial(later, in_thread)])
async def test_run_warns_of_a_generator_that_it_will_not_iterate(supervisor, logs, agent):
    assert (await supervisor.run(agent)).ok
    (warning,) = logged(logs, "not_streamed")
    assert "stream()" in warning["problem"]


@pytest.mark.parametrize("agent", [in_task, in_thread, then_hang])
async def test_a_stream_that_is_kept_does_not_keep_its_agents_arguments(make, agent):
    thing = Replier()
    gone = weakref.ref(thing)
    async with make(real_time=True).stream(agent, thing) as stream:
        await anext(stream)
    del thing
    await until(lambda: gc.collect() >= 0 and gone() is None)
    assert stream.outcome.liveness == "exited"


async def test_a_thread_that_is_always_ahead_does_not_keep_the_reader_on_the_loop(supervisor):
    loop_turned = asyncio.Event()
    async with supervisor.stream(in_thread, *range(1000)) as stream:
        await anext(stream)
        asyncio.get_running_loop().call_soon(loop_turned.set)
        for _ in range(300):
            time.sleep(0.001)  # As a write to a socket, it lets the thread refill the buffer.
            await anext(stream)
        assert loop_turned.is_set()


async def test_a_stream_inside_a_stream_goes_at_the_pace_of_a_slow_reader(supervisor, clock):
    async def inner():
        for number in range(150):
            yield number

    async def outer():
        async with supervisor.stream(inner, parent=current()) as stream:
            async for item in stream:
                yield item

    items = []
    async with supervisor.stream(outer) as stream:
        async for item in stream:
            items.append(item)
            await clock.advance(100)
    assert items == list(range(150))


async def test_an_async_iterator_that_arrives_after_a_cancel_is_closed(supervisor):
    class Items:
        def __aiter__(self):
            return self

        async def aclose(self):
            closed.append(self)

    def opens():
        tracker = current()
        began.set()
        while not tracker.interrupted:
            time.sleep(0.01)
        time.sleep(0.05)
        return Items()

    closed, began = [], threading.Event()
    async with supervisor.stream(opens):
        await until(began.is_set)
    assert len(await until(lambda: closed, patience=5)) == 1

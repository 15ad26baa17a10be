"""A span that one callback begins and another ends."""

import asyncio
import threading
from contextvars import Context

import pytest

from stallwatch import Interrupted, Stalled, current
from tests.support import ending, hang, kinds, started, turns, until


async def test_a_cut_calls_back_once_and_cancels_no_task(make, clock):
    async def agent():
        aborted = asyncio.Event()
        span = current().begin("tool", "search", cut=lambda: (cuts.append(1), aborted.set()))
        await aborted.wait()
        asyncio.get_running_loop().call_soon(span.end, OSError(), context=Context())
        await clock.sleep(100)
        return asyncio.current_task().cancelling()

    cuts = []
    run = make(tool_idle_timeout=10).start(agent)
    await clock.advance(110)
    outcome = await run.wait()
    assert (outcome.value, cuts) == (0, [1])
    assert outcome.activity.trail == ("tool search: failed after 10 s",)


async def test_an_agent_that_ends_of_the_error_which_a_cut_caused_has_stalled(make, clock):
    async def agent():
        reply = asyncio.get_running_loop().create_future()
        span = current().begin("model", cut=lambda: reply.set_exception(ConnectionResetError()))
        reply.add_done_callback(lambda reply: span.end(reply.exception()))
        await reply

    run = make(first_token_timeout=10).start(agent)
    await clock.advance(10)
    outcome = await run.wait()
    assert ending(outcome) == ("timed_out", "stalled")
    assert isinstance(outcome.error, ConnectionResetError)


@pytest.mark.parametrize("kind", ["model", "tool", "request"])
async def test_a_stop_cuts_a_span_that_is_open_and_none_that_has_ended(supervisor, kind):
    run, agent = await started(supervisor)
    cuts = []
    agent.tracker.begin(kind, cut=lambda: cuts.append("open"))
    agent.tracker.begin(kind, cut=lambda: cuts.append("ended")).end()
    run.cancel()
    await run.wait()
    assert cuts == ["open"]


async def test_a_span_that_a_step_limit_has_cut_is_not_cut_again_by_the_stop(make, clock):
    run, agent = await started(make(tool_idle_timeout=10))
    cuts = []
    agent.tracker.begin("tool", cut=lambda: cuts.append(clock.now()))
    await clock.advance("2h")
    assert ((await run.wait()).state, cuts) == ("timed_out", [10])


async def test_it_reports_to_its_own_run_from_inside_another(supervisor):
    run, agent = await started(supervisor)
    span = agent.tracker.begin("tool", "search")

    async def other():
        span.touch("found one")

    assert (await supervisor.run(other)).activity.last_activity_desc == ""
    assert run.activity.last_activity_desc == "found one"


async def test_only_its_first_end_counts(supervisor):
    run, agent = await started(supervisor)
    span = agent.tracker.begin("tool", "search")
    await asyncio.to_thread(span.end)
    span.end(OSError())
    assert run.activity.trail == ("tool search: done in 0 s",)


@pytest.mark.parametrize("silent", [0, 1])
async def test_two_that_begin_in_one_context_are_cut_each_by_itself(make, clock, silent):
    async def agent():
        spans = [current().begin("tool", cut=lambda n=n: cuts.append(n)) for n in range(2)]
        for _ in range(5):
            await clock.sleep(6)
            spans[1 - silent].touch()

    cuts = []
    make(tool_idle_timeout=10).start(agent)
    await clock.advance(30)
    assert cuts == [silent]


async def test_it_is_cut_with_the_block_that_it_began_in(make, clock):
    async def agent():
        with pytest.raises(Stalled), current().tool("search"):  # noqa: PT012
            current().begin("request", cut=lambda: cuts.append("inside"))
            await hang()

    cuts = []
    run = make(tool_idle_timeout=10).start(agent)
    await clock.advance(10)
    assert ((await run.wait()).ok, cuts) == (True, ["inside"])


async def test_one_with_no_way_to_be_cut_has_no_step_limit(make, clock, events):
    _, agent = await started(make(tool_idle_timeout=10))
    agent.tracker.begin("tool", "search")
    await clock.advance(100)
    assert "stalled" not in kinds(events)


async def test_one_that_began_in_a_thread_is_cut_off_the_loop(supervisor):
    run, agent = await started(supervisor)
    threads = []
    begin = agent.tracker.begin
    await asyncio.to_thread(begin, "request", cut=lambda: threads.append(threading.get_ident()))
    run.cancel()
    assert await until(lambda: threads) != [threading.get_ident()]


async def test_a_call_that_begins_after_the_stop_begins_cut(supervisor):
    run, agent = await started(supervisor)
    run.cancel()
    cuts = []
    span = agent.tracker.begin("model", cut=lambda: cuts.append(1))
    await turns()
    assert cuts == [1]
    with pytest.raises(Interrupted):
        span.check()


def test_outside_a_run_it_does_nothing():
    span = current().begin("model", "gpt", cut=pytest.fail)
    span.touch("streaming")
    span.check()
    span.end(OSError())
    assert current().snapshot().trail == ()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [({"kind": "wait"}, ValueError, "'model', 'tool' or"), ({"cut": 5}, TypeError, "not int")],
)
def test_a_wrong_argument_is_named(arguments, error, words):
    with pytest.raises(error, match=words):
        current().begin(**{"kind": "tool"} | arguments)

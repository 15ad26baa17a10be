"""The jobs that a run gives to a pool of threads."""

import asyncio
import contextvars
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio.to_thread
import pytest

from stallwatch import Interrupted, current
from tests.instrument.clients import in_sdk_group, sdk_agent
from tests.instrument.threads import Gate, abandon, result_of
from tests.support import hang, kinds, until

pytestmark = pytest.mark.usefixtures("instrumented")
OUTSIDE = current()


class ContextPool(ThreadPoolExecutor):
    """As LangChain's does, it calls each job in a copy of its caller's context."""

    def submit(self, function, *args):
        return super().submit(contextvars.copy_context().run, function, *args)


@pytest.fixture
def pool(gate):
    with ThreadPoolExecutor(1) as pool:
        yield pool
        gate.open()


@pytest.fixture(params=["to_thread", "run_in_executor", "subclass", "anyio"])
async def offload(request):
    in_executor, subclass = asyncio.get_running_loop().run_in_executor, ContextPool()
    yield {
        "to_thread": asyncio.to_thread,
        "run_in_executor": partial(in_executor, None),
        "subclass": partial(in_executor, subclass),
        "anyio": anyio.to_thread.run_sync,
    }[request.param]
    subclass.shutdown(wait=False)


def awaiting(offload, *call):
    async def agent():
        return await offload(*call)

    return agent


async def test_a_job_has_the_runs_tracker(bench, offload):
    async def agent():
        return await offload(current) is current()

    assert (await bench.run(agent)).value is True


async def test_a_job_keeps_an_interrupted_run_live_until_it_ends(
    make, clock, events, offload, gate
):
    run = make().start(awaiting(offload, gate.block_here))
    await until(gate.reached.is_set)
    run.cancel()
    await clock.advance("1m")
    outcome = await run.wait()
    assert outcome.liveness == "live"
    assert "block_here" in outcome.stack
    gate.open()
    await until(lambda: "exited_late" in kinds(events))
    assert run.liveness == "exited"


async def test_a_job_that_heeds_the_interrupt_leaves_the_run_exited(bench, offload, gate):
    def job():
        gate.reached.set()
        current().sleep_blocking(60)

    run = bench.start(awaiting(offload, job))
    assert (await bench.time_out(run, gate.reached.is_set)).liveness == "exited"


async def test_a_jobs_other_request_is_cut_with_the_librarys_error(bench, offload, connect):
    client, raised = connect("httpx"), []

    def job():
        with pytest.raises(client.errors) as error:
            client.get("/page?hang")
        raised.append(error)

    await bench.time_out(bench.start(awaiting(offload, job)))
    assert raised


async def test_a_job_in_a_span_is_in_the_stack_once(bench, gate):
    def job():
        with current().tool("build"):
            gate.block_here()

    outcome = await abandon(bench, bench.start(awaiting(asyncio.to_thread, job)), gate)
    assert outcome.stack.count("in block_here") == 1


async def test_a_job_that_begins_during_the_stop_keeps_the_run_live(bench, pool, gate):
    returned = []

    async def agent():
        try:
            await hang()
        finally:
            pool.submit(gate.block_here)
            returned.append(await until(gate.reached.is_set))

    run = bench.start(agent)
    await bench.clock.advance(0)
    run.cancel()
    await until(lambda: returned)
    await bench.clock.advance("1h")
    assert (await bench.outcome(run)).liveness == "live"


@pytest.mark.parametrize("is_cancelled", [True, False])
async def test_a_job_that_is_still_queued_keeps_nothing_live(bench, pool, gate, is_cancelled):
    pool.submit(gate.block_here)
    queued = []

    async def agent():
        queued.append(pool.submit(int))
        await (asyncio.wrap_future(queued[0]) if is_cancelled else hang())

    assert (await bench.time_out(bench.start(agent), lambda: queued)).liveness == "exited"


async def test_a_run_that_completes_is_exited_though_its_job_goes_on(bench, pool, gate):
    def agent():
        pool.submit(gate.block_here)
        gate.reached.wait()

    assert (await bench.run(agent)).liveness == "exited"
    assert not bench.supervisor.runs()


async def test_jobs_are_no_activity(bench):
    async def agent():
        await bench.clock.sleep(10)
        await asyncio.to_thread(int)

    run = bench.start(agent)
    await bench.clock.advance(10)
    activity = (await bench.outcome(run)).activity
    assert activity.seconds_since_activity == 10
    assert activity.trail == ()


async def test_a_pools_thread_that_a_run_started_keeps_nothing(bench, pool, gate):
    def agent():
        pool.submit(int).result()
        gate.block_here()

    bench.start(agent)
    await until(gate.reached.is_set)
    assert pool.submit(current).result() is OUTSIDE


async def test_a_pool_keeps_no_finished_runs_arguments(bench, pool):
    argument = Gate()
    run = bench.start(lambda argument: pool.submit(id, argument).result(), argument)
    reference, argument = weakref.ref(argument), None
    await bench.outcome(run)
    await bench.collected(reference)


async def test_a_job_gets_its_arguments_and_no_other_context_variables(bench, pool):
    variable = contextvars.ContextVar("variable", default="unset")
    pool.submit(int).result()  # Python itself may give a new thread a copy of the context.

    def agent():
        variable.set("set")
        return pool.submit(lambda **names: (variable.get(), names), tracker=1, function=2).result()

    assert (await bench.run(agent)).value == ("unset", {"tracker": 1, "function": 2})


async def test_a_run_that_a_job_starts_is_an_agent_again(bench, pool, connect):
    client, outcomes = connect("httpx"), []

    def inner():
        try:
            client.get("/page?hang")
        except Interrupted:
            return "interrupted"

    await bench.run(lambda: outcomes.append(pool.submit(bench.supervisor.run_blocking, inner)))
    await until(lambda: bench.server.stalls)
    bench.supervisor.runs()[0].cancel()
    assert (await result_of(outcomes)).partial == "interrupted"


async def test_a_hung_look_up_of_a_name_keeps_nothing_live(bench, gate, monkeypatch):
    loop = asyncio.get_running_loop()
    if not isinstance(loop, asyncio.BaseEventLoop):
        pytest.skip("uvloop looks names up in C")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: gate.block_here())
    run = bench.start(awaiting(loop.getaddrinfo, "localhost", 80))
    assert (await abandon(bench, run, gate)).liveness == "exited"


@in_sdk_group
async def test_openai_is_heard_and_cut_in_a_pool(bench, pool, closing):
    ask = sdk_agent("openai", bench.server.url, closing)
    in_pool = partial(asyncio.get_running_loop().run_in_executor, pool)
    slow = await bench.work_slowly(bench.start(awaiting(in_pool, ask, "model:slow=1")))
    assert slow.value == "1 2 3 4 5 6 7 8 9 done."
    stuck = await bench.time_out(bench.start(awaiting(in_pool, ask, "model:hang")))
    assert stuck.liveness == "exited"
    assert stuck.activity.api_call_count == 1


@in_sdk_group
async def test_a_sync_tool_under_an_async_framework_is_reported_live(bench, gate):
    from pydantic_ai import Agent
    from pydantic_ai.models.test import TestModel

    agent = Agent(TestModel(), tools=[gate.block_here])
    outcome = await abandon(bench, bench.start(agent.run, "hello"), gate)
    assert outcome.liveness == "live"
    assert "block_here" in outcome.stack

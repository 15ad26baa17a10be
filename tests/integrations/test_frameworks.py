"""What every framework integration promises, with the real framework and the real openai client."""

import asyncio
import contextlib
import threading
import weakref

import pytest

from examples.model_server import REPLY
from stallwatch import Interrupted, current
from stallwatch.integrations import http
from tests.integrations import frameworks
from tests.integrations.driving import IDLE, until

pytestmark = pytest.mark.xdist_group("sdks")  # so that only one worker imports them

WITH_DELTAS = ["langchain", "pydantic_ai"]
ALL = [*WITH_DELTAS, "openai_agents"]
SEARCH = "model:tool=search {}"


@pytest.fixture
def searches():
    return []


@pytest.fixture
def build(client, searches):
    async def search() -> str:
        """Search the web."""
        searches.append(current().snapshot().current_tool)
        return "found"

    def build(framework, *, search=search, stream=True, with_http=False, **options):
        if with_http:
            http.instrument(client)
        return getattr(frameworks, framework)(client, search, stream, **options)

    return build


@pytest.mark.parametrize(
    ("framework", "with_http"), [(f, False) for f in WITH_DELTAS] + [(f, True) for f in ALL]
)
async def test_a_slow_healthy_stream_completes(bench, build, framework, with_http):
    run = bench.start(build(framework, with_http=with_http), "model:slow=1")
    outcome = await bench.work_slowly(run)
    assert outcome.value == "1 2 3 4 5 6 7 8 9 done."
    assert outcome.elapsed > 5 * IDLE


@pytest.mark.parametrize("framework", ALL)
@pytest.mark.parametrize("word", ["hang", "silent", "pings"])
async def test_a_stall_times_out_as_idle(bench, build, framework, word):
    """A framework hides pings, so without `http` they are silence."""
    bench.server.tick(10)
    outcome = await bench.time_out(bench.start(build(framework), f"model:{word}"))
    assert (outcome.reason, outcome.liveness) == ("idle", "exited")
    assert (outcome.activity.current_tool, outcome.activity.api_call_count) == (None, 1)


@pytest.mark.parametrize("framework", ALL)
async def test_with_http_pings_time_out_for_lack_of_progress(bench, build, framework):
    run = bench.start(build(framework, with_http=True), "model:pings")
    outcome = await bench.keep_pinging(run)
    assert (outcome.reason, outcome.liveness) == ("progress", "exited")


@pytest.mark.parametrize("framework", ALL)
async def test_a_hung_tool_is_named(bench, build, searches, framework):
    async def search() -> str:
        """Search the web."""
        searches.append(None)
        await asyncio.Event().wait()

    run = bench.start(build(framework, search=search), SEARCH)
    outcome = await bench.time_out(run, lambda: searches)
    assert (outcome.reason, outcome.activity.current_tool) == ("idle", "search")
    assert '"search"' in outcome.message


@pytest.mark.parametrize("framework", ALL)
async def test_a_hung_sync_tool_is_named_and_hears_of_the_interrupt(
    bench, build, searches, framework
):
    freed = threading.Event()

    def search() -> str:
        """Search the web."""
        searches.append(None)
        with contextlib.suppress(Interrupted):
            current().sleep_blocking(100)
        freed.set()
        return "late"

    run = bench.start(build(framework, search=search), SEARCH)
    assert (await bench.time_out(run, lambda: searches)).activity.current_tool == "search"
    await until(freed.is_set)
    assert len(bench.server.requests) == 1


@pytest.mark.parametrize("framework", ALL)
async def test_no_tool_starts_after_the_interrupt(bench, build, client, searches, framework):
    """The agent is shielded from cancellation, and its model answers just after the interrupt."""
    ask = build(framework, stream=False)

    async def interrupt(response):
        run.cancel()

    async def agent():
        task = asyncio.create_task(ask(SEARCH))
        while not task.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        return task.exception()

    client._client.event_hooks["response"].append(interrupt)
    run = bench.start(agent)
    outcome = await bench.outcome(run)
    assert (searches, len(bench.server.requests)) == ([], 1)
    assert isinstance(outcome.partial, Interrupted)


@pytest.mark.parametrize("framework", ALL)
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("with_http", [True, False])
async def test_each_call_is_counted_once(bench, build, searches, framework, stream, with_http):
    ask = build(framework, stream=stream, with_http=with_http)
    outcomes = await asyncio.gather(*(bench.run(ask, SEARCH) for _ in range(2)))
    assert searches == ["search", "search"]
    for outcome in outcomes:
        assert (outcome.value, outcome.activity.api_call_count) == (REPLY, 2)
        spans = [entry.partition(" in ")[0] for entry in outcome.activity.trail]
        assert spans == ["API call: done", "tool search: done", "API call: done"]


@pytest.mark.parametrize("framework", ALL)
async def test_a_request_of_a_tools_own_is_counted_too(bench, build, client, framework):
    async def search() -> str:
        """Search the web."""
        await client.chat.completions.create(model="m", messages=[])
        return "found"

    outcome = await bench.run(build(framework, search=search, with_http=True), SEARCH)
    assert outcome.activity.api_call_count == 3


@pytest.mark.parametrize("framework", ALL)
async def test_failures_leave_no_span_open(bench, build, framework):
    async def search() -> str:
        """Search the web."""
        raise OSError("no route")

    ask = build(framework, search=search)

    async def agent():
        for prompt in ("model:error=400", SEARCH):
            with contextlib.suppress(Exception):
                await ask(prompt)
        await ask("hello")

    activity = (await bench.run(agent)).activity
    endings = [entry.split(": ")[1].split()[0] for entry in activity.trail]
    assert endings == ["failed", "done", "failed", "done"]


@pytest.mark.parametrize("framework", ALL)
async def test_a_stopped_run_is_not_kept_alive(bench, build, framework):
    ask, trackers = build(framework), []

    async def agent():
        trackers.append(weakref.ref(current()))
        await ask("model:silent")

    await bench.time_out(bench.start(agent))
    await bench.collected(trackers[0])


@pytest.mark.parametrize("framework", ALL)
async def test_outside_a_run_the_agent_works_as_before(build, searches, framework):
    assert await build(framework)(SEARCH) == REPLY
    assert searches == [None]


async def test_pydantic_ai_streams_only_inside_a_run_and_only_if_allowed(bench, build):
    await build("pydantic_ai")("outside")
    await bench.run(build("pydantic_ai"), "inside")
    await bench.run(build("pydantic_ai", stream=False), "declined")
    streamed = [request.prompt for request in bench.server.requests if request.body.get("stream")]
    assert streamed == ["inside"]


@pytest.mark.parametrize(
    ("raised", "ending"),
    [("ApprovalRequired", "done"), ("CallDeferred", "done"), ("UserError", "failed")],
)
async def test_pydantic_ai_asking_for_approval_is_not_a_failed_tool(bench, raised, ending):
    import pydantic_ai

    from stallwatch.integrations.pydantic_ai import instrument

    def pay() -> str:
        raise getattr(pydantic_ai, raised)(*(["broken"] if ending == "failed" else []))

    outputs = [str, pydantic_ai.DeferredToolRequests]
    agent = pydantic_ai.Agent("test", tools=[pay], output_type=outputs, capabilities=[instrument()])
    outcome = await bench.run(agent.run, "hello")
    assert outcome.activity.trail[-1].startswith(f"tool pay: {ending}")


async def test_pydantic_ai_instrumented_twice_counts_a_call_once(bench):
    from pydantic_ai import Agent

    from stallwatch.integrations.pydantic_ai import instrument

    agent = Agent("test", capabilities=[instrument(), instrument()])
    outcome = await bench.run(lambda: agent.run("hello", capabilities=[instrument()]))
    assert (outcome.ok, outcome.activity.api_call_count) == (True, 1)


async def test_openai_agents_still_calls_your_hooks(bench, build):
    from agents.lifecycle import RunHooksBase

    from stallwatch.integrations.openai_agents import instrument

    heard = []

    def hook(name):
        async def method(self, *args):
            heard.append(name)

        return method

    names = ["agent_start", "llm_start", "llm_end", "tool_start", "tool_end", "agent_end"]
    hooks = type("Mine", (RunHooksBase,), {f"on_{name}": hook(name) for name in names})()
    outcome = await bench.run(build("openai_agents", hooks=instrument(hooks)), SEARCH)
    assert list(dict.fromkeys(heard)) == names
    assert (len(heard), outcome.activity.api_call_count) == (8, 2)


def test_openai_agents_says_where_the_hooks_go():
    from agents import Agent

    from stallwatch.integrations.openai_agents import instrument

    with pytest.raises(TypeError, match=r"hooks=instrument\(\)"):
        instrument(Agent(name="a"))

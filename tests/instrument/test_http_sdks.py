"""With `instrument()` and no other code, each real client gets the right verdict."""

import asyncio

import pytest

from examples.model_server import REPLY
from tests.instrument.clients import in_sdk_group, sdk_agent
from tests.integrations.driving import IDLE, until

BOTH = ["openai", "anthropic", "litellm", "genai", "ollama"]
LIBRARIES = ["requests", "urllib3", "aiohttp"]
KINDS = [*BOTH, *(f"{name}-async" for name in BOTH), "boto3", *LIBRARIES]

pytestmark = [
    in_sdk_group,
    pytest.mark.usefixtures("instrumented"),
    pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession"),  # google-genai's
]
each_client = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
async def ask(kind, server, closing, connect):
    return connect(kind).ask if kind in LIBRARIES else sdk_agent(kind, server.url, closing)


@each_client
async def test_a_slow_stream_completes_as_one_api_call(bench, ask):
    outcome = await bench.work_slowly(bench.start(ask, "model:slow=1"))
    assert outcome.value == "1 2 3 4 5 6 7 8 9 done."
    assert outcome.elapsed > 5 * IDLE
    assert outcome.activity.api_call_count == 1
    assert outcome.activity.trail[0].startswith("API call: done")


@each_client
@pytest.mark.parametrize(
    ("script", "reason"), [("silent", "idle"), ("hang", "idle"), ("pings", "progress")]
)
async def test_a_stuck_call_exits_and_is_not_retried(bench, ask, script, reason):
    run = bench.start(ask, f"model:{script}")
    outcome = await (bench.keep_pinging if script == "pings" else bench.time_out)(run)
    assert outcome.reason == reason
    assert outcome.liveness == "exited"
    assert outcome.activity.api_call_count == 1
    assert len(bench.server.requests) == 1


@each_client
async def test_other_runs_on_the_same_client_go_on(bench, ask):
    healthy = bench.start(ask, "model:slow=0.2")
    await until(lambda: bench.server.requests)
    stuck = [bench.start(ask, f"model:{script}") for script in ("silent", "hang")]
    await until(lambda: bench.server.stalls == 2)
    for run in stuck:
        run.cancel()
        assert (await bench.outcome(run)).liveness == "exited"
    bench.server.tick(2)
    assert (await bench.outcome(healthy)).value == "1 done."
    assert (await bench.run(ask, "hello")).value == REPLY


@pytest.mark.parametrize("kind", ["litellm-async", "genai-async", "aiohttp"])
@pytest.mark.parametrize("script", ["silent", "hang"])
async def test_a_call_in_a_task_that_nobody_cancels_is_cut(bench, ask, script):
    tasks = []

    async def agent():
        tasks.append(asyncio.create_task(ask(f"model:{script}")))
        await asyncio.wait(tasks)

    await bench.time_out(bench.start(agent))
    await until(tasks[0].done)
    assert type(tasks[0].exception()).__name__ == "Interrupted"


@pytest.mark.parametrize("kind", ["litellm-async"])
async def test_compressed_pings_are_no_progress_through_two_layers(bench, ask):
    bench.server.encoding = "gzip"
    assert (await bench.keep_pinging(bench.start(ask, "model:pings"))).reason == "progress"

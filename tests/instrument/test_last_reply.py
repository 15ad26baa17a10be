"""What a model's last reply says about the silence after it: real openai, on a manual clock."""

import asyncio
import json
from contextlib import suppress

import pytest

from stallwatch import current
from tests.instrument.clients import in_sdk_group
from tests.support import hang, logged, until

pytestmark = [in_sdk_group, pytest.mark.usefixtures("instrumented")]

HANG = None


def response(status, body, headers="content-type: application/json"):
    return f"HTTP/1.1 {status} X\r\n{headers}\r\nconnection: close\r\n\r\n{body}".encode()


def refusal(status=429, retry_after=90):
    return response(status, '{"error": {}}', f"retry-after: {retry_after}")


def asks_for(*tools):
    calls = [
        {"index": i, "id": f"c{i}", "type": "function", "function": {"name": name}}
        for i, name in enumerate(tools)
    ]
    chunk = {"choices": [{"index": 0, "delta": {"content": "hm", "tool_calls": calls}}]}
    body = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    return response(200, body, "content-type: text/event-stream")


class Model:
    def __init__(self):
        self.replies, self.is_silent, self.client = [], False, None

    async def serve(self, reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        if (reply := self.replies.pop(0)) is HANG:
            self.is_silent = True
        else:
            writer.write(reply)
            writer.write_eof()
        with suppress(OSError):
            await reader.read()
        writer.close()

    async def ask(self, reply):
        import openai

        self.replies.append(reply)
        with suppress(openai.APIStatusError):
            create = self.client.chat.completions.create
            async for _ in await create(model="m", messages=[], stream=True):
                pass

    async def pause(self, wait=hang, *args):
        """The agent tells the test that it is silent from here on."""
        self.is_silent = True
        await wait(*args)


@pytest.fixture
async def model():
    import openai

    model = Model()
    async with await asyncio.start_server(model.serve, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="-", max_retries=0) as model.client:
            yield model


@pytest.fixture
def outcome_of(make, model, clock):
    async def outcome_of(agent, *steps, **settings):
        """Each time that the agent falls silent, the clock moves by the next step."""
        run = make(**{"idle_timeout": 60, "hedge_after": 0} | settings).start(agent)
        for step in (*steps, "1d"):
            await until(lambda: model.is_silent)
            model.is_silent = False
            await clock.advance(step)
        return await run.wait()

    return outcome_of


async def test_the_tools_that_the_model_asked_for_are_named(model, outcome_of, logs):
    async def agent():
        await model.ask(asks_for("build", "@all"))
        await model.pause()

    assert 'asked for: "build", "(at)all".' in (await outcome_of(agent)).message
    assert logged(logs, "timed_out")[0]["requested_tools"] == ["build", "@all"]


async def test_a_tool_is_not_named_once_its_span_has_ended(model, outcome_of):
    async def agent():
        await model.ask(asks_for("build"))
        with current().tool("build"):
            pass
        await model.pause()

    outcome = await outcome_of(agent, quiet_tools="build=1h")
    assert "asked for" not in outcome.message
    assert outcome.elapsed == 60


async def test_quiet_tools_covers_a_tool_that_has_no_span(model, outcome_of):
    async def agent():
        await model.ask(asks_for("build"))
        await model.pause()

    outcome = await outcome_of(agent, quiet_tools="build=1h")
    assert outcome.elapsed == 3600
    assert "quiet_tools" in outcome.message


async def test_the_next_call_ends_a_requested_tool_and_gets_the_whole_idle_limit(
    model, outcome_of, clock
):
    async def agent():
        await model.ask(asks_for("build"))
        await model.pause(clock.sleep, 1000)
        await model.ask(HANG)

    outcome = await outcome_of(agent, 1000, quiet_tools="build=1h")
    assert outcome.elapsed == 1060
    assert "build" not in outcome.message


@pytest.mark.parametrize("status", [429, 503])
async def test_the_idle_limit_and_its_warning_allow_for_retry_after(
    model, outcome_of, events, status
):
    async def agent():
        await model.ask(refusal(status))
        await model.pause()

    outcome = await outcome_of(agent, progress_timeout=0)
    assert outcome.elapsed == 150
    assert f"rate limit (HTTP {status})" in outcome.message
    (warning,) = (event for event in events if event.kind == "idle_warning")
    assert warning.activity.seconds_since_activity == 120


async def test_the_progress_limit_does_not_allow_for_retry_after(model, outcome_of):
    async def agent():
        await model.ask(refusal(retry_after=3600))
        await model.pause()

    outcome = await outcome_of(agent)
    assert outcome.reason == "progress"
    assert outcome.elapsed == 120
    assert "rate limit" in outcome.message


async def test_a_wait_that_the_server_asked_for_is_not_the_longest_silence(
    model, outcome_of, clock
):
    async def agent():
        await model.ask(refusal(retry_after=100))
        await model.pause(clock.sleep, 107)
        await model.ask(asks_for())
        await model.pause(clock.sleep, 1)

    outcome = await outcome_of(agent, 107, progress_timeout=0)
    assert outcome.activity.longest_silence == 7


async def test_the_idle_limit_counts_from_the_last_of_two_quick_deltas(make, clock):
    import httpx2

    async def deltas():
        for _ in range(2):
            await clock.sleep(0.03125)
            yield b'data: {"choices": [{"delta": {"content": "hm"}}]}\n\n'
        await hang()

    async def agent():
        headers = {"content-type": "text/event-stream"}
        transport = httpx2.MockTransport(
            lambda _: httpx2.Response(200, headers=headers, content=deltas())
        )
        async with httpx2.AsyncClient(transport=transport) as client:
            await client.post("http://127.0.0.1/v1/chat/completions")

    run = make(idle_timeout=60).start(agent)
    await clock.advance("1h")
    assert (await run.wait()).elapsed == 60.0625


async def test_an_early_retry_that_hangs_is_an_ordinary_hang(model, outcome_of, clock):
    async def agent():
        await model.ask(refusal(retry_after=3600))
        await model.pause(clock.sleep, 100)
        await model.ask(HANG)

    outcome = await outcome_of(agent, 100, progress_timeout=0)
    assert outcome.elapsed == 160
    assert "rate limit" not in outcome.message


async def test_a_request_of_another_task_does_not_end_the_wait(model, outcome_of):
    async def agent():
        await model.ask(refusal())
        await asyncio.create_task(model.ask(asks_for()))
        await model.pause()

    assert (await outcome_of(agent, progress_timeout=0)).elapsed == 150


async def test_a_rate_limit_is_not_named_after_progress(model, outcome_of, clock):
    async def agent():
        await model.ask(refusal(retry_after=1))
        await model.pause(clock.sleep, 5)
        current().touch("trying something else")
        await model.pause()

    assert "rate limit" not in (await outcome_of(agent, 5)).message


async def test_the_tools_of_replies_that_overlap_all_count(model, outcome_of):
    async def agent():
        model.replies += [asks_for("build"), asks_for("search")]
        create = model.client.chat.completions.create
        for stream in [await create(model="m", messages=[], stream=True) for _ in range(2)]:
            async for _ in stream:
                pass
        await model.pause()

    assert (await outcome_of(agent, quiet_tools="build=1h")).elapsed == 3600

"""With no framework, the steps are read from the requests."""

import asyncio

import pytest

from stallwatch._formats.model.history import History
from stallwatch._formats.model.runaway import RunawayWatch
from tests.formats.model.test_history import chat

STACKS = ["requests", "urllib3", "aiohttp", "httpx2", "httpx2-async", "httpx"]


@pytest.mark.parametrize("kind", STACKS)
async def test_the_steps_in_requests_are_counted(make, instrumented, connect, server, kind):
    http, url = connect(kind), f"{server.url}/v1/chat/completions"

    async def agent():
        for length in (1, 2, 3, 3, 4):
            body = {"messages": [message for n in range(length) for message in chat(str(n))]}
            reply = await http.call(lambda body=body: http.client.request("POST", url, json=body))
            if kind == "aiohttp":
                await reply.read()

    outcome = await make(repeat_limit=9).run(agent)
    assert outcome.ok
    assert outcome.activity.repeats == 2


@pytest.mark.parametrize(
    ("limits", "reason", "told"),
    [
        ({"repeat_limit": 9}, "repetition", ["stalled"]),
        ({"repeat_limit": 9, "observe_only": True}, None, ["would_time_out"]),
        ({}, None, []),
    ],
)
async def test_a_reply_that_repeats_itself_is_cut(
    make, instrumented, connect, events, limits, reason, told
):
    event = b'data: {"choices": [{"delta": {"content": "again and "}}]}\n\n'

    async def serve(reader, writer):
        await reader.readuntil(b"}")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n" + event * 600)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1/chat/completions"
        client = connect("httpx2-async").client

        async def agent():
            await client.post(url, json={})

        assert (await make(**limits).run(agent)).reason == reason
        assert [event.kind for event in events] == ["started", *told, "finished"]


@pytest.mark.parametrize(("limits", "parsed"), [({}, False), ({"repeat_limit": 9}, True)])
async def test_requests_and_deltas_are_parsed_only_for_the_limit(
    make, instrumented, connect, monkeypatch, limits, parsed
):
    read, hear = [], []
    monkeypatch.setattr(History, "new_steps", lambda _, body: read.append(body) or [])
    monkeypatch.setattr(RunawayWatch, "hear", lambda _, event: hear.append(event))
    assert (await make(**limits).run(connect("httpx2").ask, "hello")).ok
    assert (bool(read), bool(hear)) == (parsed, parsed)


@pytest.mark.parametrize(
    ("question", "reason"),
    [("Go on.", "repetition"), ("Is message {n} spam?", None)],
    ids=["a nudge", "a classifier"],
)
@pytest.mark.parametrize("stream", [True, False])
async def test_the_same_reply_to_the_same_question_is_a_repeat(
    make, instrumented, connect, server, question, reason, stream
):
    client, history = connect("httpx2-async").client, []

    async def agent():
        for n in range(8):
            history.append({"role": "user", "content": question.format(n=n)})
            body = {"messages": history, "stream": stream}
            await client.post(f"{server.url}/v1/chat/completions", json=body)

    outcome = await make(repeat_limit=5).run(agent)
    assert outcome.reason == reason
    assert ("same reply again (5 in a row)" in outcome.message) == bool(reason)

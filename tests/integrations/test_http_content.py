"""Which bytes of a response are progress, in the formats that providers send."""

import json

import pytest

from stallwatch import current
from stallwatch.integrations.http import instrument


def data(event, name=None):
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(event)}\n\n"


def chat(**choice):
    return data({"id": "c", "object": "chat.completion.chunk", "choices": [choice]})


def call(**function):
    return chat(delta={"tool_calls": [{"index": 0, "id": "c", "function": function}]})


CONTENT = {
    "text": chat(delta={"content": "a"}),
    "a space": chat(delta={"role": "assistant", "content": " "}),
    "reasoning": chat(delta={"content": None, "reasoning_content": "hm"}),
    "tool arguments": call(arguments='{"'),
    "a completion": chat(text="a"),
    "the word error": chat(delta={"content": 'event: error {"error": 1}'}),
    "anthropic thinking": data({"type": "content_block_delta", "delta": {"thinking": "hm"}}),
    "anthropic tool": data({"type": "content_block_start", "content_block": {"name": "search"}}),
    "anthropic hidden thinking": data({"delta": {"thinking": "", "estimated_tokens": 50}}),
    "responses text": data({"type": "response.output_text.delta", "delta": "a"}),
    "responses search": data({"type": "response.web_search_call.searching"}),
    "gemini": data({"candidates": [{"content": {"parts": [{"text": "a"}]}}]}),
    "unknown json": data({"percent": 3}),
    "unknown text": "data: working\n\n",
    "bare text": "Once upon a time",
    "bare json lines": '{"response": "a"}\n',
    "events with no blank line": chat(delta={"content": "a"})[:-1] * 2,
    "named events with no blank line": data({"percent": 3}, "step")[:-1] * 2,
    "text events with no blank line": "data: Once\ndata: upon\n",
    "after a ping": data({"type": "ping"}, "ping") + "data: working\n\n",
}
EMPTY = {
    "a comment": ": OPENROUTER PROCESSING\n\n",
    "comments with no blank line": ": ping\n: ping\n",
    "a retry field": "retry: 1000\nid: 7\n\n",
    "a named ping": data({"time": 1}, "ping"),
    "a typed ping": data({"type": "keepalive", "sequence_number": 3}),
    "a ping on several lines": 'data: {\ndata: "type": "ping"\ndata: }\n\n',
    "a named ping on several lines": "event: ping\ndata: still\ndata: here\n\n",
    "pings with no blank line": data({"type": "ping"})[:-1] * 3,
    "padding": " \n \n ",
    "a bare ping": "data: ping\n\n",
    "no data": "data:\n\n",
    "an empty object": data({}),
    "a role": chat(delta={"role": "assistant", "content": ""}),
    "an empty delta": chat(delta={}, content_filter_results={"hate": {"severity": "safe"}}),
    "empty tool arguments": call(arguments=""),
    "no choices": data({"id": "c", "choices": []}),
    "anthropic start": data({"type": "message_start", "message": {"id": "m"}}, "message_start"),
    "anthropic empty": data({"delta": {"type": "text_delta", "text": ""}}, "content_block_delta"),
    "responses status": data({"type": "response.in_progress", "response": {"id": "r"}}),
    "responses empty": data({"type": "response.output_text.delta", "delta": "", "item_id": "i"}),
    "an error": data({"error": {"message": "overloaded"}}),
    "an error and an ending": data({"error": "overloaded"}) + chat(finish_reason="stop"),
}


@pytest.fixture
def receive(bench):
    """Gives the activity after a response whose `chunks` came 10 s into a run."""
    import httpx2

    async def receive(chunks, content_type="text/event-stream"):
        async def body():
            await bench.clock.sleep(10)
            for chunk in chunks:
                yield chunk

        def respond(request):
            return httpx2.Response(200, headers={"content-type": content_type}, content=body())

        async def agent():
            async with instrument(httpx2.AsyncClient(transport=httpx2.MockTransport(respond))) as c:
                async with c.stream("GET", bench.server.url) as response:
                    seen = [(chunk, current().snapshot()) async for chunk in response.aiter_raw()]
                assert [chunk for chunk, _ in seen] == chunks
                return seen[-1][1], current().snapshot()

        run = bench.start(agent)
        await bench.clock.advance(10)
        return (await bench.outcome(run)).value

    return receive


async def test_content_is_progress_and_the_rest_is_a_sign_of_life(receive):
    for name, text in (CONTENT | EMPTY).items():
        for newline in ("\n", "\r\n", "\r"):
            body = text.replace("\n", newline).encode()
            for chunks in ([body], [bytes([byte]) for byte in body]):
                during, after = await receive(chunks)
                expected = 0 if name in CONTENT else 10
                case = (name, newline, len(chunks))
                assert during.seconds_since_activity == 0, case
                assert during.seconds_since_progress == expected, case
                assert after.seconds_since_progress == expected, case


async def test_a_stream_that_ends_in_an_error_event_is_a_failed_call(receive):
    error = data({"type": "error", "error": {"type": "overloaded_error"}}, "error")
    _, after = await receive([CONTENT["text"].encode(), error.encode()])
    assert after.last_activity_desc == "API call failed"


async def test_a_stream_that_goes_on_after_an_error_event_is_still_working(receive):
    error = data({"type": "tool_result", "error": "no such file"})
    during, after = await receive([error.encode(), *[CONTENT["text"].encode()] * 3])
    assert (during.seconds_since_progress, after.last_activity_desc) == (0, "API call finished")


async def test_an_event_stream_is_known_under_another_content_type(receive):
    during, _ = await receive([b": ping\n\n"], "text/plain")
    assert during.seconds_since_progress == 10


async def test_json_lines_are_progress(receive):
    during, _ = await receive([b"\n", b'{"response": "a"}\n'], "application/x-ndjson")
    assert during.seconds_since_progress == 0


async def test_a_huge_event_is_progress_before_it_ends(receive):
    during, _ = await receive([b'data: {"image": "', *[b"A" * 65536] * 20])
    assert during.seconds_since_progress == 0


async def test_malformed_events_reach_the_client_untouched(receive):
    events = [b"\xff\xfe", b"[" * 100_000, b'{"choices": [7], "type": []}']
    during, _ = await receive([b"data: %b\n\n" % event for event in events])
    assert during.seconds_since_progress == 0

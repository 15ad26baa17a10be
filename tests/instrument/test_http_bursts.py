"""Pieces of a reply that come just after a delta are read later, and nothing in them is lost."""

import asyncio
import functools
import json
import tracemalloc
from contextlib import suppress

import pytest

from tests.support import hang, until

pytestmark = pytest.mark.usefixtures("instrumented")


def event(**delta):
    return f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n".encode()


WORD, PING = event(content="word"), b": ping\n\n"
TOOL = event(tool_calls=[{"function": {"name": "build"}}])
ERROR = b'data: {"error": {"message": "overloaded"}}\n\n'


class Reply:
    """The test writes it, piece by piece. The agent reads it to its end, and then hangs."""

    def __init__(self):
        self.writer = self.run = None
        self.unread, self.has_ended = 0, False

    async def serve(self, reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n")
        writer.write(b"transfer-encoding: chunked\r\n\r\n")
        self.writer = writer
        with suppress(OSError):
            await reader.read()
        writer.close()

    async def agent(self, kind, client, url):
        def with_requests():
            with client.post(url, stream=True) as response:
                for piece in response.iter_content(None):
                    self.unread -= len(piece)

        if kind == "requests":
            await asyncio.to_thread(with_requests)
        else:
            post = client.post if kind == "aiohttp" else functools.partial(client.stream, "POST")
            async with post(url) as response:
                body = response.content.iter_any() if kind == "aiohttp" else response.aiter_bytes()
                async for piece in body:
                    self.unread -= len(piece)
        self.has_ended = True
        await hang()

    async def send(self, *pieces):
        """Each is read by the agent before the next is sent."""
        for piece in pieces:
            self.unread = len(piece)
            self.writer.write(b"%x\r\n%b\r\n" % (len(piece), piece))
            await until(lambda: not self.unread)

    async def end(self):
        await self.send(b"")
        await until(lambda: self.has_ended)


@pytest.fixture(params=["httpx2-async", "requests", "aiohttp"])
async def reply(request, make, connect):
    reply, client = Reply(), connect(request.param).client
    async with await asyncio.start_server(reply.serve, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1/chat/completions"
        reply.run = make(idle_timeout=60).start(reply.agent, request.param, client, url)
        await until(lambda: reply.writer)
        yield reply
        reply.run.cancel()
        await reply.run.wait()
        reply.writer.close()


async def test_a_tool_that_is_asked_for_among_quick_deltas_is_named(reply, clock):
    await reply.send(WORD, *TOOL.partition(b"me"), WORD)
    await reply.end()
    await clock.advance(60)
    assert 'asked for: "build"' in (await reply.run.wait()).message


async def test_an_error_just_after_a_delta_fails_the_call(reply):
    await reply.send(WORD, ERROR)
    await reply.end()
    assert reply.run.activity.trail == ("API call: failed after 0 s",)


async def test_a_later_ping_gets_no_credit_for_quick_deltas(reply, clock):
    await reply.send(WORD, WORD)
    await clock.advance(10)
    await reply.send(PING)
    assert reply.run.activity.seconds_since_progress == 10


async def test_the_time_of_a_quick_deltas_progress_is_exact(reply, clock):
    for _ in range(8):
        await reply.send(WORD)
        assert reply.run.activity.seconds_since_progress == 0
        await clock.advance(0.25)


async def test_pings_pass_for_progress_for_a_hundredth_of_the_limit_at_most(reply, clock):
    await reply.send(WORD)
    for _ in range(8):
        await clock.advance(0.25)
        await reply.send(PING)
    assert reply.run.activity.seconds_since_progress >= 2 - 60 / 100


async def test_a_delta_that_began_in_a_burst_is_progress_when_it_ends(reply, clock):
    await reply.send(WORD, WORD[:20])
    await clock.advance(10)
    await reply.send(WORD[20:])
    assert reply.run.activity.seconds_since_progress == 0


async def test_a_long_burst_is_not_kept(reply):
    piece = event(content="word" * 25_000)
    tracemalloc.start()
    try:
        await reply.send(*[piece] * 30)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 1_000_000

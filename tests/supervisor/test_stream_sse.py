"""An endpoint that streams server-sent events, under uvicorn."""

import asyncio
import gc
import json
import socket

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route

from tests.support import answer, ending, hang, until

ENDPOINT = """
async def chat(request):
    async def events(text, session):
        async with supervisor.stream(agent, text, session=session) as stream:
            async for delta in stream:
                yield f"data: {json.dumps(delta)}\\n\\n"
        yield f"event: end\\ndata: {json.dumps(stream.outcome.message)}\\n\\n"

    return StreamingResponse(events(**await request.json()), media_type="text/event-stream")
"""


class Gateway:
    def __init__(self, supervisor, listener):
        self.supervisor, self.listener = supervisor, listener
        self.produced, self.closed, self.writers = 0, False, []

    async def agent(self, text):
        try:
            for word in text.split():
                while word == "flood":
                    self.produced += 1
                    yield "x" * 10_000
                yield await hang() if word == "hang" else word
        finally:
            self.closed = True

    async def ask(self, text):
        """Gives the client's two ends, and the run."""
        others = self.supervisor.runs()
        reader, writer = await asyncio.open_connection(*self.listener.getsockname())
        self.writers.append(writer)
        body = json.dumps({"text": text, "session": "chat"})
        head = f"POST / HTTP/1.1\r\nhost: test\r\ncontent-length: {len(body)}\r\n\r\n"
        writer.write((head + body).encode())
        (run,) = await until(lambda: [run for run in self.supervisor.runs() if run not in others])
        return reader, writer, run

    async def held_back(self):
        """Wait until the sockets are full, and so the response is suspended at its `yield`."""
        await until(lambda: self.produced)
        before = None
        while before != self.produced:
            before = self.produced
            await asyncio.sleep(0.1)


@pytest.fixture
async def gateway(make):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        gateway = Gateway(make(idle_timeout=60), listener)
        names = {"json": json, "StreamingResponse": StreamingResponse, "agent": gateway.agent}
        exec(ENDPOINT, names := names | {"supervisor": gateway.supervisor})
        app = Starlette(routes=[Route("/", names["chat"], methods=["POST"])])
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
        serving = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        gc.disable()  # Nothing here may depend on the collector.
        yield gateway
        gc.enable()
        for writer in gateway.writers:
            writer.transport.abort()
        server.should_exit = True
        await serving


async def outcome_of(run):
    return await asyncio.wait_for(run.wait(), 30)


async def test_the_client_gets_the_partial_answer_and_then_the_verdict(gateway, clock):
    reader, _, _ = await gateway.ask("one two hang")
    assert b'data: "one"' in await reader.readuntil(b'data: "two"')
    await clock.advance(60)
    assert b'event: end\ndata: "The agent timed out' in await reader.readuntil(b"\r\n0\r\n\r\n")


@pytest.mark.parametrize("text", ["hang", "one hang", "flood"])
async def test_a_client_that_leaves_stops_the_run_and_frees_the_session(gateway, text, caplog):
    reader, writer, run = await gateway.ask(text)
    await reader.readuntil(b"\r\n\r\n" if text == "hang" else b"data: ")
    if text == "flood":
        await gateway.held_back()
    writer.transport.abort()
    assert ending(await outcome_of(run)) == ("cancelled", "requested")
    assert gateway.closed
    assert (await gateway.supervisor.run(answer, session="chat", if_busy="reject")).ok
    assert caplog.text == ""


async def test_a_client_that_leaves_while_queued_gives_up_its_place(gateway):
    first = gateway.supervisor.start(hang, session="chat")
    _, writer, run = await gateway.ask("one")
    writer.close()
    assert ending(await outcome_of(run)) == ("cancelled", "requested")
    assert gateway.supervisor.runs() == [first]


async def test_a_client_that_stops_reading_is_blamed_and_nothing_piles_up(gateway, clock):
    _, _, run = await gateway.ask("flood")
    await gateway.held_back()
    await clock.advance(60)
    assert ending(await outcome_of(run)) == ("timed_out", "wait")
    assert gateway.produced * 10_000 < 20e6  # Nearly all of it is in the kernel's buffers.

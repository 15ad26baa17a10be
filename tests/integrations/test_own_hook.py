"""The hook that the manual shows, as it stands there, against a real WebSocket server."""

import asyncio
import contextlib
import json
import re

import pytest
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from tests.support import ROOT, ending, until

(HOOK,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/hooks.md").read_text(), re.DOTALL)
exec(HOOK, hook := {})


class Model:
    """Sends what the test tells it to."""

    def __init__(self):
        self.peer, self.url = None, ""

    async def answer(self, peer):
        with contextlib.suppress(ConnectionClosed):
            await peer.recv()
            self.peer = peer
            await peer.wait_closed()

    async def send(self, kind):
        await until(lambda: self.peer)
        await self.peer.send(json.dumps({"type": kind}))


@pytest.fixture
async def model():
    model = Model()
    async with serve(model.answer, "127.0.0.1", 0) as server:
        model.url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield model


def agent(url):
    connection = hook["connect"](url)
    try:
        connection.send("hello")
        return len(list(iter(lambda: json.loads(connection.recv())["type"], "done")))
    finally:
        connection.shutdown()


async def answering(run, model):
    await model.send("delta")
    await until(lambda: run.activity.seconds_since_progress == 0)
    await until(lambda: run.activity.last_activity_desc == "realtime is answering")


def test_it_is_short():
    assert len(HOOK.splitlines()) < 40


async def test_a_reply_that_outlasts_the_idle_limit_is_heard(make, clock, model):
    run = make(idle_timeout=60).start(agent, model.url)
    for _ in range(5):
        await answering(run, model)
        await clock.advance(40)
    await model.send("done")
    assert (await run.wait()).value == 5


@pytest.mark.parametrize(("limit", "reason"), [("idle", "idle"), ("call_idle", "stalled")])
async def test_a_reply_that_stops_is_cut_and_named(make, clock, model, limit, reason):
    run = make(**{f"{limit}_timeout": 60}, interrupt_grace="1h").start(agent, model.url)
    await answering(run, model)
    await clock.advance(60)
    outcome = await run.wait()
    assert (*ending(outcome), outcome.liveness) == ("timed_out", reason, "exited")
    assert "realtime" in outcome.message


async def test_outside_a_run_it_changes_nothing(model):
    reply = asyncio.create_task(asyncio.to_thread(agent, model.url))
    await model.send("delta")
    await model.send("done")
    assert await reply == 1

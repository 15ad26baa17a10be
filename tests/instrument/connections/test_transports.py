"""Each transport, with its real library: heard, stopped, named, and left with nothing running."""

import asyncio
import functools
import threading

import pytest

from tests.instrument.clients import in_sdk_group
from tests.instrument.connections import peers
from tests.instrument.connections.peers import DELTA, HOST, SECRET, heartbeat, news
from tests.instrument.connections.steps import SOON, in_grpc_group, stream_for_three_limits, tell
from tests.integrations.driving import IDLE, STEP, until
from tests.support import ending

WEBSOCKETS = (
    peers.websockets_sync,
    peers.websockets_sync_fragments,
    peers.websockets_async,
    peers.websockets_async_fragments,
    peers.websockets_legacy,
    peers.aiohttp_websocket,
)
REALTIME = (peers.realtime_sync, peers.realtime_async)
GRPC = (
    peers.grpc_stream,
    peers.grpc_unary,
    peers.grpc_future,
    peers.grpc_upload,
    peers.grpc_aio_stream,
    peers.grpc_aio_unary,
)
SOCKETS = (peers.plain_socket, peers.plain_stream, peers.http_on_socket, peers.http_on_stream)


def cases(kind, clients, marks=(), suffix=""):
    return [pytest.param((kind, c), id=c.__name__ + suffix, marks=marks) for c in clients]


@pytest.fixture(
    params=cases(peers.WebSocketPeer, WEBSOCKETS)
    + cases(peers.WebSocketPeer, REALTIME, in_sdk_group)
    + cases(peers.GrpcPeer, GRPC, in_grpc_group)
    + cases(peers.SocketPeer, SOCKETS)
    + cases("tls", SOCKETS, suffix="_tls")
)
def transport(request, serve, trust):
    kind, client = request.param
    peer = serve(kind)
    return peer, functools.partial(client, peer, trust if kind == "tls" else None)


async def test_a_healthy_stream_of_three_idle_limits_completes(bench, transport):
    peer, agent = transport

    def message(number):
        return DELTA if number > 1 else news(number)

    outcome = await stream_for_three_limits(bench, bench.start(agent), peer, message)
    assert outcome.ok, outcome.error
    assert outcome.value >= 3 * IDLE / STEP


def running():
    """A library's own threads and tasks end a moment after their connection."""
    tasks = {f"task {task.get_coro().__qualname__}" for task in asyncio.all_tasks()}
    return tasks | {f"thread {thread.name}" for thread in threading.enumerate()}


async def test_one_of_only_heartbeats_is_stopped_and_named(bench, transport, blocked):
    peer, agent = transport
    run = bench.start(agent, limits=SOON)
    await bench.reach(run, lambda: peer.questions)
    for number in range(6):
        await tell(bench, run, peer, heartbeat(number), is_progress=False)
        await blocked(run)
    outcome = await bench.outcome(run)
    assert ending(outcome) == ("timed_out", "progress")
    assert outcome.liveness == "exited"
    await until(lambda: not running() & set(outcome.left_running))
    await until(peer.has_left.is_set)
    assert f'"{HOST}"' in outcome.message
    assert SECRET not in outcome.message + str(outcome.activity)

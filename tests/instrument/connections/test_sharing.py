"""Connections that outlast a run, and readers that the run is not waiting for."""

import asyncio
import contextlib
import queue
import threading

import pytest

from stallwatch import Interrupted, Limits, current
from tests.instrument.connections import peers
from tests.instrument.connections.peers import DONE, news
from tests.instrument.connections.steps import in_grpc_group, stream_for_three_limits, tell
from tests.integrations.driving import IDLE, STEP, until
from tests.support import ending, hang


@pytest.fixture
def peer(serve):
    return serve(peers.WebSocketPeer)


@pytest.fixture
def blocking(peer, closing):
    from websockets.sync.client import connect

    connection = closing.enter_context(connect(peer.url, proxy=None))
    connection.send("hello")
    return connection


@pytest.fixture
async def connection(peer, closing):
    from websockets.asyncio.client import connect

    connection = await closing.enter_async_context(connect(peer.url, proxy=None))
    await connection.send("hello")
    return connection


@pytest.fixture(params=["sync", "sync fragments", "async", "aiohttp"])
async def shared(request, peer, closing):
    """A function that reads one message, from a connection that was made outside any run."""
    import aiohttp
    from websockets.asyncio.client import connect as connect_async
    from websockets.sync.client import connect

    if request.param == "aiohttp":
        session = await closing.enter_async_context(aiohttp.ClientSession())
        connection = await closing.enter_async_context(session.ws_connect(peer.url))
        await connection.send_str("hello")
        return connection.receive_str
    if request.param == "async":
        connection = await closing.enter_async_context(connect_async(peer.url, proxy=None))
        await connection.send("hello")
        return connection.recv
    connection = closing.enter_context(connect(peer.url, proxy=None))
    connection.send("hello")
    whole = request.param == "sync"
    return lambda: connection.recv() if whole else "".join(connection.recv_streaming())


async def test_a_stop_leaves_a_shared_websocket_open(bench, peer, shared, blocked):
    await blocked(run := bench.start(shared))
    outcome = await bench.time_out(run, lambda: True)
    assert (*ending(outcome), outcome.liveness) == ("timed_out", "idle", "exited")
    peer.send("for the next chat")
    assert (await bench.run(shared)).value == "for the next chat"


async def test_a_stop_loses_no_part_of_a_message(bench, peer, blocking, blocked):
    rest = queue.SimpleQueue()
    await blocked(run := bench.start(lambda: blocking.recv()))
    peer.send(iter(rest.get, None))
    rest.put("one ")
    await bench.time_out(run, rest.empty)
    rest.put("whole")
    rest.put(None)
    assert (await bench.run(lambda: blocking.recv())).value == "one whole"


async def test_a_timeout_of_the_callers_own_is_as_it_was(bench, blocking):
    outcome = await bench.run(lambda: blocking.recv(0.2))
    assert repr(outcome.error) == "TimeoutError('timed out in 0.2s')"


async def test_a_stop_between_two_messages_ends_the_next_wait(bench, blocking, gate):
    def agent():
        gate.block_here()
        blocking.recv()

    run = bench.start(agent)
    await bench.reach(run, gate.reached.is_set)
    run.cancel()
    gate.open()
    assert (await bench.outcome(run)).liveness == "exited"


async def test_clean_up_may_wait_for_a_message(bench, peer, blocking, blocked):
    last = []

    def agent():
        try:
            blocking.recv()
        except Interrupted:
            peer.send("cancelled")
            last.append(blocking.recv())

    await blocked(run := bench.start(agent))
    run.cancel()
    await bench.outcome(run)
    assert last == ["cancelled"]


async def test_a_frozen_server_does_not_hold_up_the_close(bench, peer, blocked):
    from websockets.sync.client import connect

    def agent():
        with connect(peer.url, proxy=None, close_timeout=600) as connection:
            connection.recv()

    await blocked(run := bench.start(agent))
    await until(lambda: peer.connections)
    with peer.connections[0].protocol_mutex:
        run.cancel()
        assert (await bench.outcome(run)).liveness == "exited"


async def test_a_stalled_tool_is_cut_alone(bench, blocking, blocked):
    def agent():
        with contextlib.suppress(TimeoutError), current().tool("listen"):
            blocking.recv()
        return "went on"

    await blocked(run := bench.start(agent, limits=Limits(tool_idle_timeout=STEP)))
    await bench.clock.advance(STEP)
    assert (await bench.outcome(run)).value == "went on"


async def ignores_traffic(bench, run, peer, seen):
    """Let messages arrive until the idle limit. Gives the outcome."""
    await bench.reach(run, lambda: peer.questions)
    for number in range(3):
        await bench.clock.advance(IDLE / 4)
        peer.send(news(number))
        await until(lambda number=number: news(number) in seen)
    await bench.clock.advance(IDLE / 4)
    outcome = await bench.outcome(run)
    peer.send("after the stop")
    await until(lambda: "after the stop" in seen)
    return outcome


@pytest.mark.parametrize("waits_for", ["something else", "the reader's queue"])
async def test_a_background_task_keeps_no_run_alive(bench, peer, connection, waits_for):
    seen, tasks = [], []

    async def dispatch(replies):
        async for message in connection:
            seen.append(message)

    async def agent():
        tasks.append(asyncio.create_task(dispatch(replies := asyncio.Queue())))
        await (hang() if waits_for == "something else" else replies.get())

    outcome = await ignores_traffic(bench, bench.start(agent), peer, seen)
    assert ending(outcome) == ("timed_out", "idle")
    assert (peers.HOST in outcome.message) == (waits_for == "the reader's queue")
    tasks[0].cancel()


async def test_nor_does_a_thread_and_the_stop_spares_it(bench, peer, blocking):
    seen = []

    def dispatch(replies):
        replies.put("the first reply")
        for message in blocking:
            seen.append(message)

    def agent():
        replies = queue.Queue()
        threading.Thread(target=dispatch, args=(replies,), daemon=True).start()
        seen.append(replies.get())
        current().sleep_blocking(600)

    run = bench.start(agent)
    await bench.reach(run, lambda: seen)
    await bench.clock.advance(0.5)
    peer.send("settling")
    await until(lambda: "settling" in seen)
    await bench.clock.advance(0.5)
    outcome = await ignores_traffic(bench, run, peer, seen)
    assert (*ending(outcome), outcome.liveness) == ("timed_out", "idle", "exited")


async def test_nor_does_a_reader_of_events_on_a_plain_stream(bench, serve):
    peer, seen, tasks = serve(peers.SocketPeer), [], []

    async def listen():
        reader, writer = await asyncio.open_connection(*peer.address)
        with contextlib.closing(writer):
            writer.write(peers.GET)
            async for line in reader:
                seen.append(line.decode().removeprefix("data: ").strip())

    async def agent():
        tasks.append(asyncio.create_task(listen()))
        await hang()

    assert ending(await ignores_traffic(bench, bench.start(agent), peer, seen))[1] == "idle"
    tasks[0].cancel()
    await asyncio.wait(tasks)


async def test_a_reader_that_feeds_the_agent_is_heard(bench, peer, connection):
    async def pump(messages):
        async for message in connection:
            messages.put_nowait(message)

    async def agent():
        task = asyncio.create_task(pump(messages := asyncio.Queue()))
        try:
            return await peers.read_all_async(lambda: take(messages))
        finally:
            task.cancel()

    async def take(messages):
        taken.append(await messages.get())
        return taken[-1]

    taken = []
    run = bench.start(agent)
    peer.send("session created")
    await bench.reach(run, lambda: taken)
    assert (await stream_for_three_limits(bench, run, peer, news)).ok


@pytest.mark.parametrize("kind", ["job", "joined thread"])
async def test_a_thread_that_the_agent_waits_for_is_heard_and_freed(
    bench, peer, blocking, blocked, kind
):
    def read():
        with contextlib.suppress(ConnectionAbortedError):
            peers.read_all(blocking.recv)

    def join():
        (thread := threading.Thread(target=read, daemon=True)).start()
        thread.join()

    async def job():
        await asyncio.to_thread(read)

    agent = job if kind == "job" else join
    await blocked(run := bench.start(agent))
    for number in range(3):
        await tell(bench, run, peer, news(number), is_progress=True)
    await blocked(run)
    assert run.state == "running"
    assert (await bench.time_out(run, lambda: True)).liveness == "exited"


async def test_a_worker_that_is_stuck_on_this_turns_item_goes_on(bench, peer, connection, blocked):
    async def work():
        while True:
            reply = await items.get()
            with contextlib.suppress(ConnectionError):
                reply.set_result(await connection.recv())

    async def agent():
        items.put_nowait(reply := asyncio.get_running_loop().create_future())
        return await reply

    items = asyncio.Queue()
    worker = asyncio.create_task(work())
    await blocked(run := bench.start(agent))
    await bench.time_out(run, lambda: True)
    await blocked(run := bench.start(agent))
    peer.send(DONE)
    assert (await bench.outcome(run)).value == DONE
    worker.cancel()


@in_grpc_group
@pytest.mark.parametrize("method", ["Ask", "Stream"])
async def test_a_stop_leaves_a_shared_channel_and_its_other_calls(bench, serve, closing, method):
    import grpc

    peer = serve(peers.GrpcPeer)
    channel = closing.enter_context(grpc.insecure_channel(peer.target))

    def agent():
        if method == "Ask":
            return channel.unary_unary("/t/Ask")(b"hello")
        return next(channel.unary_stream("/t/Stream")(b"hello"))

    stopped, other = bench.start(agent), bench.start(agent)
    await until(lambda: len(peer.questions) == 2)
    stopped.cancel()
    assert (await bench.outcome(stopped)).liveness == "exited"
    await until(peer.has_left.is_set)
    await until(lambda: peer.send("answer") or other.state == "completed")
    assert (await bench.outcome(other)).value == b"answer"

"""Sockets and streams that no other hook covers, and those that one does."""

import asyncio
import contextlib
import itertools
import json
import queue
import socket
import ssl

import pytest

import stallwatch
from stallwatch import Interrupted, Limits, current
from tests.instrument.clients import chat
from tests.instrument.connections import peers
from tests.instrument.connections.steps import SOON, tell
from tests.instrument.services import ServicesHandler
from tests.integrations.driving import ENDED, STEP, until
from tests.integrations.servers import Http2Server, PacedServer
from tests.store.redis_server import RedisServer
from tests.support import ending, run_script

LAST_CHUNK = b"\r\n0\r\n\r\n"


@pytest.fixture
def server():
    with PacedServer(None, ServicesHandler) as server:
        yield server


def request(prompt, path="/v1/chat/completions"):
    body = json.dumps({"model": "m", "stream": True, "messages": chat(prompt)})
    head = f"POST {path} HTTP/1.1\r\nHost: model\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode(), body.encode()


def ask(server, prompt, **options):
    with socket.create_connection(server.server_address) as sock:
        for part in request(prompt, **options):
            sock.sendall(part)
        reply = b""
        while not reply.endswith(LAST_CHUNK) and (data := sock.recv(100)):
            reply += data
        return reply


async def ask_async(server, prompt):
    reader, writer = await asyncio.open_connection(*server.server_address)
    with contextlib.closing(writer):
        writer.writelines(request(prompt))
        return await reader.readuntil(LAST_CHUNK)


either = pytest.mark.parametrize("client", [ask, ask_async])


@either
async def test_a_model_call_on_a_socket_is_one_call(bench, client):
    outcome = await bench.work_slowly(bench.start(client, bench.server, "model:slow"))
    assert b"[DONE]" in outcome.value
    assert outcome.activity.api_call_count == 1
    assert outcome.activity.trail[-1].startswith("API call: done")


@either
async def test_its_pings_are_no_progress(bench, client):
    outcome = await bench.keep_pinging(bench.start(client, bench.server, "model:pings"))
    assert (*ending(outcome), outcome.liveness) == ("timed_out", "progress", "exited")


@either
async def test_it_has_a_step_limit(bench, client):
    run = bench.start(client, bench.server, "model:silent", limits=Limits(first_token_timeout=STEP))
    await bench.reach(run, lambda: bench.server.stalls)
    while run.state not in ENDED:
        await bench.clock.advance(STEP / 8)
        await asyncio.sleep(0.01)
    assert ending(await bench.outcome(run)) == ("timed_out", "stalled")


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/unlisted/messages"])
async def test_a_stopped_agent_asks_no_model_and_still_cleans_up(bench, serve, path):
    peer, saved = serve(peers.SocketPeer), []
    peer.send(peers.DONE)

    def agent():
        with contextlib.suppress(Interrupted):
            ask(bench.server, "model:silent")
        with contextlib.suppress(Interrupted):
            ask(bench.server, "again", path=path)
        saved.append(peers.plain_socket(peer, None))

    await bench.time_out(bench.start(agent))
    assert [each.prompt for each in bench.server.requests] == ["model:silent"]
    assert saved == [0]


async def repeats(bench, step):
    """Have an agent do this every `STEP` seconds. Gives the reason for which it ends."""
    orders, done = queue.SimpleQueue(), []

    def agent():
        for number in iter(orders.get, None):
            done.append(step(number))

    run = bench.start(agent, limits=SOON)
    for number in range(7):
        if run.state not in ENDED and not run.activity.seconds_since_progress >= 180:
            orders.put(number)
            await until(lambda number=number: len(done) > number or run.state in ENDED)
            await bench.clock.advance(STEP)
    orders.put(None)
    return (await bench.outcome(run)).reason


async def test_posts_to_a_chat_are_no_progress(bench, serve):
    peer = serve(peers.SocketPeer)

    def post(number):
        body = b'{"ok": true, "text": "%c"}' % (65 + number)
        peer.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        sock.sendall(b"POST /typing HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}")
        return sock.recv(1000)

    with socket.create_connection(peer.address) as sock:
        sock.sendall(b"hello")
        await until(lambda: peer.questions)
        assert await repeats(bench, post) == "progress"


async def test_a_binary_heartbeat_is_no_progress(bench, serve):
    peer = serve(peers.SocketPeer)
    run = bench.start(peers.plain_socket, peer, None, limits=SOON)
    await bench.reach(run, lambda: peer.questions)
    for _ in range(6):
        await tell(bench, run, peer, b"\x08\x00\x00beat\xce", is_progress=False)
    assert ending(await bench.outcome(run)) == ("timed_out", "progress")


@pytest.fixture(scope="module")
def redis_server(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def database(redis_server):
    with redis_server.client() as client:
        client.flushall()
        client.mset({f"key{number}": f"page {number}" for number in range(50)})
        yield client


in_redis_group = pytest.mark.xdist_group("redis on sockets")
STEPS = {
    "the same answer": (lambda db, _: db.get("key0"), "progress"),
    "the same long answer": (lambda db, _: db.mget(f"key{n}" for n in range(50)), "progress"),
    "still typing": (lambda db, _: db.rpush("outbox", "typing"), "progress"),
    "new answers": (lambda db, number: db.get(f"key{number}"), None),
}


@in_redis_group
@pytest.mark.parametrize("kind", STEPS)
async def test_a_database_is_progress_only_with_new_answers(bench, database, kind):
    step, reason = STEPS[kind]
    assert await repeats(bench, lambda number: step(database, number)) == reason


@in_redis_group
@pytest.mark.parametrize("where", ["agent", "job"])
async def test_a_pool_serves_the_next_chat_after_a_stop(bench, database, where):
    def pop():
        try:
            database.blpop("nothing")
        finally:
            database.set("saved", "yes")

    async def in_a_job():
        await asyncio.to_thread(pop)

    run = bench.start(pop if where == "agent" else in_a_job)
    outcome = await bench.time_out(run, lambda: database.info("clients")["blocked_clients"])
    assert outcome.liveness == "exited"
    assert (await bench.run(database.mget, ["key1", "saved"])).value == [b"page 1", b"yes"]


@in_redis_group
async def test_the_supervisors_own_store_is_not_heard(make, clock, redis_server):
    supervisor = make(store=redis_server.url)

    async def agent():
        await clock.advance(STEP)
        await supervisor.record("another chat")
        return current().snapshot().seconds_since_activity

    assert (await supervisor.run(agent)).value == STEP


@pytest.mark.parametrize("when", ["in the read", "before the read"])
async def test_the_next_user_of_a_cut_socket_gets_no_stale_answer(
    bench, serve, gate, blocked, when
):
    peer = serve(peers.SocketPeer)

    def agent():
        sock.sendall(b"whose?")
        if when == "before the read":
            gate.block_here()
        sock.recv(100)

    with socket.create_connection(peer.address) as sock:
        run = bench.start(agent)
        await until(lambda: peer.questions)
        await (blocked(run) if when == "in the read" else until(gate.reached.is_set))
        run.cancel()
        gate.open()
        assert (await bench.outcome(run)).liveness == "exited"
        with pytest.raises(BrokenPipeError):
            sock.sendall(b"mine?")


@pytest.mark.parametrize("stage", ["handshake", "send"])
async def test_a_thread_is_freed_from_a_server_that_reads_nothing(bench, trust, blocked, stage):
    def agent():
        with socket.create_connection(listener.getsockname()) as sock:
            reached.append(True)
            if stage == "handshake":
                trust.wrap_socket(sock, server_hostname=peers.HOST)
            sock.sendall(bytes(30_000_000))

    reached = []
    with socket.create_server((peers.HOST, 0)) as listener:
        run = bench.start(agent)
        await until(lambda: reached)
        await blocked(run)
        assert (await bench.time_out(run, lambda: True)).liveness == "exited"


async def test_a_stop_leaves_a_shared_stream_open(bench, serve, blocked):
    peer = serve(peers.SocketPeer)
    reader, writer = await asyncio.open_connection(*peer.address)
    with contextlib.closing(writer):
        writer.write(b"hello")
        await blocked(run := bench.start(reader.readline))
        await bench.time_out(run, lambda: True)
        peer.send("next")
        assert (await bench.run(reader.readline)).value == b"next\n"


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_a_stream_can_be_read_after_its_transport_has_closed(loop):
    source = """
        import socket
        instrument()

        async def main():
            ours, theirs = socket.socketpair()
            with theirs:
                theirs.sendall(b"the end")
            reader, writer = await asyncio.open_connection(sock=ours)
            writer.get_extra_info("socket")
            while not reader._eof:
                await asyncio.sleep(0.01)
            writer.close()
            await writer.wait_closed()
            async with Supervisor() as supervisor:
                print((await supervisor.run(reader.read)).value)

        __import__(sys.argv[1]).run(main())
    """
    assert run_script(source, loop) == "b'the end'\n"


async def test_a_pair_of_sockets_is_not_heard(bench):
    def echo(number):
        ours.sendall(b"line %d" % number)
        return theirs.recv(100)

    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert await repeats(bench, echo) == "idle"


async def test_http_2_keeps_its_own_judgement_and_its_socket(bench):
    import httpx

    def agent():
        with client.stream("POST", f"{server.url}/v1/chat/completions", json={}) as response:
            return next(response.iter_bytes())

    with Http2Server() as server, httpx.Client(http1=False, http2=True, timeout=None) as client:
        stopped = bench.start(agent)
        await until(lambda: server.streams)
        other = bench.start(agent)
        await until(lambda: len(server.streams) == 2)
        stopped.cancel()
        for stream in server.streams:
            server.send(stream, b"answer", end=True)
        assert (await bench.outcome(other)).value == b"answer"


def test_undo_restores_the_classes(instrumented):
    def members():
        kinds = (socket.socket, ssl.SSLSocket, asyncio.StreamReader, asyncio.StreamWriter)
        return list(itertools.chain.from_iterable(vars(kind).items() for kind in kinds))

    instrumented()
    before = members()
    undo = stallwatch.instrument()
    assert members() != before
    undo()
    assert members() == before


def test_it_loads_no_library_that_has_a_hook_of_its_own():
    assert run_script('instrument(); print("http.client" in sys.modules)') == "False\n"

"""Servers on loopback that send what a test tells them to, and a client of each library for them.

Every client asks once, and then reads messages until one is `DONE`.
"""

import asyncio
import contextlib
import json
import queue
import socket
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

from tests.integrations.servers import server_context

HOST = "127.0.0.1"
DONE = '{"type": "done"}'
DELTA = '{"type": "response.output_text.delta", "delta": "x"}'
SECRET = "hunter2"


def news(number):
    return json.dumps({"type": "log", "text": f"fetched page {number}"})


def heartbeat(number):
    return json.dumps({"type": "status", "op": 11, "seq": number})


class Peer:
    def __init__(self):
        self._outbox = queue.SimpleQueue()
        self.send = self._outbox.put
        self.questions = []
        self.has_left = threading.Event()
        self._is_closed = False

    def messages(self, is_connected=lambda: True):
        while not self._is_closed and is_connected():
            with contextlib.suppress(queue.Empty):
                yield (message := self._outbox.get(timeout=0.01))
                if message == DONE:
                    return


class WebSocketPeer(Peer):
    def __init__(self):
        from websockets.sync.server import serve

        super().__init__()
        self._server = serve(self._answer, HOST, 0, close_timeout=0.1)
        self.port = self._server.socket.getsockname()[1]
        self.url = f"ws://user:{SECRET}@{HOST}:{self.port}/talk?key={SECRET}"
        self.connections = []
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _answer(self, connection):
        from websockets.exceptions import ConnectionClosed

        self.connections.append(connection)
        with contextlib.suppress(ConnectionClosed):
            self.questions.append(connection.recv())
            for message in self.messages(lambda: connection.close_code is None):
                connection.send(message)
        self.has_left.set()

    def close(self):
        self._is_closed = True
        self._server.shutdown()


class GrpcPeer(Peer):
    def __init__(self):
        import grpc

        super().__init__()
        self._pool = ThreadPoolExecutor(4)
        self._server = grpc.server(self._pool)
        methods = {
            "Stream": grpc.unary_stream_rpc_method_handler(self._stream),
            "Ask": grpc.unary_unary_rpc_method_handler(self._answer),
            "Upload": grpc.stream_unary_rpc_method_handler(self._answer),
            "Echo": grpc.unary_unary_rpc_method_handler(self._echo),
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t", methods)])
        self.target = f"{HOST}:{self._server.add_insecure_port(f'{HOST}:0')}"
        self._server.start()

    def _stream(self, question, context):
        self.questions.append(question)
        context.add_callback(self.has_left.set)
        for message in self.messages(context.is_active):
            yield message if isinstance(message, bytes) else message.encode()

    def _answer(self, question, context):
        return next(self._stream(question, context), b"")

    def _echo(self, question, context):
        self.questions.append(question)
        return question

    def close(self):
        self._is_closed = True
        self._server.stop(0).wait()
        self._pool.shutdown()


class SocketPeer(Peer):
    """It sends each message as a line. If it is asked in HTTP, each is an event of the reply."""

    def __init__(self, authority=None):
        super().__init__()
        self._tls = authority and server_context(authority)
        self._listener = socket.create_server((HOST, 0))
        self.address = self._listener.getsockname()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                threading.Thread(target=self._answer, args=(sock,), daemon=True).start()

    def _answer(self, sock):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(self.has_left.set)
            stack.enter_context(sock).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                sock = stack.enter_context(self._tls.wrap_socket(sock, server_side=True))
            self.questions.append(question := sock.recv(4096))
            if is_http := b"HTTP/1.1" in question:
                sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            for message in self.messages(lambda: _is_connected(sock)):
                if isinstance(message, str):
                    message = (f"data: {message}\n\n" if is_http else f"{message}\n").encode()
                sock.sendall(message)

    def close(self):
        self._is_closed = True
        with self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)


def _is_connected(sock):
    try:
        return bool(socket.socket.recv(sock, 1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except BlockingIOError:
        return True


def _is_done(message):
    return DONE in (message if isinstance(message, str) else message.decode())


def read_all(receive):
    count = 0
    while not _is_done(receive()):
        count += 1
    return count


async def read_all_async(receive):
    count = 0
    while not _is_done(await receive()):
        count += 1
    return count


def websockets_sync(peer, trust):
    from websockets.sync.client import connect

    with connect(peer.url, proxy=None) as connection:
        connection.send("hello")
        return read_all(connection.recv)


def websockets_sync_fragments(peer, trust):
    from websockets.sync.client import connect

    with connect(peer.url, proxy=None) as connection:
        connection.send("hello")
        return read_all(lambda: "".join(connection.recv_streaming()))


async def websockets_async(peer, trust):
    from websockets.asyncio.client import connect

    async with connect(peer.url, proxy=None) as connection:
        await connection.send("hello")
        return await read_all_async(lambda: asyncio.wait_for(connection.recv(), 600))


async def websockets_async_fragments(peer, trust):
    from websockets.asyncio.client import connect

    async def receive():
        return "".join([each async for each in connection.recv_streaming()])

    async with connect(peer.url, proxy=None) as connection:
        await connection.send("hello")
        return await read_all_async(receive)


async def websockets_legacy(peer, trust):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        from websockets.legacy.client import connect

    async with connect(peer.url) as connection:
        await connection.send("hello")
        return await read_all_async(connection.recv)


def realtime_sync(peer, trust):
    import openai

    url = f"ws://{HOST}:{peer.port}"
    with (
        openai.OpenAI(api_key=SECRET, base_url=url, websocket_base_url=url) as client,
        client.realtime.connect(model="m") as connection,
    ):
        connection.response.create()
        return read_all(connection.recv_bytes)


async def realtime_async(peer, trust):
    import openai

    url = f"ws://{HOST}:{peer.port}"
    async with (
        openai.AsyncOpenAI(api_key=SECRET, base_url=url, websocket_base_url=url) as client,
        client.realtime.connect(model="m") as connection,
    ):
        await connection.response.create()
        return await read_all_async(connection.recv_bytes)


async def aiohttp_websocket(peer, trust):
    import aiohttp

    async with aiohttp.ClientSession() as session, session.ws_connect(peer.url) as connection:
        await connection.send_str("hello")
        return await read_all_async(connection.receive_str)


def grpc_stream(peer, trust):
    import grpc

    with grpc.insecure_channel(peer.target) as channel:
        return read_all(channel.unary_stream("/t/Stream")(b"hello").__next__)


def grpc_unary(peer, trust):
    import grpc

    with grpc.insecure_channel(peer.target) as channel:
        return read_all(lambda: channel.unary_unary("/t/Ask")(b"hello"))


def grpc_future(peer, trust):
    import grpc

    with grpc.insecure_channel(peer.target) as channel:
        return read_all(lambda: channel.unary_unary("/t/Ask").future(b"hello").result())


def grpc_upload(peer, trust):
    import grpc

    with grpc.insecure_channel(peer.target) as channel:
        return read_all(lambda: channel.stream_unary("/t/Upload")(iter([b"hello"])))


async def grpc_aio_stream(peer, trust):
    import grpc

    async with grpc.aio.insecure_channel(f"dns:///{peer.target}") as channel:
        return await read_all_async(aiter(channel.unary_stream("/t/Stream")(b"hello")).__anext__)


async def grpc_aio_unary(peer, trust):
    import grpc

    async with grpc.aio.insecure_channel(peer.target) as channel:
        return await read_all_async(lambda: channel.unary_unary("/t/Ask")(b"hello"))


def open_socket(peer, trust=None):
    sock = socket.create_connection(peer.address)
    return trust.wrap_socket(sock, server_hostname=HOST) if trust else sock


def plain_socket(peer, trust, question=b"hello\n"):
    with open_socket(peer, trust) as sock, sock.makefile("rb") as file:
        sock.sendall(question)
        return read_all(file.readline)


async def plain_stream(peer, trust, question=b"hello\n"):
    reader, writer = await asyncio.open_connection(*peer.address, ssl=trust)
    try:
        writer.write(question)
        return await read_all_async(reader.readline)
    finally:
        writer.transport.abort()


GET = f"GET /events?key={SECRET} HTTP/1.1\r\nHost: {HOST}:80\r\n\r\n".encode()


def http_on_socket(peer, trust):
    return plain_socket(peer, trust, GET)


async def http_on_stream(peer, trust):
    return await plain_stream(peer, trust, GET)

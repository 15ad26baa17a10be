"""Sending an httpx2 or httpx request for a run, and hearing its response."""

import asyncio
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from types import ModuleType
from typing import Any

from stallwatch._system.hook_faults import contain_faults
from stallwatch._tracking.steps import Step
from stallwatch._tracking.tracker import Tracker
from stallwatch.integrations._shared import in_run
from stallwatch.integrations.http._exchange import Exchange, open_exchange
from stallwatch.integrations.http._hearing import Hearing
from stallwatch.integrations.http._httpcore import HttpcoreWire

# The method that sends one request and returns at the headers. Not `send`: the openai SDK reads
# and retries differently when that is replaced, and response hooks, which may read, run inside it.
SEND = "_send_single_request"


class Sender:
    """Sends the requests of one library's sync or async clients. It returns what `send` does."""

    def __init__(self, library: ModuleType, *, is_async: bool, all_are_calls: bool) -> None:
        self._library = library
        self._is_async = is_async
        self._all_are_calls = all_are_calls

    def send(self, tracker: Tracker, send: Callable[[], Any], request: Any) -> Any:
        wire = None
        with contain_faults("httpx"):
            method, url, is_call = request.method, request.url, self._all_are_calls
            body = getattr(request, "_content", request.stream)
            if exchange := open_exchange(
                tracker, method, url.path, url.host, is_call=is_call, address=url, body=body
            ):
                wire = HttpcoreWire(self._library, request, exchange, is_async=self._is_async)
        if wire is None or exchange is None:
            return send()
        if self._is_async:
            return self._send_async(send, exchange, wire)
        with exchange.sending(wire):
            response = send()
        _follow(response, exchange, wire, self._library.SyncByteStream)
        return response

    async def _send_async(
        self, send: Callable[[], Any], exchange: Exchange, wire: HttpcoreWire
    ) -> Any:
        with exchange.sending(wire):
            response = await (send() if exchange.step is None else _wait(exchange, send()))
        _follow(response, exchange, wire, self._library.AsyncByteStream)
        return response


class ClientSend:
    """Stands in for the `SEND` method of one client, all of whose requests are API calls."""

    def __init__(self, library: ModuleType, client: object) -> None:
        self._send = getattr(client, SEND)
        is_async = isinstance(client, library.AsyncClient)
        self._sender = Sender(library, is_async=is_async, all_are_calls=True)

    def __call__(self, request: Any) -> Any:
        if (tracker := in_run()) is None:
            return self._send(request)
        return self._sender.send(tracker, functools.partial(self._send, request), request)


async def _wait(exchange: Exchange, awaitable: Awaitable[Any]) -> Any:
    """A cut cancels this wait alone, so it needs no socket: HTTP/2 shares one among requests."""
    step = exchange.step
    assert step is not None
    step.resume()
    step.enter_task()
    try:
        return await awaitable
    except asyncio.CancelledError:
        if not step.leave_task():
            raise
    finally:
        step.leave_task()
    raise exchange.cut_error()


def _follow(response: Any, exchange: Exchange, wire: HttpcoreWire, stream_type: type) -> None:
    with exchange.following():
        is_whole = response.is_closed  # A mock or a cache gave it.
        hearing = exchange.receive(response.status_code, response.headers.get, is_decoded=is_whole)
        if is_whole:
            hearing.hear(getattr(response, "_content", b""))
        if is_whole or response.status_code == 101:  # Or the socket has become a WebSocket's.
            exchange.finish()
            return
        wire.hold_stream(response.extensions.get("network_stream"))
        response.stream = _body_type(stream_type)(response.stream, exchange, hearing)


def _timed(chunks: Iterator[bytes], step: Step) -> Iterator[bytes]:
    """The step's clock runs only while the body is being read."""
    step.resume()
    for chunk in chunks:
        step.pause()
        yield chunk
        step.resume()


class _Timed:
    """Like `_timed`. It is no generator, which would have to be closed."""

    def __init__(self, chunks: AsyncIterator[bytes], exchange: Exchange) -> None:
        self._chunks, self._exchange = chunks, exchange

    def __aiter__(self) -> "_Timed":
        return self

    async def __anext__(self) -> bytes:
        self._exchange.check()
        chunk: bytes = await _wait(self._exchange, anext(self._chunks))
        if (step := self._exchange.step) is not None:
            step.pause()
        return chunk


class _Body:
    """A response's raw stream, passed on unchanged."""

    def __init__(self, stream: Any, exchange: Exchange, hearing: Hearing) -> None:
        self._stream = stream
        self._exchange = exchange
        self._hearing = hearing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)  # `Response.elapsed` is kept on the stream.


class _SyncBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        exchange = self._exchange
        step, hear = exchange.step, self._hearing.hear
        with exchange.guard():
            for chunk in self._stream if step is None else _timed(self._stream, step):
                if exchange.is_cut:
                    break
                hear(chunk)
                yield chunk
            exchange.check()
        exchange.finish()

    def close(self) -> None:
        self._exchange.end()
        self._stream.close()


class _AsyncBody(_Body):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        exchange, chunks = self._exchange, aiter(self._stream)
        hear = self._hearing.hear
        try:
            with exchange.guard():
                async for chunk in chunks if exchange.step is None else _Timed(chunks, exchange):
                    if exchange.is_cut:
                        break
                    hear(chunk)
                    yield chunk
                exchange.check()
            exchange.finish()
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()

    async def aclose(self) -> None:
        self._exchange.end()
        await self._stream.aclose()


@functools.cache
def _body_type(stream_type: type) -> type:
    """httpx2 and httpx each insist on their own base class."""
    body = _AsyncBody if hasattr(stream_type, "aclose") else _SyncBody
    return type(body.__name__, (body, stream_type), {})

"""Sending an httpx2 or httpx request for a run, and hearing its response."""

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from types import ModuleType
from typing import Any

from stallwatch._system.hook_faults import contain_faults
from stallwatch._tracking.tracker import Tracker
from stallwatch.integrations._shared import in_run
from stallwatch.integrations.http._exchange import Exchange, open_exchange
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
            method, path, host = request.method, request.url.path, request.url.host
            if exchange := open_exchange(tracker, method, path, host, is_call=self._all_are_calls):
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
            response = await send()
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


def _follow(response: Any, exchange: Exchange, wire: HttpcoreWire, stream_type: type) -> None:
    with exchange.following():
        is_whole = response.is_closed  # A mock or a cache gave it.
        exchange.receive(response.status_code, response.headers.get, is_decoded=is_whole)
        if is_whole:
            exchange.hear(getattr(response, "_content", b""))
        if is_whole or response.status_code == 101:  # Or the socket has become a WebSocket's.
            exchange.finish()
            return
        wire.hold_stream(response.extensions.get("network_stream"))
        response.stream = _body_type(stream_type)(response.stream, exchange)


class _Body:
    """A response's raw stream, passed on unchanged."""

    def __init__(self, stream: Any, exchange: Exchange) -> None:
        self._stream = stream
        self._exchange = exchange

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)  # `Response.elapsed` is kept on the stream.


class _SyncBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        exchange = self._exchange
        tracker, hear = exchange.tracker, exchange.hear
        with exchange.guard():
            for chunk in self._stream:
                if tracker.interrupted:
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
        tracker, hear = exchange.tracker, exchange.hear
        try:
            with exchange.guard():
                async for chunk in chunks:
                    if tracker.interrupted:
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

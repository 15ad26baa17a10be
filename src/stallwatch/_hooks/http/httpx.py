"""httpx2 and httpx, and so the openai, anthropic, ollama, google-genai and litellm clients."""

import copy
import functools
import sys
import warnings
from asyncio import CancelledError
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing
from types import ModuleType
from typing import Any, TypeVar

from stallwatch._hooks.http.exchange import Exchange, open_exchange
from stallwatch._hooks.http.httpcore import TracedWire
from stallwatch._hooks.http.race import first_reply, first_reply_async
from stallwatch._patching import Patches, contain_faults, in_run

_Client = TypeVar("_Client")

# The method that sends one request and returns at the headers. Not `send`: the openai SDK reads
# and retries differently when that is replaced, and response hooks, which may read, run inside it.
_SEND = "_send_single_request"


def install(module: ModuleType, patches: Patches) -> None:
    def send(wrapped: Any, client: Any, args: Any, kwargs: Any) -> Any:
        # A client that was given to the integration has reported this request already.
        if isinstance(vars(client).get(_SEND), _ClientSend):
            return wrapped(*args, **kwargs)
        return _send(module, client, wrapped, args[0] if args else kwargs.get("request"))

    patches.wrap(module.Client, _SEND, send, only_in_run=True)
    patches.wrap(module.AsyncClient, _SEND, send, only_in_run=True)


def instrument(client: _Client) -> _Client:
    """Report each of `client`'s requests to the run that makes it, and return `client`.

    A request is an API call. Content in its response is progress; pings, comments and empty
    deltas are only signs of life. When the run is interrupted the request is cut off, and it
    and any retry raise `Interrupted`.

    `client` is an openai or anthropic client, or an httpx2 or httpx one, sync or async. It may
    serve many runs at once, and calls outside any run. Instrumenting it again changes nothing.
    """
    http, library = _find_http_client(client)
    send = getattr(http, _SEND, None)
    release = f"{library.__name__} {library.__version__}"
    if send is None:
        raise RuntimeError(
            f"stallwatch cannot instrument {release}, whose clients have no {_SEND}. "
            f"Upgrade stallwatch, or install an earlier {library.__name__}."
        )
    if not hasattr(library.Response, "_get_content_decoder"):
        message = f"With {release}, stallwatch will take compressed pings for progress."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if not isinstance(send, _ClientSend):
        setattr(http, _SEND, _ClientSend(library, http))
    return client


def _find_http_client(client: object) -> tuple[Any, ModuleType]:
    # Whichever library made the client is already imported, so neither is required.
    for candidate in (client, getattr(client, "_client", None)):
        for library in map(sys.modules.get, ("httpx2", "httpx")):
            if library and isinstance(candidate, library.Client | library.AsyncClient):
                return candidate, library
    given = f"the class {client.__name__}" if isinstance(client, type) else type(client).__name__
    raise TypeError(f"instrument() takes an openai, anthropic, httpx2 or httpx client, not {given}")


class _ClientSend:
    """Stands in for the `_SEND` method of one client, all of whose requests are API calls."""

    def __init__(self, library: ModuleType, client: object) -> None:
        self._library, self._client, self._send = library, client, getattr(client, _SEND)

    def __call__(self, request: Any) -> Any:
        if in_run() is None:
            return self._send(request)
        return _send(self._library, self._client, self._send, request, is_call=True)


def _send(
    library: ModuleType,
    client: Any,
    send: Callable[[Any], Any],
    request: Any,
    is_call: bool = False,
) -> Any:
    """Gives what `send` does: a response, or an awaitable of one."""
    first, is_async = None, isinstance(client, library.AsyncClient)
    with contain_faults("httpx"):
        url, body = request.url, getattr(request, "_content", request.stream)
        if exchange := open_exchange(
            request.method, url.path, url.host, is_call=is_call, address=url, body=body
        ):
            wire, first = TracedWire(library, request, exchange, is_async=is_async), exchange
    if first is None:
        return send(request)

    def outgoing(exchange: Exchange) -> tuple[Any, TracedWire]:
        if exchange is first:
            return request, wire
        twin = copy.copy(request)  # As for pickling, that leaves out these two.
        twin.stream, twin.extensions = request.stream, {**request.extensions, "trace": None}
        return twin, TracedWire(library, twin, exchange, is_async=is_async)

    def won(response: Any, exchange: Exchange) -> Any:
        response.request = request
        if exchange.had_rival:  # The other reply may have replaced this one's cookies.
            client.cookies.extract_cookies(response)
        return response

    def attempt(exchange: Exchange) -> Any:
        sent, wire = outgoing(exchange)
        with exchange.sending(wire):
            response = send(sent)
        body = _follow(response, exchange, wire, library.SyncByteStream)
        try:
            while body is not None and exchange.is_held:
                body.hold_more()
            exchange.pass_on()
        except BaseException:
            response.close()
            raise
        return won(response, exchange)

    async def attempt_async(exchange: Exchange) -> Any:
        sent, wire = outgoing(exchange)
        with exchange.sending(wire):
            try:
                response = await send(sent)
            except CancelledError:
                await wire.close_if_unused()
                raise
        body = _follow(response, exchange, wire, library.AsyncByteStream)
        try:
            while body is not None and exchange.is_held:
                await body.hold_more()
            exchange.pass_on()
        except BaseException:
            await response.aclose()
            raise
        return won(response, exchange)

    if is_async:
        return first_reply_async(first, attempt_async, library.Response.aclose)
    return first_reply(first, attempt)


def _follow(response: Any, exchange: Exchange, wire: TracedWire, stream_type: type) -> Any:
    """Gives the body, if that is still to come."""
    with exchange.following():
        is_whole = response.is_closed  # A mock or a cache gave it.
        exchange.receive(response.status_code, response.headers.get, is_decoded=is_whole)
        if is_whole:
            exchange.hear(getattr(response, "_content", b""))
        if is_whole or response.status_code == 101:  # Or the socket has become a WebSocket's.
            exchange.finish()
        else:
            wire.hold_stream(response.extensions.get("network_stream"))
            response.stream = _body_type(stream_type)(response.stream, exchange)
            return response.stream
    return None


class _Body:
    """A response's raw stream, passed on unchanged. An error is raised where it came."""

    def __init__(self, stream: Any, exchange: Exchange) -> None:
        self._stream, self._exchange = stream, exchange
        self._held: deque[bytes] = deque()
        self._error: Exception | None = None
        self._rest: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)  # `Response.elapsed` is kept on the stream.

    def _take_held(self) -> Iterator[bytes]:
        while self._held:
            if chunk := self._held.popleft():
                yield chunk
        if (error := self._error) is not None:
            self._error = None
            raise error


class _SyncBody(_Body):
    def hold_more(self) -> None:
        self._rest = self._rest or _chunks(self._stream, self._exchange)
        try:
            self._held.append(next(self._rest, b""))
        except Exception as error:
            self._error = error

    def __iter__(self) -> Iterator[bytes]:
        yield from self._take_held()
        yield from self._rest or _chunks(self._stream, self._exchange)

    def close(self) -> None:
        self._exchange.end()
        self._stream.close()


class _AsyncBody(_Body):
    async def hold_more(self) -> None:
        self._rest = self._rest or _chunks_async(self._stream, self._exchange)
        try:
            self._held.append(await anext(self._rest, b""))
        except Exception as error:
            self._error = error

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._rest = self._rest or _chunks_async(self._stream, self._exchange)
        async with aclosing(self._rest):
            for chunk in self._take_held():
                yield chunk
            async for chunk in self._rest:
                yield chunk

    async def aclose(self) -> None:
        self._exchange.end()
        if self._rest is not None and not self._rest.ag_running:
            await self._rest.aclose()
        await self._stream.aclose()


def _chunks(stream: Any, exchange: Exchange) -> Iterator[bytes]:
    chunks = iter(stream)
    with exchange.guard():
        for chunk in _Timed(chunks, exchange) if exchange.is_timed else chunks:
            if exchange.is_cut:
                break
            exchange.hear(chunk)
            yield chunk
        exchange.check()
    exchange.finish()


async def _chunks_async(stream: Any, exchange: Exchange) -> AsyncIterator[bytes]:
    chunks = aiter(stream)
    try:
        with exchange.guard():
            async for chunk in _Timed(chunks, exchange) if exchange.is_timed else chunks:
                if exchange.is_cut:
                    break
                exchange.hear(chunk)
                yield chunk
            exchange.check()
        exchange.finish()
    finally:
        if isinstance(chunks, AsyncGenerator):
            await chunks.aclose()


class _Timed:
    """Chunks whose step limit runs only while one is being waited for."""

    def __init__(self, chunks: Any, exchange: Exchange) -> None:
        self._chunks, self._exchange = chunks, exchange

    def __iter__(self) -> Any:
        return self

    __aiter__ = __iter__

    def __next__(self) -> Any:
        with self._exchange.reading():
            return next(self._chunks)

    async def __anext__(self) -> Any:
        with self._exchange.reading():
            return await anext(self._chunks)


@functools.cache
def _body_type(stream_type: type) -> type:
    """httpx2 and httpx each insist on their own base class."""
    body = _AsyncBody if hasattr(stream_type, "aclose") else _SyncBody
    return type(body.__name__, (body, stream_type), {})

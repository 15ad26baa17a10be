"""aiohttp's client, and so litellm's and google-genai's async ones."""

import asyncio
import copy
import functools
import itertools
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from stallwatch._core.errors import Interrupted
from stallwatch._hooks.frameworks import STREAMING
from stallwatch._hooks.http.exchange import MOST_HELD, Decoder, Exchange, open_exchange
from stallwatch._hooks.http.race import first_reply_async
from stallwatch._patching import Patches, contain_faults, in_run

_HIGH_MARKS = ("_high_water", "_high_water_chunks")
_connecting: ContextVar["_Wire | None"] = ContextVar("stallwatch.aiohttp", default=None)


def install(module: ModuleType, patches: Patches) -> None:
    request = functools.partial(_send, module)
    patches.wrap(module.ClientSession, "_request", request, only_in_run=True)
    patches.wrap(module.BaseConnector, "connect", _connect, only_in_run=True)
    patches.wrap(module.connector.Connection, "close", _close, only_in_run=True)


async def _connect(wrapped: Any, connector: Any, args: Any, kwargs: Any) -> Any:
    connection = await wrapped(*args, **kwargs)
    if (wire := _connecting.get()) is not None:
        wire.transport = getattr(connection, "transport", None)
    return connection


def _close(wrapped: Any, connection: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Before the headers, a cut cancels the wait, and only here is the connection to be seen."""
    with contain_faults("aiohttp"):
        loop = asyncio._get_running_loop()
        if loop and (task := asyncio.current_task()) and task.cancelling() and in_run():
            _abort_once_closed(loop, connection.transport)
    return wrapped(*args, **kwargs)


def _abort_once_closed(
    loop: asyncio.AbstractEventLoop, transport: asyncio.Transport | None
) -> None:
    """A transport that is only closed waits 30 s for a frozen server to end TLS.

    One that goes back to the pool instead is left alone.
    """

    def abort() -> None:
        with suppress(AttributeError):  # As from a TLS transport that has been closed twice.
            if transport is not None and transport.is_closing():
                transport.abort()

    if not loop.is_closed():
        loop.call_soon(abort)


async def _send(
    library: ModuleType, wrapped: Any, session: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    exchange, again = None, kwargs
    with contain_faults("aiohttp"):
        body = kwargs.get("json") or kwargs.get("data")
        body = getattr(body, "_value", body)  # That of a `Payload`.
        method, url = _target(session, *args, **kwargs)
        path, host = (url.path, url.raw_host or "") if url is not None else ("", "")
        exchange = open_exchange(method, path, host, address=(url, kwargs.get("params")), body=body)
        if exchange and exchange.is_safe_to_repeat:
            again = _copy(kwargs)  # The caller's history may grow before it is sent once more.
    if exchange is None:
        return await wrapped(*args, **kwargs)
    first, began = exchange, time.monotonic()

    async def attempt(exchange: Exchange) -> Any:
        wire = _Wire(library, exchange)
        options = kwargs if exchange is first else _for_rest_of_time(session, again, began)
        response = await wire.send(functools.partial(wrapped, *args, **options))
        try:
            with exchange.following():
                is_decoded = kwargs.get("auto_decompress")
                wire.follow(response, session.auto_decompress if is_decoded is None else is_decoded)
            await wire.hold(response.content)
            exchange.pass_on()
            if exchange.had_rival:  # The other reply may have replaced this one's cookies.
                session.cookie_jar.update_cookies(response.cookies, response.url)
        except BaseException as error:
            exchange.end(error)
            response.close()
            raise
        return response

    return await first_reply_async(first, attempt, _close_response)


def _copy(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    return list(map(_copy, value)) if type(value) is list else value


async def _close_response(response: Any) -> None:
    response.close()


def _for_rest_of_time(session: Any, options: dict[str, Any], began: float) -> dict[str, Any]:
    """The caller's total timeout counts from the first request."""
    timeout, spent = options.get("timeout", session.timeout), time.monotonic() - began
    if isinstance(timeout, int | float) and timeout > 0:
        return {**options, "timeout": max(timeout - spent, 0.001)}
    timeout = timeout if timeout is None or hasattr(timeout, "total") else session.timeout
    if timeout is None or not timeout.total:
        return options
    timeout = copy.copy(timeout)
    object.__setattr__(timeout, "total", max(timeout.total - spent, 0.001))
    return {**options, "timeout": timeout}


def _target(session: Any, method: str, str_or_url: Any, **_: object) -> tuple[str, Any]:
    try:
        return method, session._build_url(str_or_url)
    except (ValueError, TypeError):  # A bad URL is for aiohttp to report.
        return method, None


class _Wire:
    is_async = True

    def __init__(self, library: ModuleType, exchange: Exchange) -> None:
        self._library = library
        self._exchange = exchange
        self._loop = asyncio.get_running_loop()
        self._response: Any = None
        self.transport: asyncio.Transport | None = None
        self.waiting: asyncio.Timeout | None = None
        """Around the wait for the headers, so that a cut ends connecting too."""

    async def send(self, request: Callable[[], Awaitable[Any]]) -> Any:
        exchange, token = self._exchange, _connecting.set(self)
        with exchange.sending(self):
            try:
                async with asyncio.timeout(None) as self.waiting:
                    return await request()
            except self._library.ClientResponseError as error:  # As from `raise_for_status=True`.
                with exchange.following():
                    exchange.receive(error.status, (error.headers or {}).get)
                raise
            finally:
                self.waiting = None
                with suppress(ValueError):  # The collector closes a coroutine in another context.
                    _connecting.reset(token)

    async def hold(self, content: Any) -> None:
        """What comes stays in aiohttp's own buffer, and it raises an error again for the reader."""
        if not self._exchange.is_held:
            return
        # At these marks aiohttp stops reading, until the caller has taken some.
        marks = {name: mark for name in _HIGH_MARKS if (mark := getattr(content, name, None))}
        try:
            with suppress(Exception):
                for name in marks:
                    setattr(content, name, MOST_HELD)
                if content._protocol._reading_paused:
                    content._protocol.resume_reading()
                while self._exchange.is_held:
                    content._buffer.hear_ahead()
                    if self._exchange.is_held:
                        await content._wait("read")
        finally:
            for name, mark in marks.items():
                setattr(content, name, mark)

    def socket(self) -> Any:
        return self.transport and self.transport.get_extra_info("socket")

    def cut(self) -> None:
        self._loop.call_soon(self._close)  # A runaway is cut from inside one of aiohttp's reads.

    def _close(self) -> None:
        if self.waiting is not None and not self.waiting.expired():
            self.waiting.reschedule(self._loop.time())
        if (response := self._response) is None or response.content.is_eof():
            return
        try:
            self._exchange.check()
        except (Exception, Interrupted) as error:
            response.content.set_exception(error)
            self._exchange.end(error)
            response.close()

    def release(self) -> None:
        self._response = self.transport = None

    def broken(self, text: str) -> Exception:
        error: Exception = self._library.ClientConnectionError(text)
        return error

    def timed_out(self, text: str) -> Exception:
        library = self._library  # Before 3.10, aiohttp has only the wider class.
        error: Exception = getattr(library, "SocketTimeoutError", library.ServerTimeoutError)(text)
        return error

    def decoder(self, encoding: str) -> Decoder | None:
        name = {"gzip": "ZLib", "deflate": "ZLib", "br": "Brotli", "zstd": "ZSTD"}.get(encoding)
        try:
            kind = getattr(self._library.compression_utils, f"{name}Decompressor")
            decode: Decoder = (kind(encoding) if name == "ZLib" else kind()).decompress_sync
        except (AttributeError, RuntimeError):  # It is unknown, or needs a missing package.
            return None
        return decode

    def follow(self, response: Any, is_decoded: bool) -> None:
        exchange, content = self._exchange, response.content
        exchange.receive(response.status, response.headers.get, is_decoded=is_decoded)
        if response.status == 101 or not hasattr(content, "_buffer"):  # A WebSocket, or no body.
            exchange.finish()
            return
        buffer = content._buffer = _Buffer(content._buffer, exchange)
        if exchange.is_timed:
            content._timer = _Timer(content._timer, exchange)

        transport = response.connection and response.connection.transport

        def connection_released() -> None:
            if exchange.is_cut:
                _abort_once_closed(self._loop, transport)
            error = content.exception()
            if content.is_eof():
                buffer.hear_the_rest()
                exchange.finish()
            elif type(error) is self._library.ClientConnectionError:
                # aiohttp sets this very class when the reader has had enough, which is no failure.
                buffer.hear_the_rest()
                exchange.end()
            else:
                exchange.end(error)

        if response.connection is None:
            connection_released()
            return
        response.connection.add_callback(connection_released)
        self._response = response
        if exchange.is_cut:  # The cut may have come just as the headers did.
            self._close()


class _Timer:
    """aiohttp waits for more of a body inside its timer, and nowhere else."""

    def __init__(self, timer: Any, exchange: Exchange) -> None:
        self._timer, self._exchange = timer, exchange

    def __getattr__(self, name: str) -> Any:
        return getattr(self._timer, name)

    def __enter__(self) -> None:
        with ExitStack() as entered:
            entered.enter_context(self._exchange.guard(is_fatal=False))  # The reader may try again.
            entered.enter_context(self._exchange.reading())
            entered.enter_context(self._timer)
            self._entered = entered.pop_all()

    def __exit__(self, *details: Any) -> Any:
        return self._entered.__exit__(*details)


class _Buffer(deque[bytes]):
    """The pieces of a body that have arrived. Every way of reading takes them from the left."""

    def __init__(self, pieces: deque[bytes], exchange: Exchange) -> None:
        super().__init__(pieces)
        self._exchange, self._rest_is_progress = exchange, False
        self._heard = 0  # So many of the first pieces have been heard already.

    def popleft(self) -> bytes:
        piece = super().popleft()
        was_heard, self._heard = self._heard > 0, max(self._heard - 1, 0)
        if not (self._exchange.ended or was_heard):
            self._exchange.hear(piece)
        elif self._rest_is_progress:
            self._exchange.span.touch(STREAMING)
        return piece

    def hear_ahead(self) -> None:
        if ahead := self._unheard():
            self._exchange.hear(ahead)

    def _unheard(self) -> bytes:
        newest_first = list(itertools.islice(reversed(self), len(self) - self._heard))
        self._heard = len(self)
        return b"".join(reversed(newest_first))

    def hear_the_rest(self) -> None:
        """No more will arrive. An agent that is still reading its content is still working."""
        if len(self) > self._heard and not self._exchange.ended:
            self._rest_is_progress = self._exchange.judge(self._unheard())

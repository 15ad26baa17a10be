"""One request and its response, as a span of the run that made it."""

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from stallwatch import Tracker
from stallwatch.integrations._shared import WAITING, CallFailed, Ledger, leave, report_delta
from stallwatch.integrations.http._content import Reader
from stallwatch.integrations.http._sockets import Line


class Exchange:
    """Lasts from before the request is sent until its response is closed or fails."""

    def __init__(self, tracker: Tracker, line: Line) -> None:
        tracker.checkpoint()
        self._tracker = tracker
        self._line = line
        self._reader: Reader | None = None
        self._ended = False
        ledger = Ledger.find(tracker)
        self._carried = ledger.carry() if ledger else None
        if self._carried is None:
            self._span = tracker.api_call()
            self._span.__enter__()
        else:
            tracker.keepalive(WAITING)
        self._unregister = tracker.on_interrupt(line.cut)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Around I/O: end the exchange if it fails."""
        try:
            yield
        except GeneratorExit:  # the reader has had enough, which is no failure
            raise
        except BaseException as error:
            self.end(error)
            if isinstance(error, Exception):
                # An SDK would take the cut for a network error, and retry.
                self._tracker.checkpoint()
            raise

    def follow(self, response: Any, stream_type: type) -> None:
        """The headers are in: report the body as it is read."""
        self._reader = Reader(response)
        self._tracker.keepalive(WAITING)
        if response.is_closed:  # a mock or a cache gave it whole
            self._reader.finish()
            self.end()
            return
        if "network_stream" in response.extensions:
            self._line.hold(response.extensions["network_stream"])
        response.stream = _body_type(stream_type)(response.stream, self)

    def receive(self, chunk: bytes) -> None:
        assert self._reader is not None
        report_delta(self._tracker, self._reader.feed(chunk))

    def exhaust(self) -> None:
        assert self._reader is not None
        self._tracker.checkpoint()  # a cut can look like the end of the body
        self._reader.finish()

    def end(self, error: BaseException | None = None) -> None:
        if self._ended:
            return
        self._ended = True
        self._line.release()
        self._unregister()
        if error is None and not (self._reader and self._reader.succeeded):
            error = CallFailed()
        if self._carried is None:
            leave(self._span, error)
        else:
            self._carried.release()
            self._tracker.keepalive(WAITING if error is None else "API call failed")


class _Body:
    """A response's raw stream, passed on unchanged."""

    def __init__(self, stream: Any, exchange: Exchange) -> None:
        self._stream = stream
        self._exchange = exchange

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)  # `Response.elapsed` is kept on the stream


class _SyncBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        exchange = self._exchange
        with exchange.guard():
            for chunk in self._stream:
                exchange.receive(chunk)
                yield chunk
            exchange.exhaust()

    def close(self) -> None:
        self._exchange.end()
        self._stream.close()


class _AsyncBody(_Body):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        exchange = self._exchange
        chunks = aiter(self._stream)
        try:
            with exchange.guard():
                async for chunk in chunks:
                    exchange.receive(chunk)
                    yield chunk
                exchange.exhaust()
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

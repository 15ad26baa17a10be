"""One request and its response, as a span of the run that made it."""

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from stallwatch._tracking.tracker import Tracker
from stallwatch.integrations._shared import WAITING, CallFailed, OpenSpans, leave, report_delta
from stallwatch.integrations.http._content import ContentReader
from stallwatch.integrations.http._sockets import SocketHold


class Exchange:
    """Lasts from before the request is sent until its response is closed or fails."""

    def __init__(self, tracker: Tracker, hold: SocketHold) -> None:
        self.tracker = tracker
        self._hold = hold
        self._reader: ContentReader | None = None
        self._ended = False

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Begin, around the wait for the headers.

        The span belongs to the frame of the `with` block. While that frame runs, a timeout's
        stack shows it, even in a thread that the agent started.
        """
        tracker = self.tracker
        tracker.checkpoint()
        spans = OpenSpans.find(tracker)
        self._carried = spans.carry() if spans else None
        if self._carried is None:
            self._span = tracker.api_call()
            self._span.__enter__()
        else:
            tracker.keepalive(WAITING)
        self._unregister = tracker.on_interrupt(self._hold.cut)
        with self.guard():
            yield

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
                self.tracker.checkpoint()
            raise

    def follow(self, response: Any, stream_type: type) -> None:
        """The headers are in: report the body as it is read."""
        reader = self._reader = ContentReader(response)
        self.tracker.keepalive(WAITING)
        if response.is_closed:  # a mock or a cache gave it whole
            reader.finish()
            self.end()
            return
        if "network_stream" in response.extensions:
            self._hold.hold(response.extensions["network_stream"])
        response.stream = _body_type(stream_type)(response.stream, self, reader)

    def end(self, error: BaseException | None = None) -> None:
        if self._ended:
            return
        self._ended = True
        self._hold.release()
        self._unregister()
        if error is None and not (self._reader and self._reader.succeeded):
            error = CallFailed()
        if self._carried is None:
            leave(self._span, error)
        else:
            self._carried.release()
            self.tracker.keepalive(WAITING if error is None else "API call failed")


class _Body:
    """A response's raw stream, passed on unchanged."""

    def __init__(self, stream: Any, exchange: Exchange, reader: ContentReader) -> None:
        self._stream = stream
        self._exchange = exchange
        self._reader = reader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)  # `Response.elapsed` is kept on the stream

    def _exhaust(self) -> None:
        self._exchange.tracker.checkpoint()  # a cut can look like the end of the body
        self._reader.finish()


class _SyncBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        tracker, feed = self._exchange.tracker, self._reader.feed
        with self._exchange.guard():
            for chunk in self._stream:
                report_delta(tracker, feed(chunk))
                yield chunk
            self._exhaust()

    def close(self) -> None:
        self._exchange.end()
        self._stream.close()


class _AsyncBody(_Body):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        tracker, feed = self._exchange.tracker, self._reader.feed
        chunks = aiter(self._stream)
        try:
            with self._exchange.guard():
                async for chunk in chunks:
                    report_delta(tracker, feed(chunk))
                    yield chunk
                self._exhaust()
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

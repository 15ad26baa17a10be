"""The connection under one request of httpx2 or httpx, and their errors for cutting it."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from stallwatch._hooks.http.exchange import Decoder, Exchange
from stallwatch._hooks.http.sockets import SocketHold
from stallwatch._patching import log_hook_fault


class TracedWire(SocketHold):
    """Finds a request's socket through httpcore's `trace` extension, to which it attaches itself.

    A request holds a socket during a TLS handshake, and in HTTP/1 from its first write until its
    response closes. An HTTP/2 socket is shared with other requests, and is never held.
    """

    def __init__(
        self, library: ModuleType, request: Any, exchange: Exchange, *, is_async: bool
    ) -> None:
        super().__init__()
        self._library, self.is_async = library, is_async
        self._request = weakref.ref(request)
        self._exchange: Exchange | None = exchange
        self._newest: Any = None  # The stream that a handshake would run on.
        self._in_http1 = False
        self._connection: Callable[[], Any] = lambda: None
        theirs = request.extensions.get("trace")
        earlier = getattr(theirs, "__self__", None)  # A redirect inherits the extensions.
        self._theirs: Any = earlier._theirs if isinstance(earlier, TracedWire) else theirs
        ours = self._atrace if is_async else self._trace
        request.extensions = {**request.extensions, "trace": ours}

    def broken(self, text: str) -> Exception:
        error: Exception = self._library.ReadError(text)
        return error

    def timed_out(self, text: str) -> Exception:
        error: Exception = self._library.ReadTimeout(text, request=self._request())
        return error

    def decoder(self, encoding: str) -> Decoder | None:
        headers = {"content-encoding": encoding}
        twin = self._library.Response(200, headers=headers, content=iter(()))
        return twin._get_content_decoder().decode if hasattr(twin, "_get_content_decoder") else None

    def release(self) -> None:
        # The request outlives its exchange, and may be sent again outside the run.
        self._exchange, self._in_http1 = None, False
        super().release()

    def hold_stream(self, stream: Any) -> None:
        """Note that the request is using `stream`, unless its response has already closed."""
        if self._in_http1 and stream is not None:
            self.hold(stream.get_extra_info("socket"))

    async def close_if_unused(self) -> None:
        """If its request is cancelled before the first write, it stays in the pool for ever."""
        if "HTTP/1.1, NEW," in repr(connection := self._connection()):
            await connection.aclose()

    def _trace(self, event: str, info: dict[str, Any]) -> None:
        self._note(event, info)
        if self._theirs is not None:
            self._theirs(event, info)

    async def _atrace(self, event: str, info: dict[str, Any]) -> None:
        self._note(event, info)
        if event == "http11.response_closed.failed" and (connection := self._connection()):
            # A cut began its closing, and the task was cancelled in the midst of that. The
            # connection would keep its place in the pool for ever.
            await connection.aclose()
        if self._theirs is not None:
            await self._theirs(event, info)

    def _note(self, event: str, info: dict[str, Any]) -> None:
        if (exchange := self._exchange) is None:
            return
        layer, _, step = event.partition(".")
        try:
            match step:
                case "connect_tcp.complete" | "connect_unix_socket.complete":
                    self._newest = info["return_value"]
                    self._find_connection()
                case "start_tls.started" if self._newest is not None:
                    if (sock := self._newest.get_extra_info("socket")) is not None:
                        self.hold_through_handshake(sock)
                case "start_tls.complete" | "start_tls.failed" | "response_closed.started":
                    self._newest, self._in_http1 = info.get("return_value"), False
                    self.hold(None)
                case "send_request_headers.started" if layer == "http11":
                    self._in_http1 = True
                    self._find_connection()
                    stream = getattr(self._connection(), "_network_stream", None)
                    self.hold_stream(stream or self._newest)
        except Exception as error:
            log_hook_fault("httpcore", error)
        if step == "send_request_headers.started":
            exchange.check()  # It may have waited long for this connection.

    def _find_connection(self) -> None:
        """The one that is calling `trace`.

        The extension shows a connection when it is made, but not which one a later request gets.
        The stack does, whatever transports wrap the pool, and at no cost outside a run.
        """
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name not in ("handle_request", "handle_async_request"):
            frame = frame.f_back
        if frame is not None:
            self._connection = weakref.ref(frame.f_locals["self"])

"""Knowing which socket a request is using, so that it alone can be cut off.

Only `shutdown` frees a thread that is blocked on a socket. httpcore's `trace` extension shows a
connection when it is made, but not which one a later request is given. So every connection's
`write` is wrapped, and tells the request that is sending its headers where they went.

A request holds a socket during a TLS handshake, and in HTTP/1 from its first write until its
response closes. An HTTP/2 socket is shared with other requests, and is never held.
"""

import asyncio
import contextlib
import socket
import threading
from contextvars import ContextVar
from typing import Any

from stallwatch._system.threads import post
from stallwatch._tracking.tracker import Tracker

_sending: ContextVar["SocketHold | None"] = ContextVar("stallwatch_sending", default=None)


class SocketHold:
    """One request's hold on its socket. Creating it attaches it to the request."""

    def __init__(self, request: Any, tracker: Tracker | None, *, is_async: bool) -> None:
        self._tracker = tracker
        self._loop: asyncio.AbstractEventLoop | None = None
        if is_async and tracker is not None:
            with contextlib.suppress(RuntimeError):
                self._loop = asyncio.get_running_loop()
        self._newest: Any = None  # the stream that a handshake would run on
        self._in_http1 = False
        # The request's thread lets go under the lock before the connection returns to the pool,
        # and `cut` works under it, so it cannot reach the connection's next user. Reentrant,
        # because the garbage collector may close the response while the lock is held.
        self._lock = threading.RLock()
        self._socket: Any = None
        self._is_copy = False

        theirs = request.extensions.get("trace")
        earlier = getattr(theirs, "__self__", None)  # a redirect inherits the extensions
        self._theirs: Any = earlier._theirs if isinstance(earlier, SocketHold) else theirs
        ours = self._atrace if is_async else self._trace
        request.extensions = {**request.extensions, "trace": ours}

    def cut(self) -> None:
        """Make the request's reads and writes fail, now. Safe from any thread."""
        if self._loop is None:
            self._shut_down()
        else:
            # A loop closes its sockets when it likes, so only there is the descriptor certain.
            post(self._loop, self._shut_down)

    def hold(self, stream: Any) -> None:
        """Note that the request is using `stream`, unless its response has already closed."""
        if self._in_http1 and (self._socket is None or stream is not self._newest):
            self._newest = stream
            self._replace(stream.get_extra_info("socket"))

    def release(self) -> None:
        self._in_http1 = False
        if self._socket is not None:
            self._replace(None)

    def _replace(self, sock: Any, *, is_copy: bool = False) -> None:
        with self._lock:
            if self._is_copy:
                self._socket.close()
            self._socket, self._is_copy = sock, is_copy
        # An interrupt that came a moment ago found nothing to cut.
        if sock is not None and self._tracker is not None and self._tracker.interrupted:
            self._shut_down()

    def _shut_down(self) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            if isinstance(self._socket, socket.socket):
                # Not the TLS socket's own method, which drops the state that its reader is using.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
            elif self._socket is not None:
                with _copy(self._socket) as copy:  # a loop's stand-in may have no `shutdown`
                    copy.shutdown(socket.SHUT_RDWR)

    def _trace(self, event: str, info: dict[str, Any]) -> None:
        self._note(event, info)
        if self._theirs is not None:
            self._theirs(event, info)

    async def _atrace(self, event: str, info: dict[str, Any]) -> None:
        self._note(event, info)
        if self._theirs is not None:
            await self._theirs(event, info)

    def _note(self, event: str, info: dict[str, Any]) -> None:
        layer, _, step = event.partition(".")
        if step in ("connect_tcp.complete", "connect_unix_socket.complete", "start_tls.complete"):
            self._newest = info["return_value"]
            _watch(self._newest)
        if self._tracker is None:
            return
        match step:
            case "start_tls.started" if self._newest is not None:
                # The handshake takes the descriptor away from the plain socket.
                sock = self._newest.get_extra_info("socket")
                if sock is not None:
                    with contextlib.suppress(OSError):
                        self._replace(_copy(sock), is_copy=True)
            case "send_request_headers.started":
                self._tracker.checkpoint()  # it may have waited long for this connection
                if layer == "http11":
                    self._in_http1 = True
                    _sending.set(self)
            case "send_request_headers.complete" | "send_request_headers.failed":
                _sending.set(None)
            case "start_tls.complete" | "start_tls.failed" | "response_closed.started":
                self.release()


def _copy(sock: Any) -> socket.socket:
    return socket.fromfd(sock.fileno(), sock.family, socket.SOCK_STREAM)


class _Write:
    """Stands in for one connection's `write`, sync or async."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._write = stream.write

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hold = _sending.get()
        if hold is not None:
            hold.hold(self._stream)
        return self._write(*args, **kwargs)


def _watch(stream: Any) -> None:
    with contextlib.suppress(AttributeError):  # a custom backend's stream may not allow it
        if not isinstance(stream.write, _Write):
            stream.write = _Write(stream)


def watch_pool(client: Any) -> None:
    """Watch the connections that `client` made before it was instrumented, if they can be found."""
    mounts = getattr(client, "_mounts", {})
    for transport in (getattr(client, "_transport", None), *mounts.values()):
        for connection in getattr(getattr(transport, "_pool", None), "connections", ()):
            while hasattr(connection, "_connection"):  # a proxy adds a layer
                connection = connection._connection
            _watch(getattr(connection, "_network_stream", None))

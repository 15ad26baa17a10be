"""A request's hold on its socket, so that it alone can be cut off.

Only `shutdown` frees a thread that is blocked on a socket. Closing the socket does not.
"""

import contextlib
import socket
import threading
from typing import Any


class SocketHold:
    def __init__(self) -> None:
        # The request's thread lets go under the lock before the connection returns to the pool,
        # and `cut` works under it, so it cannot reach the connection's next user. Reentrant,
        # because the garbage collector may close the response while the lock is held.
        self._lock = threading.RLock()
        self._socket: Any = None
        self._is_copy = self._is_cut = False

    def hold(self, sock: Any) -> None:
        """Note that the request, and no other, is using `sock`."""
        self._replace(sock, is_copy=False)

    def hold_through_handshake(self, sock: Any) -> None:
        """Like `hold`, for a plain socket whose descriptor a TLS handshake may take away."""
        with contextlib.suppress(OSError):
            copy = _copy(sock)
            # The two share their blocking mode, which a default timeout has just changed.
            copy.settimeout(sock.gettimeout())
            self._replace(copy, is_copy=True)

    def socket(self) -> Any:
        return self._socket

    def release(self) -> None:
        self._replace(None, is_copy=False)

    def cut(self) -> None:
        """Make reads and writes fail, on this socket and any held later.

        An event loop closes its sockets when it likes, so one of those is cut only on its loop.
        """
        self._is_cut = True
        self._shut_down()

    def broken(self, text: str) -> Exception:
        return ConnectionAbortedError(text)

    def timed_out(self, text: str) -> Exception:
        return TimeoutError(text)  # As from a socket.

    def _replace(self, sock: Any, *, is_copy: bool) -> None:
        with self._lock:
            if self._is_copy:
                self._socket.close()
            self._socket, self._is_copy = sock, is_copy
        if self._is_cut:
            self._shut_down()

    def _shut_down(self) -> None:
        with self._lock:
            shut_down(self._socket)


def shut_down(sock: Any) -> None:
    """Make its reads and writes fail, in any thread. It may be None, or closed."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(sock, socket.socket):
            # Not the TLS socket's own method, which drops the state that its reader is using.
            socket.socket.shutdown(sock, socket.SHUT_RDWR)
        elif sock is not None:
            with _copy(sock) as copy:  # A stand-in for a socket may have no `shutdown`.
                copy.shutdown(socket.SHUT_RDWR)


def _copy(sock: Any) -> socket.socket:
    return socket.fromfd(sock.fileno(), getattr(sock, "family", socket.AF_INET), socket.SOCK_STREAM)

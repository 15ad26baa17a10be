"""What goes to and fro on a socket or an asyncio stream that no other hook covers.

HTTP is read as such. In any other protocol, what one read brings is taken for one message.
"""

import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FrameType
from typing import Any

from stallwatch._hooks.connections.own_http import LONGEST_BODY, REQUEST_LINE, OwnHttp
from stallwatch._hooks.connections.waits import Wait, awaiting, blocking, is_handling_an_error
from stallwatch._hooks.http.sockets import shut_down
from stallwatch._tracking.tracker import Tracker

Hear = Callable[[bytes], None]

# A connection on which this code speaks has a hook of its own, or is stallwatch's.
_COVERED = ("http.client", "httpcore", "urllib3", "websockets.", "stallwatch._store")
_LONGEST_MESSAGE = 1 << 12
_ONLY_NUMBERS = re.compile(rb"[\s!-@]+")


def host_of(peer: object, server_name: str | None = None) -> str:
    """Empty for one of a pair of sockets, which is a program's own plumbing."""
    peer = peer[0] if isinstance(peer, tuple) else peer
    name = peer.decode(errors="replace") if isinstance(peer, bytes) else str(peer or "")
    return server_name or name.replace("\0", "@")


class Conversation:
    """That of one connection. It belongs to no run: each send and read has its own caller."""

    def __init__(self, host: str, *, is_async: bool = False) -> None:
        self._host, self._is_async = host, is_async
        self.is_heard = bool(host) and not _caller_is_covered()
        self.offered = 0
        """So many bytes have been seen but not yet sent, and will be offered again."""
        self._http: OwnHttp | None = None
        self._question = b""
        self._is_answered = True
        self._is_clean_up = False

    def is_ours_to_send_on(self) -> bool:
        """A socket may be handed to a library after it has been connected."""
        self.is_heard = self.is_heard and not _caller_is_covered()
        return self.is_heard

    @contextmanager
    def sending(self, tracker: Tracker, sock: Any, data: Any = b"") -> Iterator[None]:
        """Around a send, or connecting. After a stop that is clean-up, and so is its answer."""
        news, self.offered = _bytes_of(data, self.offered), 0
        if REQUEST_LINE.match(news):
            self.close()
            self._http = OwnHttp(self._host, is_async=self._is_async)
        if news:
            self._question, self._is_answered = _shortened(news), False
        with self._wait(tracker, sock, lambda: True, self._question if news else None) as wait:
            self._is_clean_up = wait.span.is_late
            if self._http is not None:
                self._http.send(tracker, wait.span, news)
            yield

    @contextmanager
    def reading(self, tracker: Tracker, sock: Any, *, is_probe: bool = False) -> Iterator[Hear]:
        """Around a read. Gives the function to call with what it brought."""
        if self._http is not None and self._http.is_over:
            self._host, self._http = self._http.host, None
        if (http := self._http) is not None and http.exchange is not None:
            with http.waiting(http.exchange, sock):
                yield http.hear
            return

        def is_clean_up() -> bool:
            return is_probe or self._is_clean_up or is_handling_an_error()

        with self._wait(tracker, sock, is_clean_up, self._question or None) as wait:
            yield partial(self._hear, wait) if http is None else http.hear

    def close(self) -> None:
        http, self._http = self._http, None
        if http is not None and http.exchange is not None:
            http.exchange.end()

    def _wait(
        self, tracker: Tracker, sock: Any, is_clean_up: Callable[[], bool], request: object
    ) -> AbstractContextManager[Wait]:
        """A cut shuts the socket down, so that its next user gets an error and no stale answer."""
        host = self._http.host if self._http else self._host
        free = partial(shut_down, sock)
        if self._is_async:
            return awaiting(tracker, host, on_failure=free)
        return blocking(tracker, host, free, is_clean_up=is_clean_up, request=request)

    def _hear(self, wait: Wait, data: bytes) -> None:
        if data:
            # A count or an id only acknowledges what was sent, so that is judged in its place.
            is_receipt = not self._is_answered and _ONLY_NUMBERS.fullmatch(data)
            self._is_answered = True
            wait.hear(self._question if is_receipt else _shortened(data))


def _caller_is_covered() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_COVERED):
            return True
        frame = frame.f_back
    return False


def _bytes_of(data: Any, skip: int) -> bytes:
    """No view of `data` outlives this, since its owner could not resize it."""
    try:
        with memoryview(data) as view:
            return bytes(view.cast("B")[skip : skip + LONGEST_BODY])
    except (TypeError, ValueError):  # It is for the socket to report.
        return b""


def _shortened(data: bytes) -> bytes:
    if len(data) <= _LONGEST_MESSAGE:
        return data
    return b"%b %d" % (data[:_LONGEST_MESSAGE], zlib.crc32(data))

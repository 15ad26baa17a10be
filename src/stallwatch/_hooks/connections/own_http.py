"""HTTP/1 that a client writes by itself on a socket or a stream.

Its requests are exchanges like those of any HTTP library: a model call is counted, limited and
refused after a stop, and the reply to a post is no progress.
"""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

from stallwatch._formats.chunks import Chunks
from stallwatch._formats.model import read_request
from stallwatch._hooks.http.exchange import Decoder, Exchange, open_exchange
from stallwatch._hooks.http.sockets import SocketHold
from stallwatch._patching import contain_faults
from stallwatch._tracking.span import Span
from stallwatch._tracking.tracker import Tracker

REQUEST_LINE = re.compile(rb"[A-Z]{3,10} \S{1,16384} HTTP/1\.[01]\r\n")
LONGEST_BODY = 1 << 24
"""A request that is longer is taken for an upload, and is not read."""
_LONGEST_HEAD = 1 << 16


class _Message:
    """A request or a reply, whose bytes come in pieces of any size."""

    def __init__(self) -> None:
        self.start: list[str] = []
        """The words of its first line, once its whole head has come."""
        self.headers: dict[str, str] = {}
        self.left: int | None = None
        self._head = bytearray()
        self._chunks: Chunks | None = None

    def take_head(self, data: bytes) -> bytes:
        """Gives what follows the head."""
        searched = max(len(self._head) - 3, 0)
        self._head += data
        if (end := self._head.find(b"\r\n\r\n", searched)) < 0:
            del self._head[_LONGEST_HEAD:-3]
            return b""
        first, *lines = self._head[:end].decode("latin-1").split("\r\n")
        fields = (line.partition(":") for line in lines)
        self.start = first.split(" ")
        self.headers = {name.lower(): value.strip() for name, _, value in fields}
        if "chunked" in self.headers.get("transfer-encoding", "").lower():
            self._chunks = Chunks()
        elif (length := self.headers.get("content-length", "")).isdecimal():
            self.left = int(length[:20])
        rest, self._head = bytes(self._head[end + 4 :]), bytearray()
        return rest

    def take_body(self, data: bytes) -> bytes:
        """Gives it without its framing."""
        if self.left is not None:
            self.left -= len(data)
        return self._chunks.unframe(data) if self._chunks else data

    @property
    def has_length(self) -> bool:
        return self._chunks is not None or self.left is not None

    @property
    def is_whole(self) -> bool:
        return self._chunks.ended if self._chunks else self.left is not None and self.left <= 0


class OwnHttp(SocketHold):
    """One request and its reply. It holds the socket only while someone waits on it."""

    def __init__(self, host: str, *, is_async: bool) -> None:
        super().__init__()
        self.host, self.is_async = host, is_async
        self.exchange: Exchange | None = None
        self.is_over = False
        self._request, self._reply = _Message(), _Message()
        self._path = ""
        self._body: bytearray | None = bytearray()
        """None once the whole request has been seen."""

    def send(self, tracker: Tracker, span: Span, data: bytes) -> None:
        """These bytes are about to be sent, in that span. Raises if they must not be."""
        if self._body is None:
            return
        request, is_model_call, exchange = self._request, False, None
        with contain_faults("sockets"):
            if not request.start:
                data = request.take_head(data)
                is_model_call = bool(request.start) and self._read_head()
            self._body += request.take_body(data)
            has_more = not request.start or (request.has_length and not request.is_whole)
            if not has_more or len(self._body) + _LONGEST_HEAD > LONGEST_BODY:
                is_model_call, exchange = False, self._open(span, is_whole=not has_more)
        if is_model_call:  # Its body is still to come, but the server need not see it begin.
            tracker.checkpoint()
        if exchange is not None:
            with exchange.sending(self):
                self.exchange = exchange

    def _read_head(self) -> bool:
        """Gives whether the head alone shows a model call."""
        method, target, _ = self._request.start
        self._path = unquote(target.partition("?")[0])
        if named := self._request.headers.get("host"):
            self.host = urlsplit(f"//{named}").hostname or self.host
        return read_request(method, self._path, None) is not None

    def _open(self, span: Span, *, is_whole: bool) -> Exchange | None:
        body, self._body = bytes(self._body or b"") if is_whole else self._body, None
        method, target, _ = self._request.start
        if not (span.is_awaited or read_request(method, self._path, body)):
            return None
        return open_exchange(method, self._path, self.host, address=(self.host, target), body=body)

    @contextmanager
    def waiting(self, exchange: Exchange, sock: Any) -> Iterator[None]:
        """Around one read. After an error the client may well read again, as after a timeout."""
        self.hold(sock)
        try:
            with exchange.guard(is_fatal=False), exchange.reading():
                exchange.check()
                yield
                exchange.check()
        except BaseException as error:
            if exchange.is_cut:
                exchange.end(error)
            raise
        finally:
            self.release()

    def hear(self, data: bytes) -> None:
        """Take the next bytes of the reply, or none at the end of the connection. Never raises."""
        reply, exchange = self._reply, self.exchange
        if not data:
            self.end(None if reply.start and not reply.has_length else EOFError())
            return
        with contain_faults("sockets"):
            while data and not reply.start:
                data = reply.take_head(data)
                if reply.start[1:2] in (["100"], ["102"], ["103"]):  # The real head is to come.
                    reply = self._reply = _Message()
                elif reply.start:
                    self._begin_reply()
            if reply.start and (body := reply.take_body(data)) and exchange is not None:
                exchange.hear(body)
            if reply.is_whole:
                self.end()

    def _begin_reply(self) -> None:
        reply, method = self._reply, "".join(self._request.start[:1])
        word = "".join(reply.start[1:2])
        status = int(word[:3]) if word.isdecimal() else 502
        if status in (101, 204, 304) or method in ("HEAD", "CONNECT"):
            reply.left = 0
        if self.exchange is not None:
            self.exchange.receive(status, reply.headers.get)

    def end(self, error: Exception | None = None) -> None:
        self.is_over = True
        if self.exchange is not None and error is None:
            self.exchange.finish()
        elif self.exchange is not None:
            self.exchange.end(error)

    def decoder(self, encoding: str) -> Decoder | None:
        """With what `SocketHold` has, this makes it the exchange's `Wire`."""
        is_zlib = encoding in ("gzip", "deflate")
        return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress if is_zlib else None

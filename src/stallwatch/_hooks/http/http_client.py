"""Hearing the body of an `http.client` response, which is what urllib3 reads from.

It is heard as it comes off the socket. Above that, one `read()` may wait for a whole reply.
"""

import io
from http.client import HTTPResponse
from typing import Any

from stallwatch._hooks.http.exchange import Exchange

_LONGEST_LINE = 1 << 16  # http.client refuses a longer one.


def follow(response: HTTPResponse, exchange: Exchange) -> None:
    """The headers are in: report the body as it is read."""
    exchange.receive(response.status, response.getheader)
    if response.length == 0:
        exchange.finish()
    else:
        response.fp = io.BufferedReader(_Body(response, exchange))


class _Body(io.RawIOBase):
    """The response's file, passed on unchanged.

    `http.client` closes it at the end of the body, before the connection returns to the pool.
    """

    def __init__(self, response: HTTPResponse, exchange: Exchange) -> None:
        self._file, self._exchange = response.fp, exchange
        self._chunks = Chunks() if response.chunked else None
        self._left = response.length  # None if the last chunk or the connection ends the body.
        # botocore and docker look for the socket here.
        self._sock = getattr(getattr(self._file, "raw", None), "_sock", None)

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def readinto(self, buffer: Any) -> int:
        exchange = self._exchange
        with exchange.guard(), exchange.reading():
            data = self._file.read1(len(buffer))
            exchange.check()
        buffer[: len(data)] = data
        if self._left is not None:
            self._left -= len(data)
        if data:
            exchange.hear(self._chunks.unframe(data) if self._chunks else data)
        elif self._left is None and self._chunks is None:
            self._left = 0
        elif not self._is_whole():
            exchange.end(EOFError())
        return len(data)

    def _is_whole(self) -> bool:
        return self._chunks.ended if self._chunks else self._left is not None and self._left <= 0

    def close(self) -> None:
        if self._is_whole():
            self._exchange.finish()
        self._exchange.end()
        super().close()
        self._file.close()


class Chunks:
    """Takes the framing off a chunked body that arrives in pieces of any size."""

    def __init__(self) -> None:
        self.ended = False
        self._line = b""  # The start of a line that gives a chunk's size.
        self._left = 0  # What remains of this chunk, with the line break after it.

    def unframe(self, data: bytes) -> bytes:
        data = self._line + data
        pieces, at, end = [data[: max(self._left - 2, 0)]], self._left, len(data)
        while at < end and not self.ended and (start := data.find(b"\n", at) + 1):
            try:
                size = int(data[at:start].partition(b";")[0], 16)
            except ValueError:  # It is for http.client to report.
                size = 0
            self.ended = size <= 0
            at = start + size
            pieces.append(data[start:at])
            at += 2
        self._line, self._left = data[at : at + _LONGEST_LINE], max(at - end, 0)
        return b"".join(pieces)

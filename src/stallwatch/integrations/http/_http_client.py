"""Hearing the body of an `http.client` response, which is what urllib3 reads from.

It is heard as it comes off the socket. Above that, one `read()` may wait for a whole reply.
"""

import io
import socket
from http.client import HTTPResponse
from typing import Any

from stallwatch.integrations.http._exchange import Exchange
from stallwatch.integrations.http._hearing import Hearing

_LONGEST_LINE = 1 << 16  # http.client refuses a longer one.


def follow(response: HTTPResponse, exchange: Exchange) -> None:
    """The headers are in: report the body as it is read."""
    chunks = Chunks() if response.chunked else None
    unframe = chunks.unframe if chunks else None
    hearing = exchange.receive(response.status, response.getheader, unframe=unframe)
    if response.length == 0:
        exchange.finish()
    else:
        response.fp = io.BufferedReader(_Body(response, exchange, hearing, chunks))


class _Body(io.RawIOBase):
    """The response's file, passed on unchanged.

    `http.client` closes it at the end of the body, before the connection returns to the pool.
    """

    __slots__ = ("_chunks", "_exchange", "_file", "_hearing", "_left", "_receive", "_sock")

    def __init__(
        self, response: HTTPResponse, exchange: Exchange, hearing: Hearing, chunks: "Chunks | None"
    ) -> None:
        self._file = response.fp
        self._exchange, self._hearing, self._chunks = exchange, hearing, chunks
        self._left = response.length  # None if the last chunk or the connection ends the body.
        self._receive: Any = None
        # botocore and docker look for the socket here.
        self._sock = getattr(getattr(self._file, "raw", None), "_sock", None)

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def readinto(self, buffer: Any) -> int:
        exchange, step = self._exchange, self._exchange.step
        if step is not None:
            step.resume()
        try:
            size: int = (self._receive or self._read_file)(buffer)
            if exchange.is_cut:
                raise exchange.cut_error()
        except BaseException as error:
            exchange.fail(error)
            raise
        if step is not None:
            step.pause()
        if self._left is not None:
            self._left -= size
        if size:
            self._hearing.hear(buffer[:size])
        elif self._left is None and self._chunks is None:
            self._left = 0
        elif not self._is_whole():
            exchange.end(EOFError())
        return size

    def _read_file(self, buffer: Any) -> int:
        """What came with the headers is in the file's buffer. After that, the file only costs."""
        data = self._file.read1(len(buffer))
        buffer[: len(data)] = data
        if len(data) < len(buffer) and isinstance(self._sock, socket.socket):
            self._receive = self._sock.recv_into
        return len(data)

    def _is_whole(self) -> bool:
        if self._chunks is None:
            return self._left is not None and self._left <= 0
        self._hearing.catch_up()
        return self._chunks.ended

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
        if not (self._left or self._line or self.ended):
            # From a slow model, a delta arrives by itself, as one whole chunk.
            size_line, _, rest = data.partition(b"\r\n")
            if len(rest) > 2 and size_line == b"%x" % (len(rest) - 2):
                return rest[:-2]
        data, left = self._line + data, self._left
        pieces, size = ([], 0) if self.ended else _plain_chunks(data[left:])
        pieces.insert(0, data[: max(left - 2, 0)])
        at, end = left + size, len(data)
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


def _plain_chunks(data: bytes) -> tuple[list[bytes], int]:
    """The contents of the whole chunks that `data` starts with, and where they end.

    It takes no step of Python for a chunk. It gives none if any has a CRLF or an extension in it.
    """
    *lines, _ = data.split(b"\r\n")
    contents = lines[1::2]
    if not all(contents):  # The chunk that ends the body is empty.
        del contents[contents.index(b"") :]
    sizes, lengths = b"\n".join(lines[: 2 * len(contents) : 2]), tuple(map(len, contents))
    if sizes.lower() + b"\n" != b"%x\n" * len(lengths) % lengths:
        return [], 0
    return contents, len(sizes) + sum(lengths) + 3 * len(lengths) + 1

"""`http.client`, and so urllib. Its responses are also what urllib3 reads from.

A body is heard as it comes off the socket. Above that, one `read()` may wait for a whole reply.
"""

import io
import sys
from http.client import HTTPResponse
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakKeyDictionary

from stallwatch._formats.chunks import Chunks
from stallwatch._hooks.http.exchange import Decoder, Exchange, open_exchange
from stallwatch._hooks.http.sockets import SocketHold
from stallwatch._patching import Patches, contain_faults

# By connection: the method and the URL of the request that is being put, and then the request.
_targets: WeakKeyDictionary[Any, tuple[str, str]] = WeakKeyDictionary()
_requests: WeakKeyDictionary[Any, "Request"] = WeakKeyDictionary()


class Request(SocketHold):
    """The wire of one request on a connection."""

    is_async = False

    def __init__(self, exchange: Exchange, connection: Any) -> None:
        super().__init__()
        self.exchange = exchange
        self.hold(connection.sock)

    def decoder(self, encoding: str) -> Decoder | None:
        return None


def exchange_for(method: str, url: str, host: str, port: int, body: object) -> Exchange | None:
    target = urlsplit(url)  # It names a host only if the connection is to a proxy.
    path, address = unquote(target.path), (host, port, url)
    return open_exchange(method, path, target.hostname or host, address=address, body=body)


def install(module: ModuleType, patches: Patches) -> None:
    connection = module.HTTPConnection
    patches.wrap(connection, "putrequest", _put_request, only_in_run=True)
    patches.wrap(connection, "endheaders", _end_headers, only_in_run=True)
    patches.wrap(connection, "connect", _connect, only_in_run=True)
    patches.wrap(connection, "getresponse", _get_response)
    patches.wrap(connection, "close", _close)


def _put_request(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    with contain_faults("http.client"):
        urllib3s = getattr(sys.modules.get("urllib3.connection"), "HTTPConnection", ())
        if not isinstance(connection, urllib3s):
            _targets[connection] = _target(*args, **kwargs)


def _target(method: str, url: str, *_: object, **__: object) -> tuple[str, str]:
    return method, url


def _end_headers(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> None:
    exchange = None
    with contain_faults("http.client"):
        if target := _targets.pop(connection, None):
            body, host = args[0] if args else kwargs.get("message_body"), connection._tunnel_host
            exchange = exchange_for(*target, host or connection.host, connection.port, body)
    if exchange is None:
        wrapped(*args, **kwargs)
        return
    request = _requests[connection] = Request(exchange, connection)
    with exchange.sending(request):
        wrapped(*args, **kwargs)


def _connect(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    with contain_faults("http.client"):
        if (request := _requests.get(connection)) is not None:
            request.hold_through_handshake(connection.sock)


def _get_response(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    if (request := _requests.pop(connection, None) if _requests else None) is None:
        return wrapped(*args, **kwargs)
    request.hold(connection.sock)
    with request.exchange.guard(), request.exchange.reading():
        response = wrapped(*args, **kwargs)
    follow(response, request.exchange)
    return response


def _close(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> None:
    if _requests and (request := _requests.pop(connection, None)) is not None:
        request.exchange.end(ConnectionAbortedError())
    wrapped(*args, **kwargs)


def follow(response: HTTPResponse, exchange: Exchange) -> None:
    """The headers are in: hold the body if need be, and report it as it is read."""
    try:
        exchange.check()  # A cut can look like the end of the headers.
        with exchange.following():
            exchange.receive(response.status, response.getheader)
            if response.length == 0:
                exchange.finish()
            else:
                response.fp = io.BufferedReader(body := _Body(response, exchange))
                body.hold()
        exchange.pass_on()
    except BaseException as error:
        exchange.end(error)
        response.close()  # It may own the socket, and nobody else has it.
        raise


class _Body(io.RawIOBase):
    """The response's file, passed on unchanged.

    `http.client` closes it at the end of the body, before the connection returns to the pool.
    """

    def __init__(self, response: HTTPResponse, exchange: Exchange) -> None:
        self._file, self._exchange = response.fp, exchange
        self._chunks = Chunks() if response.chunked else None
        self._left = response.length  # None if the last chunk or the connection ends the body.
        self._held = bytearray()
        self._error: Exception | None = None
        # botocore and docker look for the socket here.
        self._sock = getattr(getattr(self._file, "raw", None), "_sock", None)

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def hold(self) -> None:
        try:
            while self._exchange.is_held and not self._is_whole():
                self._held += self._read(io.DEFAULT_BUFFER_SIZE)
        except Exception as error:  # It is raised where it came.
            self._error = error

    def readinto(self, buffer: Any) -> int:
        data: bytes | bytearray
        if data := self._held[: len(buffer)]:
            del self._held[: len(data)]
        elif (error := self._error) is not None:
            self._error = None
            raise error
        else:
            data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _read(self, size: int) -> bytes:
        exchange = self._exchange
        with exchange.guard(), exchange.reading():
            data = self._file.read1(size)
            exchange.check()
        if self._left is not None:
            self._left -= len(data)
        if data:
            exchange.hear(self._chunks.unframe(data) if self._chunks else data)
        elif self._left is None and self._chunks is None:
            self._left = 0
        elif not self._is_whole():
            exchange.end(EOFError())
        return data

    def _is_whole(self) -> bool:
        return self._chunks.ended if self._chunks else self._left is not None and self._left <= 0

    def close(self) -> None:
        if self._is_whole():
            self._exchange.finish()
        self._exchange.end()
        super().close()
        self._file.close()

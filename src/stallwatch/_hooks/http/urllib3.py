"""urllib3 2, and so requests and boto3. Each attempt, retry or redirect is one exchange."""

import functools
import http.client
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from stallwatch._core.errors import Stalled
from stallwatch._hooks.http.exchange import Decoder, Exchange, open_exchange
from stallwatch._hooks.http.http_client import Request, exchange_for, follow
from stallwatch._hooks.http.race import first_reply
from stallwatch._patching import Patches, contain_faults

# The attempt that this thread is in, until its response has been built.
_attempt: ContextVar["_Attempt | None"] = ContextVar("stallwatch.urllib3", default=None)


class _Attempt(Request):
    """urllib3 turns a socket's errors into its own, and so it does with those of a cut."""

    def decoder(self, encoding: str) -> Decoder | None:
        from urllib3.response import HTTPResponse, _get_decoder

        if all(each.strip() in HTTPResponse.CONTENT_DECODERS for each in encoding.split(",")):
            return _get_decoder(encoding).decompress
        return None


def install(module: ModuleType, patches: Patches) -> None:
    if not issubclass(module.connection.HTTPConnection, http.client.HTTPConnection):
        # A fork under the same name may share one socket among many requests.
        raise RuntimeError("stallwatch needs a urllib3 that is built on http.client")
    wrap = functools.partial(patches.wrap, only_in_run=True)
    wrap(module.HTTPConnectionPool, "_make_request", _make_request)
    wrap(module.HTTPSConnectionPool, "_prepare_proxy", _prepare_proxy)
    wrap(module.connection.HTTPConnection, "_new_conn", _new_socket)
    wrap(module.connection.HTTPConnection, "getresponse", _get_response)
    wrap(module.HTTPResponse, "__init__", _build_response)


def _make_request(wrapped: Any, pool: Any, args: Any, kwargs: Any) -> Any:
    first = None
    with contain_faults("urllib3"):
        connection, method, url = args[:3]
        body = args[3] if len(args) > 3 else kwargs.get("body")
        is_tunnel = bool(connection._tunnel_host)
        first = exchange_for(method, url, pool.host, pool.port, body)
    if first is None:
        return _send(None, wrapped, args, kwargs)

    def attempt(exchange: Exchange) -> Any:
        if exchange is first:
            return _send(_Attempt(exchange, connection), wrapped, args, kwargs)
        # If it wins, its connection takes the place of the first one in the pool.
        other, is_kept = pool._new_conn(), False
        try:
            other.timeout = connection.timeout
            if is_tunnel:
                pool._prepare_proxy(other)
            options = {**kwargs, "response_conn": kwargs.get("response_conn") and other}
            response = _send(_Attempt(exchange, other), wrapped, (other, *args[1:]), options)
            is_kept = options["response_conn"] is not None
            return response
        finally:
            if not is_kept:
                other.close()

    try:
        return first_reply(first, attempt)
    finally:
        if first.has_lost:
            connection.close()


def _prepare_proxy(wrapped: Any, pool: Any, args: Any, kwargs: Any) -> Any:
    """Opening a tunnel is a request of its own, before the one that will go through it."""
    attempt = None
    with contain_faults("urllib3"):
        if exchange := open_exchange("CONNECT", ""):
            attempt = _Attempt(exchange, args[0])
    return _send(attempt, wrapped, args, kwargs)


def _send(attempt: _Attempt | None, wrapped: Any, args: Any, kwargs: Any) -> Any:
    token = _attempt.set(attempt)
    try:
        if attempt is None:
            return wrapped(*args, **kwargs)
        with attempt.exchange.sending(attempt):
            response = wrapped(*args, **kwargs)
            if _attempt.get() is attempt:  # No response was built: there is no body to wait for.
                attempt.exchange.end()
            return response
    except TimeoutError as error:
        if not isinstance(error.__cause__, Stalled):
            raise
        # This is outside the part of urllib3 that turns a socket's timeout into its own.
        from urllib3.exceptions import ReadTimeoutError

        raise ReadTimeoutError(wrapped.__self__, "", str(error)) from error.__cause__
    finally:
        _attempt.reset(token)


def _new_socket(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    sock = wrapped(*args, **kwargs)
    if (attempt := _attempt.get()) is not None:
        with contain_faults("urllib3"):
            attempt.hold_through_handshake(sock)
    return sock


def _get_response(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    if (attempt := _attempt.get()) is not None:
        with contain_faults("urllib3"):
            attempt.hold(connection.sock)
    return wrapped(*args, **kwargs)


def _build_response(wrapped: Any, response: Any, args: Any, kwargs: Any) -> Any:
    """Before the constructor, since with `preload_content` that reads the whole body."""
    if (attempt := _attempt.get()) is not None and kwargs.get("original_response") is not None:
        _attempt.set(None)
        follow(kwargs["original_response"], attempt.exchange)
    return wrapped(*args, **kwargs)

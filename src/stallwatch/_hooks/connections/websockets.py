"""The sync, asyncio and legacy clients of `websockets`, and so openai's realtime client.

A stop ends the wait for a message, and leaves the connection open for whoever else uses it.
"""

import functools
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, suppress
from contextvars import ContextVar
from math import inf
from types import ModuleType
from typing import Any

from stallwatch._hooks.connections.waits import awaiting, blocking
from stallwatch._patching import Patches, in_run

_LOOK_EVERY = 0.1
_CLOSE_TIMEOUT = 0.5

# Set while this thread waits for a message. A cut sets the event.
_is_cut: ContextVar[threading.Event | None] = ContextVar("stallwatch.websockets", default=None)


def install(module: ModuleType, patches: Patches) -> None:
    wrap = functools.partial(patches.wrap, only_in_run=True)
    if module.__name__ == "websockets.legacy.client":
        wrap(module.WebSocketClientProtocol, "close", _close)
        wrap(module.WebSocketClientProtocol, "recv", _receive_async)
        return
    wrap(module.ClientConnection, "close", _close)
    if module.__name__ == "websockets.sync.client":
        from websockets.sync.messages import Assembler

        wrap(Assembler, "get_next_frame", _next_frame)
        wrap(module.ClientConnection, "recv", _receive)
        wrap(module.ClientConnection, "recv_streaming", _receive_fragments)
    else:
        wrap(module.ClientConnection, "recv", _receive_async)
        wrap(module.ClientConnection, "recv_streaming", _receive_fragments_async)


def _host(connection: Any) -> str:
    protocol = getattr(connection, "protocol", None)  # The legacy client has none.
    return str(protocol.uri.host if protocol else connection._host or "")


def _close(close: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    """A stopped agent that closes its connection does not wait ten seconds for a frozen server."""
    if (tracker := in_run()) is not None and tracker.interrupted:
        timeout = connection.close_timeout
        connection.close_timeout = min(inf if timeout is None else timeout, _CLOSE_TIMEOUT)
    return close(*args, **kwargs)


async def _receive_async(receive: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    if (tracker := in_run()) is None:
        return await receive(*args, **kwargs)
    with awaiting(tracker, _host(connection)) as wait:
        wait.hear(message := await receive(*args, **kwargs))
        return message


async def _receive_fragments_async(
    receive: Any, connection: Any, args: Any, kwargs: Any
) -> AsyncIterator[Any]:
    async with aclosing(receive(*args, **kwargs)) as fragments:
        with suppress(StopAsyncIteration):
            while True:
                yield await _receive_async(fragments.__anext__, connection, (), {})


def _receive(receive: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    if (tracker := in_run()) is None:
        return receive(*args, **kwargs)
    is_cut = threading.Event()
    token = _is_cut.set(is_cut)
    try:
        with blocking(tracker, _host(connection), is_cut.set) as wait:
            wait.hear(message := receive(*args, **kwargs))
            return message
    finally:
        _is_cut.reset(token)


def _receive_fragments(receive: Any, connection: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    with closing(receive(*args, **kwargs)) as fragments, suppress(StopIteration):
        yield _receive(_first_fragment, connection, (fragments, connection), {})
        while True:
            yield _receive(fragments.__next__, connection, (), {})


def _first_fragment(fragments: Iterator[Any], connection: Any) -> Any:
    try:
        return next(fragments)
    except TimeoutError:  # It has been cut before the message began, which another may now read.
        connection.recv_messages.get_in_progress = False
        raise


def _next_frame(get: Any, assembler: Any, args: Any, kwargs: Any) -> Any:
    """Only a frame or a timeout ends this wait. After a timeout, no part of a message is lost."""
    timeout = args[0] if args else kwargs.get("timeout")
    if (is_cut := _is_cut.get()) is None or (timeout is not None and timeout <= _LOOK_EVERY):
        return get(*args, **kwargs)
    deadline = inf if timeout is None else time.monotonic() + timeout
    while not is_cut.is_set() and (left := deadline - time.monotonic()) > 0:
        with suppress(TimeoutError):
            return get(min(left, _LOOK_EVERY))
    raise TimeoutError("timed out" if is_cut.is_set() else f"timed out in {timeout:.1f}s")

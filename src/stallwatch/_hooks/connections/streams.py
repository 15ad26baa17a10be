"""The hook of last resort, for an asyncio stream that no other hook covers, on any event loop."""

import functools
from contextlib import suppress
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from stallwatch._hooks.connections.conversation import Conversation, Hear, host_of
from stallwatch._patching import Patches, in_run


class _Stream(Conversation):
    def __init__(self, transport: Any) -> None:
        name = getattr(transport.get_extra_info("ssl_object"), "server_hostname", None)
        super().__init__(host_of(transport.get_extra_info("peername"), name), is_async=True)
        self.known = 0
        """So many bytes at the start of the reader's buffer have been heard."""

    def catch_up(self, reader: Any, hear: Hear) -> None:
        news, self.known = bytes(reader._buffer[self.known :]), len(reader._buffer)
        if news:
            hear(news)
        if reader._eof:
            hear(b"")


_streams: WeakKeyDictionary[Any, _Stream] = WeakKeyDictionary()


def install(module: ModuleType, patches: Patches) -> None:
    wrap = functools.partial(patches.wrap, only_in_run=True)
    for name in ("read", "readexactly", "readuntil"):
        wrap(module.StreamReader, name, _read)
    wrap(module.StreamReader, "_wait_for_data", _wait_for_data)
    wrap(module.StreamWriter, "write", _write)
    wrap(module.StreamWriter, "writelines", _write_lines)
    wrap(module.StreamWriter, "close", _close)


def _find(reader: Any) -> _Stream | None:
    """None for a stream with no peer, as that of a pipe."""
    with suppress(Exception):  # There may be no reader or no transport, and a closed one may raise.
        stream = _streams.get(reader) or _streams.setdefault(reader, _Stream(reader._transport))
        return stream if stream.is_heard else None
    return None


def _socket_of(reader: Any) -> Any:
    with suppress(Exception):  # As from a TLS transport that has been closed.
        return reader._transport.get_extra_info("socket")


async def _read(read: Any, reader: Any, args: Any, kwargs: Any) -> Any:
    """Bytes may have arrived while nobody was waiting. A read that needs no more never waits."""
    if (tracker := in_run()) is None or (stream := _find(reader)) is None:
        return await read(*args, **kwargs)
    if len(reader._buffer) > stream.known or (reader._eof and not reader._buffer):
        with stream.reading(tracker, _socket_of(reader)) as hear:
            stream.catch_up(reader, hear)
    try:
        return await read(*args, **kwargs)
    finally:
        stream.known = min(stream.known, len(reader._buffer))


async def _wait_for_data(wait: Any, reader: Any, args: Any, kwargs: Any) -> None:
    if (tracker := in_run()) is None or (stream := _find(reader)) is None:
        await wait(*args, **kwargs)
        return
    with stream.reading(tracker, _socket_of(reader)) as hear:
        stream.known = len(reader._buffer)
        await wait(*args, **kwargs)
        stream.catch_up(reader, hear)


def _write(write: Any, writer: Any, args: Any, kwargs: Any) -> Any:
    tracker, stream = in_run(), _find(writer._reader)
    if not (args and tracker and stream and stream.is_ours_to_send_on()):
        return write(*args, **kwargs)
    stream.known = min(stream.known, len(writer._reader._buffer))  # It may be read outside runs.
    with stream.sending(tracker, _socket_of(writer._reader), args[0]):
        return write(*args, **kwargs)


def _write_lines(write_lines: Any, writer: Any, args: Any, kwargs: Any) -> Any:
    if len(args) != 1 or _find(writer._reader) is None:
        return write_lines(*args, **kwargs)
    lines = list(args[0])
    return _write(lambda _: write_lines(lines), writer, (b"".join(lines),), kwargs)


def _close(close: Any, writer: Any, args: Any, kwargs: Any) -> Any:
    if (stream := _find(writer._reader)) is not None:
        stream.close()
    return close(*args, **kwargs)

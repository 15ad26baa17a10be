"""The hook of last resort, for a plain or TLS socket that no other hook covers."""

import asyncio
import functools
import socket
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from stallwatch._core.errors import Interrupted
from stallwatch._hooks.connections.conversation import Conversation, host_of
from stallwatch._patching import Patches, in_run
from stallwatch._tracking.tracker import Tracker

_NEVER_WAITS = getattr(socket, "MSG_DONTWAIT", 0)

_conversations: WeakKeyDictionary[Any, Conversation] = WeakKeyDictionary()


def install(module: ModuleType, patches: Patches) -> None:
    wrap = functools.partial(patches.wrap, only_in_run=True)
    if module is socket:
        wrap(module.socket, "connect", _connect)
        wrap(module.socket, "send", _send_plain)
        wrap(module.socket, "sendall", _send_plain)
        wrap(module.socket, "recv", _recv)
        wrap(module.socket, "recv_into", _recv_into)
        wrap(module.socket, "_real_close", _close)
    else:  # Its other methods call these.
        wrap(module.SSLSocket, "do_handshake", _shake_hands)
        wrap(module.SSLSocket, "send", _send_tls)
        wrap(module.SSLSocket, "write", _send_tls)
        wrap(module.SSLSocket, "read", _read_tls)


def _find(sock: Any, address: object = None) -> tuple[Tracker, Conversation] | None:
    """None if the socket is no concern of this hook's, as that of an event loop is not."""
    try:
        if sock.gettimeout() == 0 and asyncio._get_running_loop() is not None:
            return None
        if (conversation := _conversations.get(sock)) is None or address is not None:
            if sock.type != socket.SOCK_STREAM:
                return None
            host = host_of(address or sock.getpeername(), getattr(sock, "server_hostname", None))
            conversation = _conversations[sock] = Conversation(host)
    except (OSError, TypeError, IndexError):  # It is not connected, or it is being misused.
        return None
    tracker = in_run() if conversation.is_heard else None
    return None if tracker is None else (tracker, conversation)


def _connect(connect: Any, sock: Any, args: Any, kwargs: Any) -> Any:
    return _open(connect, sock, args, kwargs, args[0] if args else None)


def _shake_hands(shake_hands: Any, sock: Any, args: Any, kwargs: Any) -> Any:
    return _open(shake_hands, sock, args, kwargs, None)


def _open(step: Any, sock: Any, args: Any, kwargs: Any, address: object) -> Any:
    if (found := _find(sock, address)) is None:
        return step(*args, **kwargs)
    tracker, conversation = found
    try:
        with conversation.sending(tracker, sock):
            return step(*args, **kwargs)
    except Interrupted:  # Whoever is opening it closes it only after an ordinary error.
        sock.close()
        raise


def _send_tls(send: Any, sock: Any, args: Any, kwargs: Any) -> Any:
    if sock._sslobj is None:  # It is not encrypted, and passes this on to the plain socket.
        return send(*args, **kwargs)
    return _send_plain(send, sock, args, kwargs)


def _send_plain(send: Any, sock: Any, args: Any, kwargs: Any) -> Any:
    if not args or (found := _find(sock)) is None or not found[1].is_ours_to_send_on():
        return send(*args, **kwargs)
    tracker, conversation = found
    with conversation.sending(tracker, sock, args[0]):
        try:
            count = send(*args, **kwargs)
        except OSError:
            conversation.offered = _size(args[0])
            raise
        conversation.offered = 0 if count is None else _size(args[0]) - count
        return count


def _size(data: Any) -> int:
    with memoryview(data) as view:
        return view.nbytes


def _recv(recv: Any, sock: Any, args: Any, kwargs: Any) -> Any:
    return _read(recv, sock, args, kwargs, None, args[1] if len(args) > 1 else 0)


def _recv_into(recv_into: Any, sock: Any, args: Any, kwargs: Any) -> Any:
    buffer = args[0] if args else kwargs.get("buffer")
    flags = args[2] if len(args) > 2 else kwargs.get("flags", 0)
    return _read(recv_into, sock, args, kwargs, buffer, flags)


def _read_tls(read: Any, sock: Any, args: Any, kwargs: Any) -> Any:
    return _read(read, sock, args, kwargs, args[1] if len(args) > 1 else kwargs.get("buffer"), 0)


def _read(read: Any, sock: Any, args: Any, kwargs: Any, buffer: Any, flags: Any) -> Any:
    asks_for_nothing = buffer is None and args[:1] == (0,)
    if asks_for_nothing or not isinstance(flags, int) or (found := _find(sock)) is None:
        return read(*args, **kwargs)
    tracker, conversation = found
    is_peek = bool(flags & socket.MSG_PEEK)
    is_probe = is_peek or bool(flags & _NEVER_WAITS) or sock.gettimeout() == 0
    with conversation.reading(tracker, sock, is_probe=is_probe) as hear:
        result = read(*args, **kwargs)
        if not is_peek:
            hear(result if buffer is None else bytes(memoryview(buffer).cast("B")[:result]))
        return result


def _close(close: Any, sock: Any, args: Any, kwargs: Any) -> Any:
    if sock.__hash__ and (conversation := _conversations.pop(sock, None)) is not None:
        conversation.close()
    return close(*args, **kwargs)

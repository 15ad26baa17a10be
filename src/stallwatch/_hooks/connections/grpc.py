"""grpcio's clients, sync and aio. A stop cancels the one call, and never its channel."""

import copy
import functools
import json
import re
import types
import weakref
from collections.abc import Generator, Mapping, MutableSequence
from contextlib import AbstractContextManager
from typing import Any

from stallwatch._formats.model import read_request
from stallwatch._hooks.connections.waits import Wait, awaiting, blocking
from stallwatch._patching import Patches, contain_faults, in_run, outside_any_run
from stallwatch._tracking.tracker import Tracker

# A target is "host:port", or has a scheme, as in "dns:///host:port" and "ipv6:[::1]:443".
_TARGET = re.compile(r"(?:[\w+.-]+://[^/]*/|(?:dns|ipv[46]):)?(?:[^@/]*@)?([^?,]*)")
_PORT = re.compile(r":\d+$")
_LARGE = 1 << 16

# An aio call knows only the core of its channel, which shows no target. These are by the core's id.
_aio_hosts: dict[int, str] = {}


def install(module: types.ModuleType, patches: Patches) -> None:
    wrap = functools.partial(patches.wrap, only_in_run=True)
    if module.__name__ == "grpc._channel":
        wrap(module._UnaryUnaryMultiCallable, "_blocking", _call)
        wrap(module._StreamUnaryMultiCallable, "_blocking", _call)
        wrap(module._SingleThreadedRendezvous, "_next", _receive)
        wrap(module._MultiThreadedRendezvous, "_next", _receive)
        wrap(module._MultiThreadedRendezvous, "result", _receive_result)
        for name in ("exception", "code", "initial_metadata", "trailing_metadata"):
            wrap(module._MultiThreadedRendezvous, name, _wait_for_future)
    else:
        patches.wrap(module.Channel, "__init__", _make_aio_channel)
        for kind in (module.UnaryUnaryCall, module.StreamUnaryCall):
            patches.wrap(kind, "__init__", _make_aio_call)
            wrap(kind, "__await__", _await_aio_reply)
        for kind in (module.UnaryStreamCall, module.StreamStreamCall):
            patches.wrap(kind, "__init__", _make_aio_call)
            wrap(kind, "_read", _receive_aio)


def _host(target: object) -> str:
    text = target.decode(errors="replace") if isinstance(target, bytes) else str(target or "")
    found = _TARGET.match(text)
    return _PORT.sub("", found[1]).strip("[]") if found else ""


def _hear(wait: Wait, message: object) -> None:
    with contain_faults("grpc"):
        plain = message if isinstance(message, str | bytes) else _plain(message)
        if not isinstance(plain, str | bytes):
            plain = json.dumps(plain, default=repr) if plain else ""
        wait.hear(plain)


def _plain(value: Any, *, is_whole: bool = False) -> Any:
    """A protobuf message as JSON would have it, so that its ids, times and format can be seen."""
    value = getattr(value, "_pb", value)  # proto-plus wraps it.
    if hasattr(value, "ListFields"):
        if value.ByteSize() > _LARGE and not is_whole:
            return value.SerializeToString()
        fields = value.ListFields()
        return {field.json_name: _plain(each, is_whole=True) for field, each in fields}
    if isinstance(value, Mapping):
        return {str(key): _plain(value[key], is_whole=True) for key in sorted(value, key=str)}
    if isinstance(value, MutableSequence):
        return [_plain(each, is_whole=True) for each in value]
    return value


class _Canceller:
    """Stands in for a channel's core during a blocking call, which gives no other way to cancel."""

    def __init__(self, core: Any) -> None:
        self._core, self._call, self._is_cancelled = core, None, False

    def segregated_call(self, *args: Any) -> Any:
        call = self._call = self._core.segregated_call(*args)
        if self._is_cancelled:
            self.cancel()
        return call

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._call is not None:
            self._call.cancel(1, "Cancelled by stallwatch")  # That is the status CANCELLED.


def _call(call: Any, method: Any, args: Any, kwargs: Any) -> Any:
    if (tracker := in_run()) is None or not args:
        return call(*args, **kwargs)
    twin = copy.copy(method)
    canceller = twin._channel = _Canceller(method._channel)
    with blocking(
        tracker,
        _host(getattr(method, "_target", "")),
        canceller.cancel,
        is_clean_up=lambda: not read_request("POST", "", _plain(args[0], is_whole=True)),
        request=(method._method, args[0]),
    ) as wait:
        result = call.__func__(twin, *args, **kwargs)
        if (response := result[0].response) is not None:
            _hear(wait, response)
        return result


def _receive(receive: Any, call: Any, args: Any, kwargs: Any) -> Any:
    if (tracker := in_run()) is None:
        return receive(*args, **kwargs)
    with _waiting_for(tracker, call) as wait:
        _hear(wait, message := receive(*args, **kwargs))
        return message


def _receive_result(result: Any, call: Any, args: Any, kwargs: Any) -> Any:
    if (tracker := in_run()) is None:
        return result(*args, **kwargs)
    with _waiting_for(tracker, call, is_clean_up=lambda: True) as wait:
        _hear(wait, message := result(*args, **kwargs))
        return message


def _wait_for_future(wait_for: Any, call: Any, args: Any, kwargs: Any) -> Any:
    if (tracker := in_run()) is None or call.done():
        return wait_for(*args, **kwargs)
    with _waiting_for(tracker, call, is_clean_up=lambda: True):
        return wait_for(*args, **kwargs)


def _waiting_for(tracker: Tracker, call: Any, **options: Any) -> AbstractContextManager[Wait]:
    return blocking(tracker, _host(getattr(call._state, "target", "")), call.cancel, **options)


def _make_aio_channel(make: Any, channel: Any, args: Any, kwargs: Any) -> None:
    outside_any_run(make)(*args, **kwargs)  # The first starts a thread, which serves them all.
    with contain_faults("grpc"):
        _aio_hosts[core := id(channel._channel)] = _host(args[0] if args else kwargs["target"])
        weakref.finalize(channel, _aio_hosts.pop, core, None)


def _make_aio_call(make: Any, call: Any, args: Any, kwargs: Any) -> None:
    """A channel that is older than `instrument()` has no name here, so its method stands for it."""
    make(*args, **kwargs)
    with contain_faults("grpc"):
        core, method = args[5:7]
        call._stallwatch_host = _aio_hosts.get(id(core)) or method.decode()


def _await_aio_reply(wait_for: Any, call: Any, args: Any, kwargs: Any) -> Generator[Any, None, Any]:
    @types.coroutine
    def reply() -> Generator[Any, None, Any]:
        return (yield from wait_for())

    return _receive_aio(reply, call, args, kwargs).__await__()


async def _receive_aio(receive: Any, call: Any, args: Any, kwargs: Any) -> Any:
    if (tracker := in_run()) is None:
        return await receive(*args, **kwargs)
    with awaiting(tracker, getattr(call, "_stallwatch_host", "")) as wait:
        _hear(wait, message := await receive(*args, **kwargs))
        return message

"""The Claude Agent SDK: the lines that its program writes are read as by the `claude` protocol.

It hooks the transport, which `query` and `ClaudeSDKClient` share, and which sees the lines that the
SDK drops. A client may serve many runs, so its lines go to the run that last prompted it.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextvars import Context
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

from stallwatch._core.errors import Interrupted
from stallwatch._formats.protocols.base import Message, text
from stallwatch._formats.protocols.claude import ClaudeActivity
from stallwatch._formats.protocols.events import Event, Send
from stallwatch._hooks.programs import Reporter
from stallwatch._patching import Patches, contain_faults, working_for_run
from stallwatch._tracking.tracker import Tracker

_DELTAS = "--include-partial-messages"

_listeners: "WeakKeyDictionary[object, _Listener]" = WeakKeyDictionary()
_deltas_are_ours: WeakSet[object] = WeakSet()
_aborts: set[asyncio.Task[None]] = set()  # The loop itself holds a task only weakly.


def install(module: ModuleType, patches: Patches) -> None:
    if module.__name__.endswith(".query"):
        patches.wrap(module.Query, "_handle_control_request", _handle_control_request)
        return
    transport = module.SubprocessCLITransport
    patches.wrap(transport, "_build_command", _build_command)
    patches.wrap(transport, "connect", _connect)
    patches.wrap(transport, "write", _write)
    patches.wrap(transport, "read_messages", _read_messages)


class _Listener:
    """Reports one program's work to one run."""

    def __init__(self, transport: object, tracker: Tracker) -> None:
        self.tracker = tracker
        self.activity = ClaudeActivity()
        self._reporter = Reporter(tracker)
        self._transport: ref[Any] = ref(transport)
        # The turn is no step, so nothing but the run's stop aborts it.
        self._turn = Context().run(tracker.begin, "request", "to Claude Code", cut=self._abort)

    def hear(self, message: Message) -> None:
        events = list(self.activity.read(message))
        if not self.tracker.interrupted:
            self._reporter.wrote()
        self._report(events)

    def leave(self) -> None:
        self._turn.end()
        self._report(self.activity.close_all())

    def _report(self, events: Iterable[Event]) -> None:
        if not self.tracker.interrupted:
            for event in events:
                self._reporter.report(event)

    def _abort(self) -> None:
        if (transport := self._transport()) is None or _listeners.get(transport) is not self:
            return
        for event in self.activity.abort():
            if isinstance(event, Send):
                task = asyncio.create_task(self._send(transport, event.data.decode()))
                _aborts.add(task)
                task.add_done_callback(_aborts.discard)

    async def _send(self, transport: Any, line: str) -> None:
        with contextlib.suppress(Exception):  # The SDK may have closed the program's input.
            await transport.write(line)


def _build_command(build: Any, transport: object, args: Any, kwargs: Any) -> Any:
    """Without deltas the program is silent for a whole reply. Its model requests stay the same."""
    argv = build(*args, **kwargs)
    if working_for_run() is None or _DELTAS in argv:
        return argv
    _deltas_are_ours.add(transport)
    return [*argv, _DELTAS]


def _connect(connect: Any, transport: Any, args: Any, kwargs: Any) -> Any:
    tracker = working_for_run()
    if tracker is None or tracker.interrupted:  # A program started after the interrupt is clean-up.
        return connect(*args, **kwargs)

    async def connect_and_adopt() -> None:
        before = getattr(transport, "_process", None)
        await connect(*args, **kwargs)
        with contain_faults("claude_agent_sdk"):
            if (process := transport._process) is not before:
                tracker.adopt(process)
                # Its tools can only be found while it lives, and the SDK is about to end it.
                tracker.on_interrupt(partial(tracker.before_kill, process))

    return connect_and_adopt()


def _write(write: Any, transport: object, args: Any, kwargs: Any) -> Any:
    tracker = working_for_run()
    if tracker is not None or transport in _listeners:
        with contain_faults("claude_agent_sdk"):
            if text(json.loads(args[0] if args else kwargs["data"]), "type") == "user":
                _prompted(transport, None if tracker is None or tracker.interrupted else tracker)
    return write(*args, **kwargs)


def _prompted(transport: object, tracker: Tracker | None) -> None:
    if transport not in _listeners or _listeners[transport].tracker is not tracker:
        _stop_listening(transport)
        if tracker is None:
            return
        _listeners[transport] = _Listener(transport, tracker)
    _listeners[transport].activity.in_turn = True


def _stop_listening(transport: object) -> None:
    if (listener := _listeners.pop(transport, None)) is not None:
        listener.leave()


def _handle_control_request(handle: Any, query: Any, args: Any, kwargs: Any) -> Any:
    """The SDK calls `can_use_tool` and hooks in a new task, with the context of whoever connected.

    A message to an MCP server is left so: it may start that server's task, which outlives the run.
    """
    with contain_faults("claude_agent_sdk"):
        # A transport of the user's own is never listened to, and may not be hashable.
        listener = _listeners.get(query.transport) if query.transport.__hash__ else None
        is_callback = text(args[0], "request", "subtype") in ("can_use_tool", "hook_callback")
        if is_callback and listener is not None and not listener.tracker.interrupted:
            return listener.tracker.bind(_answer)(partial(handle, *args, **kwargs))
    return handle(*args, **kwargs)


async def _answer(handle: Callable[[], Awaitable[None]]) -> None:
    with contextlib.suppress(Interrupted):  # The turn is being aborted, and needs no answer.
        await handle()


def _read_messages(read: Any, transport: object, args: Any, kwargs: Any) -> Any:
    return _heard(read(*args, **kwargs), transport)


async def _heard(messages: Any, transport: object) -> AsyncIterator[Message]:
    try:
        async with contextlib.aclosing(messages):
            async for message in messages:
                if (listener := _listeners.get(transport)) is not None:
                    with contain_faults("claude_agent_sdk"):
                        listener.hear(message)
                if not (transport in _deltas_are_ours and _comes_with_deltas(message)):
                    yield message
    finally:
        with contain_faults("claude_agent_sdk"):
            _stop_listening(transport)


def _comes_with_deltas(message: Message) -> bool:
    return text(message, "type") == "stream_event" or text(message, "status") == "requesting"

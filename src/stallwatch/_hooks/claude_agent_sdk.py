"""The Claude Agent SDK: the lines that its program writes are read as by the `claude` protocol.

It hooks the transport, which `query` and `ClaudeSDKClient` share, and which sees the lines that the
SDK drops. A client may serve many runs, so its lines go to the run that last prompted it.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextvars import Context, ContextVar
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
_last_turns: "WeakKeyDictionary[object, _Turn]" = WeakKeyDictionary()
_is_for_client: ContextVar[bool] = ContextVar("stallwatch.claude_client", default=False)
_deltas_are_ours: WeakSet[object] = WeakSet()
_aborts: set[asyncio.Task[None]] = set()  # The loop itself holds a task only weakly.


def install(module: ModuleType, patches: Patches) -> None:
    if module.__name__.endswith(".query"):
        patches.wrap(module.Query, "_handle_control_request", _handle_control_request)
        patches.wrap(module.Query, "receive_messages", _receive_messages)
        return
    if module.__name__.endswith(".client"):
        patches.wrap(module.ClaudeSDKClient, "connect", _connect_client, only_in_run=True)
        return
    transport = module.SubprocessCLITransport
    patches.wrap(transport, "_build_command", _build_command)
    patches.wrap(transport, "connect", _connect)
    patches.wrap(transport, "close", _close, only_in_run=True)
    patches.wrap(transport, "write", _write)
    patches.wrap(transport, "read_messages", _read_messages)


class _Turn:
    """The last prompt that a program was sent, and what is left of stopped turns before it.

    The rest of such a turn, up to its result, is dropped. It may be still to come from the program,
    or be waiting in the SDK for a reader.
    """

    def __init__(self, tracker: Tracker | None, to_hear: int = 0, to_drop: int = 0) -> None:
        self._tracker, self.to_hear, self.to_drop = tracker, to_hear, to_drop
        self.is_unheard = self.is_unread = True
        """Whether its result has yet to come, and whether it has yet to be read."""

    def was_stopped(self) -> bool:
        return self._tracker is not None and self._tracker.interrupted

    def hears(self, message: Message) -> bool:
        """Whether a message that has come is this turn's."""
        is_own, is_result = not self.to_hear, text(message, "type") == "result"
        self.to_hear -= is_result and not is_own
        self.is_unheard &= not (is_result and is_own)
        return is_own

    def reads(self, message: Message) -> bool:
        """Whether a message that is about to be read is this turn's."""
        is_own, is_result = not self.to_drop, text(message, "type") == "result"
        self.to_drop -= is_result and not is_own
        self.is_unread &= not (is_result and is_own)
        return is_own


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
            if (process := transport._process) is not before and not _is_for_client.get():
                tracker.adopt(process)
                # Its tools can only be found while it lives, and the SDK is about to end it.
                tracker.on_interrupt(partial(tracker.before_kill, process))

    return connect_and_adopt()


async def _connect_client(connect: Any, _: object, args: Any, kwargs: Any) -> Any:
    """A client may be kept for the next turn, so its program ends only if the turn closes it."""
    token = _is_for_client.set(True)
    try:
        return await connect(*args, **kwargs)
    finally:
        _is_for_client.reset(token)


def _close(close: Any, transport: Any, args: Any, kwargs: Any) -> Any:
    with contain_faults("claude_agent_sdk"):
        tracker, process = working_for_run(), transport._process
        if tracker is not None and tracker.interrupted and process is not None:
            tracker.adopt(process)
            tracker.before_kill(process)
    return close(*args, **kwargs)


def _write(write: Any, transport: object, args: Any, kwargs: Any) -> Any:
    tracker = working_for_run()
    if tracker is not None or transport in _last_turns:
        with contain_faults("claude_agent_sdk"):
            if text(json.loads(args[0] if args else kwargs["data"]), "type") == "user":
                _prompted(transport, None if tracker is None or tracker.interrupted else tracker)
    return write(*args, **kwargs)


def _prompted(transport: object, tracker: Tracker | None) -> None:
    if (last := _last_turns.get(transport)) is not None and last.was_stopped():
        turn = _Turn(tracker, last.to_hear + last.is_unheard, last.to_drop + last.is_unread)
    else:
        turn = _Turn(tracker, *((last.to_hear, last.to_drop) if last else ()))
    _last_turns[transport] = turn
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
                with contain_faults("claude_agent_sdk"):
                    turn, listener = _last_turns.get(transport), _listeners.get(transport)
                    if turn is not None and turn.hears(message) and listener is not None:
                        listener.hear(message)
                if not (transport in _deltas_are_ours and _comes_with_deltas(message)):
                    yield message
    finally:
        with contain_faults("claude_agent_sdk"):
            _stop_listening(transport)


def _receive_messages(receive: Any, query: Any, args: Any, kwargs: Any) -> Any:
    messages = receive(*args, **kwargs)
    return (
        _without_stopped_turns(messages, query.transport) if query.transport.__hash__ else messages
    )


async def _without_stopped_turns(messages: Any, transport: object) -> AsyncIterator[Message]:
    async with contextlib.aclosing(messages):
        async for message in messages:
            if (turn := _last_turns.get(transport)) is None or turn.reads(message):
                yield message


def _comes_with_deltas(message: Message) -> bool:
    return text(message, "type") == "stream_event" or text(message, "status") == "requesting"

"""The Claude Agent SDK: the lines that its program writes are read as by the `claude` protocol.

It hooks the transport, which `query` and `ClaudeSDKClient` share, and which sees the lines that the
SDK drops. A client may serve many runs, so its lines go to the run that last prompted it.
"""

import asyncio
import contextlib
import json
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextvars import Context, ContextVar
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

from stallwatch._core.errors import Interrupted
from stallwatch._formats.protocols.base import Message, text
from stallwatch._formats.protocols.claude import ClaudeActivity
from stallwatch._formats.protocols.events import Event
from stallwatch._hooks.programs import Reporter
from stallwatch._patching import Patches, contain_faults, working_for_run
from stallwatch._tracking.tracker import Tracker

_DELTAS = "--include-partial-messages"
# Without `cancel_queued`, the program would go on to any further prompt of the stopped run's.
_ABORT = {
    "type": "control_request",
    "request_id": "stallwatch-interrupt",
    "request": {"subtype": "interrupt", "cancel_queued": True},
}

_listeners: "WeakKeyDictionary[object, _Listener]" = WeakKeyDictionary()
_turns: "WeakKeyDictionary[object, _Turns]" = WeakKeyDictionary()
_is_for_client: ContextVar[bool] = ContextVar("stallwatch.claude_client", default=False)
_deltas_are_ours: WeakSet[object] = WeakSet()
_aborts: set[asyncio.Task[None]] = set()  # The loop itself holds a task only weakly.


def install(module: ModuleType, patches: Patches) -> None:
    if module.__name__.endswith(".query"):
        patches.wrap(module.Query, "_handle_control_request", _handle_control_request)
        if hasattr(module.Query, "receive_frame"):  # Where there is one, every reader calls it.
            patches.wrap(module.Query, "receive_frame", _receive_frame)
        else:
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


class _Turns:
    """Whose turn each message of one program is from, so that a stopped turn's can be dropped.

    The program takes one turn at a time, from an `init` to a `result`. Prompts that come meanwhile
    may be merged or dropped, so they cannot be counted. None stands for a caller in no run.
    """

    def __init__(self) -> None:
        self._last: Tracker | None = None
        self._under_way: list[Tracker | None] = []  # At most one.
        self._unread: OrderedDict[int, tuple[Message, Tracker | None]] = OrderedDict()

    def prompted(self, tracker: Tracker | None) -> None:
        self._last = tracker
        if not any(map(_was_stopped, self._under_way)):
            self._under_way = [tracker]

    def heard(self, message: Message) -> Tracker | None:
        """Gives the run that a message from the program is for."""
        if not self._under_way and text(message, "subtype") == "init":
            self._under_way = [self._last]
        owner = self._under_way[0] if self._under_way else self._last
        if text(message, "type") == "result":
            self._under_way = []
        return owner

    def passed_on(self, message: Message, owner: Tracker | None) -> None:
        """It waits in the SDK for a reader, who may be the next turn's."""
        if not text(message, "type").startswith("control_"):
            self._unread[id(message)] = (message, owner)

    def is_left_over(self, message: Message) -> bool:
        """Whether a message that is about to be read is from a stopped turn before the last."""
        owner = None
        while id(message) in self._unread:  # The SDK has kept any earlier ones to itself.
            _, (_, owner) = self._unread.popitem(last=False)
        return owner is not self._last and _was_stopped(owner)


def _was_stopped(tracker: Tracker | None) -> bool:
    return tracker is not None and tracker.interrupted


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
        if self.activity.abort():
            task = asyncio.create_task(self._send(transport, json.dumps(_ABORT) + "\n"))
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
    return [argv[0], _DELTAS, *argv[1:]]  # The last arguments may be `--` and a prompt.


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
                if not getattr(transport, "_is_streaming", True):  # The prompt was an argument.
                    _prompted(transport, tracker)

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
    tracker, is_prompt = working_for_run(), False
    if tracker is not None or transport in _turns:
        with contain_faults("claude_agent_sdk"):
            if is_prompt := text(json.loads(args[0] if args else kwargs["data"]), "type") == "user":
                _prompted(transport, None if _was_stopped(tracker) else tracker)
    if is_prompt and tracker is not None and asyncio._get_running_loop() is not None:
        # After a stop in the middle, nobody would know whether a result is still to come.
        return asyncio.shield(write(*args, **kwargs))
    return write(*args, **kwargs)


def _prompted(transport: object, tracker: Tracker | None) -> None:
    _turns.setdefault(transport, _Turns()).prompted(tracker)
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
                is_wanted = not (transport in _deltas_are_ours and _comes_with_deltas(message))
                with contain_faults("claude_agent_sdk"):
                    _hear(transport, message, is_wanted=is_wanted)
                if is_wanted:
                    yield message
    finally:
        with contain_faults("claude_agent_sdk"):
            _stop_listening(transport)


def _hear(transport: object, message: Message, *, is_wanted: bool) -> None:
    if (turns := _turns.get(transport)) is None:
        return
    owner, listener = turns.heard(message), _listeners.get(transport)
    if is_wanted:
        turns.passed_on(message, owner)
    if listener is not None and listener.tracker is owner:
        listener.hear(message)


async def _receive_frame(receive: Any, query: Any, args: Any, kwargs: Any) -> Any:
    while (message := await receive(*args, **kwargs)) and _is_left_over(query, message):
        pass
    return message


async def _receive_messages(receive: Any, query: Any, args: Any, kwargs: Any) -> Any:
    async with contextlib.aclosing(receive(*args, **kwargs)) as messages:
        async for message in messages:
            if not _is_left_over(query, message):
                yield message


def _is_left_over(query: Any, message: Message) -> bool:
    turns = _turns.get(query.transport) if query.transport.__hash__ else None
    return turns is not None and turns.is_left_over(message)


def _comes_with_deltas(message: Message) -> bool:
    return text(message, "type") == "stream_event" or text(message, "status") == "requesting"

"""What the hooks of frameworks share: calls that one callback begins and another ends."""

import asyncio
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import ContextVar
from types import TracebackType
from weakref import WeakKeyDictionary

from stallwatch._core.errors import Interrupted, Stalled
from stallwatch._patching import in_run
from stallwatch._tracking.span import Span
from stallwatch._tracking.tracker import Tracker

STREAMING = "receiving a reply"
WAITING = "waiting for a reply"
NO_CONTENT = "a keep-alive with no content"

# Callbacks cannot reset a variable, so a tool counts only for as long as it is open.
_TOOLS: ContextVar[tuple["Call", ...]] = ContextVar("stallwatch.tools", default=())
_open: WeakKeyDictionary[Tracker, dict[Hashable, "Call"]] = WeakKeyDictionary()


class CallFailed(Exception):
    """Handed to a span, never raised: the call ended badly without an exception of its own."""


class Call:
    """A model call or a tool that a framework is making.

    As a `with` block around a tool, it can be cut. It then raises nothing, and sets `error`.
    """

    def __init__(self, span: Span) -> None:
        self.span, self.is_open = span, True
        self.arguments: object = None
        self.tokens = 0
        self.error = ""
        """What to tell the model."""
        self._on_end: list[Callable[[], object]] = []

    @classmethod
    def of_model(cls, tracker: Tracker) -> "Call":
        tracker.checkpoint()
        return cls(tracker.begin("model"))

    @classmethod
    def of_tool(cls, tracker: Tracker, name: str, cut: Callable[[], None] | None = None) -> "Call":
        """Begin it in the context in which the tool will run. `cut` is called in any thread."""
        tracker.checkpoint()
        call = cls(tracker.begin("tool", name, cut=cut, threadsafe=True))
        _TOOLS.set((*open_tools(), call))
        return call

    def keep(self, tracker: Tracker, key: Hashable) -> "Call":
        """Until its end, `find(key)` gives it. An earlier call under that key has failed."""
        calls = _open.setdefault(tracker, {})
        if (earlier := calls.get(key)) is not None:
            earlier.end(CallFailed())
        calls[key] = self
        self._on_end.append(lambda: calls.pop(key, None))
        return self

    def end_with_task(self, *, is_own_task: bool = False) -> None:
        """For a call whose last callback may be skipped.

        It has then failed, unless the task is there for this call alone and has returned.
        """

        def task_ended(task: asyncio.Task[object]) -> None:
            returned = is_own_task and not task.cancelled() and task.exception() is None
            self.end(None if returned else CallFailed())

        if asyncio._get_running_loop() is not None and (task := asyncio.current_task()):
            task.add_done_callback(task_ended)
            self._on_end.append(lambda: task.remove_done_callback(task_ended))

    def end(self, error: BaseException | None = None) -> None:
        self.is_open, self.arguments = False, None
        self.span.end(error)
        while self._on_end:
            self._on_end.pop()()

    def has_stalled(self) -> bool:
        """Whether a step limit has cut it. If so, this sets `error`."""
        try:
            with suppress(Interrupted, ConnectionAbortedError):
                self.span.check()
        except Stalled as cut:
            self.error = str(cut)
        return bool(self.error)

    def __enter__(self) -> "Call":
        self.span.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        self.is_open = False
        try:
            self.span.__exit__(kind, error, traceback)
        except Stalled as cut:
            error = cut
        # A tool whose process was stopped may return what it had, as if that were all.
        return (error is None or isinstance(error, Stalled)) and self.has_stalled()


def find(key: Hashable, tracker: Tracker | None = None) -> Call | None:
    """The call that a run, by default the current one, keeps under this key."""
    tracker = tracker or in_run()
    return None if tracker is None else _open.get(tracker, {}).get(key)


def end_call(key: Hashable, error: BaseException | None = None) -> None:
    if (call := find(key)) is not None:
        call.end(error)


def open_tools() -> tuple[Call, ...]:
    """The tools of frameworks that the caller is running in, outermost first."""
    return tuple(call for call in _TOOLS.get() if call.is_open)


def report_delta(tracker: Tracker, content: object) -> None:
    """One piece of a streamed reply. An interrupted agent reads no further."""
    tracker.checkpoint()
    if content:
        tracker.touch(STREAMING)
    else:
        tracker.keepalive(NO_CONTENT)

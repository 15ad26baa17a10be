"""What the integrations have in common: spans that one hook opens and another closes."""

import asyncio
import contextvars
import threading
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import ClassVar, cast
from weakref import WeakValueDictionary

from stallwatch._core.activity import StepLimit
from stallwatch._core.fingerprints import fingerprint
from stallwatch._core.lifecycle import Reason
from stallwatch._core.steps import Cut, Stalled, stalled
from stallwatch._formats.model.runaway import RunawayWatch
from stallwatch._system.stacks import format_frames, thread_frames
from stallwatch._tracking.blocks import enter_block, raise_if_cut
from stallwatch._tracking.repeats import Source
from stallwatch._tracking.role import ROLE, Role
from stallwatch._tracking.spans import Span, SpanContext
from stallwatch._tracking.steps import Step
from stallwatch._tracking.tracker import (
    Tracker,
    counts_repeats,
    current,
    log_of,
    on_interrupt_anywhere,
    report_step,
)

STREAMING = "receiving a reply"
WAITING = "waiting for a reply"
NO_CONTENT = "a keep-alive with no content"
RUNAWAY = Cut(Reason.REPETITION, 0.0, None)

_NO_RUN = contextvars.Context().run(current)
# The keys of the framework's tools that began in this context. Hooks cannot reset a variable, so
# a key counts only for as long as its span is open.
_TOOLS: contextvars.ContextVar[tuple[Hashable, ...]] = contextvars.ContextVar(
    "stallwatch.tools", default=()
)


class CallFailed(Exception):
    """Handed to a span, never raised: the call ended badly without an exception of its own."""


def in_run() -> Tracker | None:
    """The current tracker, or `None` outside a run."""
    tracker = current()
    return None if tracker is _NO_RUN else tracker


def working_for_run() -> Tracker | None:
    """Like `in_run`, but `None` in a plain thread too, which may be serving other runs."""
    return None if ROLE.get() is Role.THREAD else in_run()


def report_delta(tracker: Tracker, content: object) -> None:
    """One piece of a streamed reply. An interrupted agent reads no further."""
    tracker.checkpoint()
    if content:
        tracker.touch(STREAMING)
    else:
        tracker.keepalive(NO_CONTENT)


def judge_reply(tracker: Tracker, watch: RunawayWatch, which: str, text: object) -> None:
    """Raise `Stalled` if a framework's delta shows a runaway that no request is there to cut."""
    if watch.ran_away or not watch.add(which, text) or OpenSpans.of(tracker).is_carried:
        return
    if error := announce_cut(tracker, RUNAWAY):
        raise error


@contextmanager
def needs_extra(extra: str, library: str) -> Iterator[None]:
    """Around the imports of a library: if they fail, say what to install."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This integration needs {library}: install the extra stallwatch[{extra}] ({error})",
            name=error.name,
        ) from error


def leave(span: AbstractContextManager[object], error: BaseException | None = None) -> None:
    """Leave a span that was entered by hand."""
    span.__exit__(None if error is None else type(error), error, None)


def reported(span: SpanContext) -> SpanContext:
    """Mark a span that hooks open and close. It is no block, so no cut is aimed at it."""
    cast(Span, span).is_reported = True
    return span


def announce_cut(tracker: Tracker, cause: Cut) -> Stalled | None:
    """Cut the caller's own API call: it raises what this gives, or an error caused by it.

    Under `observe_only` this gives None, and the call goes on.
    """
    if (sink := log_of(tracker).sink) is None or (steps := sink.watch_steps()) is None:
        return stalled(cause, "The API call was stopped.")
    stack = format_frames(thread_frames(threading.get_ident()))
    cause = cause._replace(activity=tracker.snapshot(), stack=stack)
    return steps.cutter.announce(cause, "API call")


def cuts_tools() -> bool:
    """Whether a framework's tool that began here would have a limit."""
    steps = log_of(working_for_run() or _NO_RUN).steps
    return steps is not None and steps.tool_idle is not None


class ToolBlock:
    """Around a framework's call of a tool. If that is cut, it raises nothing, and sets `error`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._step: Step | None = None
        self.error = ""
        """What to tell the model."""

    def __enter__(self) -> "ToolBlock":
        log, name = log_of(current()), self._name
        if log.steps is not None and cuts_tools():
            listed = (log.quiet_tools or {}).get(name)
            quiet = StepLimit(listed, "quiet_tools") if listed else None
            self._step = enter_block(log.steps, f"tool {name}", name, None, quiet, None)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool | None:
        if (step := self._step) is None or step.owner is None:
            return False
        step.owner.leave(step, is_progress=step.error is None)
        try:
            raise_if_cut(step, error)
        except Stalled as cut:
            error = cut
        # A tool whose process was stopped may return what it had, as if that were all.
        is_cut_short = isinstance(error, Stalled) or (error is None and step.has_lost_work)
        if step.error is not None and is_cut_short:
            self.error = str(step.error)
        return bool(self.error)


class OpenSpans:
    """The spans that integrations have open in one run.

    A framework reports a model call, and an instrumented client then reports the request that
    carries it. They share no context (hooks run in tasks of their own), so they meet here: a
    request opens a span only if no model call is waiting for one.
    """

    # Reentrant, because the garbage collector may close a response while the lock is held.
    _lock = threading.RLock()
    # By activity log, which a thread that the run started shares, though its tracker is its own.
    _by_run: ClassVar[WeakValueDictionary[int, "OpenSpans"]] = WeakValueDictionary()

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self._open: dict[Hashable, ExitStack] = {}
        self._model_calls: list[threading.Lock] = []  # each held while a request carries it
        self._tokens: dict[Hashable, int] = {}
        self._replies: dict[Hashable, RunawayWatch] = {}
        self._steps: dict[Hashable, tuple[str, bytes]] = {}

    @classmethod
    def of(cls, tracker: Tracker) -> "OpenSpans":
        with cls._lock:
            spans = cls._by_run.get(id(log_of(tracker)))
            if spans is not None:
                return spans
            spans = cls._by_run[id(log_of(tracker))] = cls(tracker)
        # The callback makes the tracker the owner of this, so spans whose end hook never comes
        # go when the run does.
        on_interrupt_anywhere(tracker, spans._forget)
        return spans

    @classmethod
    def find(cls, tracker: Tracker) -> "OpenSpans | None":
        return cls._by_run.get(id(log_of(tracker)))

    @classmethod
    def close_current(cls, key: Hashable, error: BaseException | None = None) -> None:
        """Close a span of the current run's, if there is such a run and such a span."""
        if (spans := cls.find(current())) is not None:
            spans.close(key, error)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._open

    def _forget(self) -> None:
        self._open.clear()

    def open(self, key: Hashable, span: AbstractContextManager[object]) -> ExitStack:
        """Enter `span` until `close(key)`. An earlier span under that key has failed."""
        self.close(key, CallFailed())
        stack = ExitStack()
        stack.enter_context(span)
        self._open[key] = stack
        return stack

    def open_tool(self, key: Hashable, name: str, *, own_task: bool = False) -> None:
        """Open the span of a framework's tool, from the context in which the tool will run."""
        self.open_in_task(key, reported(self.tracker.tool(name)), own_task=own_task)
        _TOOLS.set((*(outer for outer in _TOOLS.get() if outer in self), key))

    def begin_step(self, key: Hashable, name: str, arguments: object) -> None:
        """For a framework whose end hook is told only a tool's result."""
        if counts_repeats(self.tracker):
            self._steps[key] = (name, fingerprint(arguments))

    @classmethod
    def end_step(cls, key: Hashable, result: object) -> None:
        """Before the span is closed."""
        if (spans := cls.find(current())) and (step := spans._steps.pop(key, None)):
            report_step(spans.tracker, Source.FRAMEWORK, *step, result)

    @property
    def in_tool(self) -> bool:
        """Whether the caller is running inside a framework's tool that has its span."""
        return any(key in self for key in _TOOLS.get())

    def open_in_task(
        self, key: Hashable, span: AbstractContextManager[object], *, own_task: bool = False
    ) -> None:
        """Like `open`, for a span whose end hook may be skipped: it also ends with this task.

        It has then failed, unless the task is there for this span alone and has returned.
        """

        def task_ended(task: asyncio.Task[object]) -> None:
            returned = own_task and not task.cancelled() and task.exception() is None
            self.close(key, None if returned else CallFailed())

        on_close = self.open(key, span)
        try:
            task = asyncio.current_task()
        except RuntimeError:  # a thread with no loop
            return
        if task is not None:
            task.add_done_callback(task_ended)
            on_close.callback(task.remove_done_callback, task_ended)

    def close(self, key: Hashable, error: BaseException | None = None) -> None:
        self._tokens.pop(key, None)
        self._steps.pop(key, None)
        self._replies.pop(key, None)
        stack = self._open.pop(key, None)
        if stack is not None:
            leave(stack, error)

    def model_call(self) -> AbstractContextManager[object]:
        """The span for a model call that a framework reports."""
        return _ModelCall(self.tracker, self._model_calls)

    def judge(self, key: Hashable, which: str, text: object) -> None:
        """As `judge_reply`, for the model call that is open under `key`."""
        if key in self:
            judge_reply(self.tracker, self._replies.setdefault(key, RunawayWatch()), which, text)

    def count_tokens(self, key: Hashable, count: int) -> bool:
        """Note how many tokens an open model call has produced. True if the count has risen."""
        if key not in self or count <= self._tokens.get(key, 0):
            return False
        self._tokens[key] = count
        return True

    @property
    def is_carried(self) -> bool:
        """Whether a request is carrying a model call, and so reporting what its bytes hold."""
        return any(call.locked() for call in self._model_calls[:])

    def carry(self) -> "threading.Lock | None":
        """Take a model call that no request is carrying. The caller releases what it gets."""
        return next((call for call in self._model_calls[:] if call.acquire(blocking=False)), None)


class _ModelCall:
    def __init__(self, tracker: Tracker, calls: "list[threading.Lock]") -> None:
        self._span = reported(tracker.api_call())
        self._calls = calls
        self._carried = threading.Lock()

    def __enter__(self) -> None:
        self._span.__enter__()
        self._calls.append(self._carried)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._calls.remove(self._carried)
        leave(self._span, error)

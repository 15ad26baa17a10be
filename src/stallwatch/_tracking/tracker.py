"""The agent's handle: where it reports activity, and learns that it should stop."""

import threading
import time
import weakref
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from typing import Any, Literal, cast

from stallwatch._core.activity import Activity
from stallwatch._core.durations import Duration, seconds_argument
from stallwatch._tracking.activity_log import ActivityLog
from stallwatch._tracking.followed import Followable, FollowedAgent
from stallwatch._tracking.interrupt import Interrupt
from stallwatch._tracking.repeats import Source
from stallwatch._tracking.spans import Kind, Span, SpanContext
from stallwatch._tracking.steps import INNERMOST, scope_of

_innermost = INNERMOST.get


class Tracker:
    """The activity of one run. Get it from `stallwatch.current()`. Safe from any thread."""

    __slots__ = ("__weakref__", "_log")

    def __init__(self, log: ActivityLog, /) -> None:
        self._log = log

    def touch(self, description: str = "") -> None:
        """Report progress: a stream delta, a step. Cheap enough for every token."""
        log = self._log
        clock = log.now  # Python 3.11 is slow to call a field as if it were a method.
        now = clock()
        if now - log.progress[0] > log.harmless_gap:
            log.note_progress(description, now)
        else:  # The usual case of that, without its call.
            log.progress = (now, description)
        steps = log.steps
        if steps is not None:  # The usual cases of `report`, without its call.
            step = _innermost()
            if step is None:
                steps.progress_at = now
            elif step.owner is steps:
                step.progress_at = now
            else:
                steps.report(step, now)

    def keepalive(self, description: str = "") -> None:
        """Report a sign of life that is not progress: a ping, a heartbeat."""
        log = self._log
        log.note_life(description, log.now())

    def ready(self) -> None:
        """End the run's `starting` state. Progress and spans do so too."""
        self._log.ready()

    def api_call(self, name: str = "", *, idle_timeout: Duration = None) -> SpanContext:
        """A span around one call to the model. Each counts as an iteration.

        After `idle_timeout` with no progress it is cut, and raises `Stalled`.
        """
        limit = None if idle_timeout is None else seconds_argument("idle_timeout", idle_timeout)
        return Span(self._log, Kind.API_CALL, name, None, limit)

    def tool(
        self, name: str, quiet_for: Duration = None, *, idle_timeout: Duration = None
    ) -> SpanContext:
        """A span around a tool. While it is open, a silence of `quiet_for` is allowed.

        After `idle_timeout` with no progress it is cut, and raises `Stalled`.
        """
        limit = None if idle_timeout is None else seconds_argument("idle_timeout", idle_timeout)
        return Span(self._log, Kind.TOOL, name, seconds_argument("quiet_for", quiet_for), limit)

    def tool_result(self, name: str, arguments: object, result: object) -> None:
        """Report a finished step, for `repeat_limit`. Only a hash is kept. Never raises."""
        report_step(self, Source.AGENT, name, arguments, result)

    def waiting(self, description: str, limit: Duration = None) -> SpanContext:
        """A span around a wait for a person. The run's clocks pause, for at most `limit`."""
        return Span(self._log, Kind.WAIT, description, seconds_argument("limit", limit))

    @property
    def interrupted(self) -> bool:
        """Whether the run has been timed out or cancelled."""
        return self._log.interrupt.error is not None

    def checkpoint(self) -> None:
        """Raise `Interrupted` if the run has been interrupted, or `Stalled` in a cut span."""
        log = self._log
        if (scope := log.interrupt if log.steps is None else current_scope(log)).error:
            scope.check()

    def sleep_blocking(self, seconds: float) -> None:
        """Like `time.sleep`, but raises `Interrupted` as soon as the run is interrupted."""
        current_scope(self._log).sleep(seconds)

    def on_interrupt(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Call `callback` once when the run is interrupted. Gives a function that undoes this.

        It is called on the event loop if it was registered there, else in a thread. If it was
        registered inside a span, a cut of that span calls it too.
        """
        if not callable(callback):
            raise TypeError(f"on_interrupt needs a callable, not {type(callback).__name__}")
        log = self._log
        with log.lock:
            if (sink := log.sink) and (undo := current_scope(log).register(callback)):
                return undo
        if sink:
            sink.call_hook(callback)
        return lambda: None

    def follow(
        self, agent: Followable, *, counts_as: Literal["progress", "keepalive"] = "progress"
    ) -> None:
        """Watch an agent object through its own `get_activity_summary()` and `interrupt(reason)`.

        Pass `counts_as="keepalive"` for one that reports activity even while it hangs.
        """
        followed = FollowedAgent(agent, counts_as)
        if sink := self._log.sink:
            sink.follow(followed)

    def adopt(self, process: object) -> None:
        """Stop a subprocess, with its descendants, unless the run completes."""
        if sink := self._log.sink:
            sink.adopt(process)

    def snapshot(self) -> Activity:
        """The run's activity now."""
        return self._log.snapshot()


class _NoTracker(Tracker):
    """The tracker outside any run. Its log has no sink, which turns the other methods off."""

    __slots__ = ()

    def touch(self, description: str = "") -> None:
        pass

    keepalive = touch


class InheritedTracker(Tracker):
    """The tracker of a plain thread that a run started, which may go on to serve other runs.

    It never raises `Interrupted`, and keeps nothing of the run alive. Once the run is interrupted
    or over it reports to nobody, and `current` no longer gives it.
    """

    __slots__ = ("_interrupt", "_run_log")

    def __init__(self, log: ActivityLog, /) -> None:
        self._run_log = weakref.ref(log)
        self._interrupt = log.interrupt

    @property
    def _log(self) -> ActivityLog:  # type: ignore[override]
        log = self._run_log()
        return _UNREAD_LOG if log is None or log.sink is None or self.interrupted else log

    @property
    def interrupted(self) -> bool:
        return self._interrupt.error is not None

    def checkpoint(self) -> None:
        pass

    def sleep_blocking(self, seconds: float) -> None:
        NO_TRACKER.sleep_blocking(seconds)

    def api_call(self, *args: Any, **kwargs: Any) -> SpanContext:
        return _never_refused(super().api_call(*args, **kwargs))

    def tool(self, *args: Any, **kwargs: Any) -> SpanContext:
        return _never_refused(super().tool(*args, **kwargs))

    def waiting(self, *args: Any, **kwargs: Any) -> SpanContext:
        return _never_refused(super().waiting(*args, **kwargs))


def _never_refused(span: SpanContext) -> SpanContext:
    cast(Span, span).raises_interrupted = False
    return span


_LOCK = threading.RLock()
NO_TRACKER = _NoTracker(ActivityLog(time.monotonic, _LOCK, Interrupt(_LOCK)))
_UNREAD_LOG = ActivityLog(time.monotonic, _LOCK, Interrupt(_LOCK))
CURRENT: ContextVar[Tracker] = ContextVar("stallwatch.tracker", default=NO_TRACKER)


def current() -> Tracker:
    """The tracker of the run that this is called in, or one that does nothing."""
    tracker = CURRENT.get()
    if type(tracker) is InheritedTracker and tracker._log.sink is None:
        return NO_TRACKER
    return tracker


def log_of(tracker: Tracker) -> ActivityLog:
    return tracker._log


def current_scope(log: ActivityLog) -> Interrupt:
    """The interrupt of the block that the caller is in, or else the run's."""
    return log.interrupt if log.steps is None else scope_of(_innermost(), log.interrupt)


def counts_repeats(tracker: Tracker) -> bool:
    return tracker._log.step_counter is not None


def report_step(
    tracker: Tracker, source: Source, name: str, arguments: object, result: object
) -> None:
    log = tracker._log
    counter, sink = log.step_counter, log.sink
    if counter and sink and counter.report(source, name, arguments, result):
        sink.look_by(log.now())


def report_request(tracker: Tracker, body: object) -> None:
    """Count the steps that a model request is the first to show."""
    log = tracker._log
    counter, sink = log.step_counter, log.sink
    if counter and sink and counter.read_request(body):
        sink.look_by(log.now())


def on_interrupt_anywhere(tracker: Tracker, callback: Callable[[], object]) -> Callable[[], None]:
    """As `Tracker.on_interrupt`, for a quick callback that is safe in any thread.

    It is called even while the event loop is blocked, and so it can be what frees the loop.
    """
    log = tracker._log
    undo = log.sink and log.interrupt.register(callback, is_quick=True)
    return undo or tracker.on_interrupt(callback)


def caller_context() -> Context:
    """A copy of the current context variables, with no current tracker."""
    context = copy_context()
    if CURRENT.get() is not NO_TRACKER:
        context.run(CURRENT.set, NO_TRACKER)
    return context

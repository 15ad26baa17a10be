"""The agent's side: where it reports activity, and learns that it should stop.

Any thread writes, and the poll loop reads. `_progress` and `_alive` are replaced whole, so they
need no lock. Everything else is guarded by `_lock`, under which the runner also claims the final
state: a span is either entered before the verdict's last look, or refused.
"""

import threading
import time
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from math import inf
from types import FrameType
from typing import TYPE_CHECKING, Literal

from stallwatch._core.activity import Activity, Reading, Wait
from stallwatch._core.durations import Duration, seconds_argument
from stallwatch._core.errors import Interrupted
from stallwatch._core.text import as_text
from stallwatch._runtime.follow import Followable, Follower
from stallwatch._runtime.spans import Kind, Span, SpanContext, holding_frame, trail_entry
from stallwatch._runtime.stopping import Hooks, call_hook
from stallwatch._system.pool import in_pool_thread

if TYPE_CHECKING:
    from stallwatch._runtime.runner import Runner

_TRAIL = 8
_NEVER = (-inf, "")
_NO_SIGN = (-inf, "", None)


class Tracker:
    """The activity of one run. Get it from `stallwatch.current()`. Safe from any thread."""

    __slots__ = (
        "__weakref__",
        "_alive",
        "_api_calls",
        "_followers",
        "_hooks",
        "_interrupted",
        "_lock",
        "_max_iterations",
        "_now",
        "_progress",
        "_ready",
        "_runner",
        "_spans",
        "_started",
        "_trail",
        "_wait_began",
        "_waited",
        "_woken",
    )

    def __init__(
        self, now: Callable[[], float] = time.monotonic, max_iterations: int | None = None, /
    ) -> None:
        self._now = now
        self._max_iterations = max_iterations
        # Reentrant, because the collector can close a generator, and so a span, at any moment.
        self._lock = threading.RLock()
        self._runner: Runner | None = None  # None outside a run, and after one that ended itself.
        self._started = inf
        self._progress: tuple[float, str] = _NEVER
        # The third item is the progress that this sign followed, which orders the two.
        self._alive: tuple[float, str, object] = _NO_SIGN
        self._ready = self._interrupted = False
        self._spans: dict[Span, None] = {}
        self._trail: tuple[tuple[str, str, float], ...] = ()
        self._api_calls = 0
        self._wait_began = self._waited = 0.0
        self._followers: tuple[Follower, ...] = ()
        self._hooks: Hooks | None = None
        self._woken: threading.Event | None = None

    def touch(self, description: str = "") -> None:
        """Report progress: a stream delta, a step. Cheap enough for every token."""
        self._progress = (self._now(), description)

    def keepalive(self, description: str = "") -> None:
        """Report a sign of life that is not progress: a ping, a heartbeat."""
        self._alive = (self._now(), description, self._progress)

    def ready(self) -> None:
        """End the run's `starting` state. Progress and spans do so too."""
        with self._lock:
            if self._runner is not None and not self._ready:
                self._ready = True
                self.keepalive("ready")

    def api_call(self, name: str = "") -> SpanContext:
        """A span around one call to the model. Each counts as an iteration."""
        return Span(self, Kind.API_CALL, name, None)

    def tool(self, name: str, quiet_for: Duration = None) -> SpanContext:
        """A span around a tool. While it is open, a silence of `quiet_for` is allowed."""
        return Span(self, Kind.TOOL, name, seconds_argument("quiet_for", quiet_for))

    def waiting(self, description: str, limit: Duration = None) -> SpanContext:
        """A span around a wait for a person. The run's clocks pause, for at most `limit`."""
        return Span(self, Kind.WAIT, description, seconds_argument("limit", limit))

    @property
    def interrupted(self) -> bool:
        """Whether the run has been timed out or cancelled."""
        return self._interrupted

    def checkpoint(self) -> None:
        """Raise `Interrupted` if the run has been interrupted."""
        if self._interrupted:
            raise Interrupted

    def sleep_blocking(self, seconds: float) -> None:
        """Like `time.sleep`, but raises `Interrupted` as soon as the run is interrupted."""
        with self._lock:
            self.checkpoint()
            woken = self._woken = self._woken or threading.Event()
        woken.wait(min(seconds, threading.TIMEOUT_MAX))
        self.checkpoint()

    def on_interrupt(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Call `callback` once when the run is interrupted. Gives a function that undoes this.

        It is called on the event loop if it was registered there, else in a thread.
        """
        if not callable(callback):
            raise TypeError(f"on_interrupt needs a callable, not {type(callback).__name__}")
        with self._lock:
            runner = self._runner
            if runner is not None and not self._interrupted:
                return self._get_hooks().add(callback, on_loop=runner.engine.on_loop())
        if runner is not None:
            call_hook(runner, callback)
        return lambda: None

    def follow(
        self, agent: Followable, *, counts_as: Literal["progress", "keepalive"] = "progress"
    ) -> None:
        """Watch an agent object through its own `get_activity_summary()` and `interrupt(reason)`.

        Pass `counts_as="keepalive"` for one that reports activity even while it hangs.
        """
        follower = Follower(agent, counts_as)
        with self._lock:
            if (runner := self._runner) is None:
                return
            for known in self._followers:
                if known.agent is agent:
                    known.is_progress = follower.is_progress
                    return
            self._followers += (follower,)
            late = self._interrupted
        if late:
            follower.interrupt_late(runner)
        else:
            runner.wake()

    def adopt(self, process: object) -> None:
        """Stop a subprocess, with its descendants, unless the run completes."""
        from stallwatch._workers.process import AdoptedProcess

        if (runner := self._runner) is None:
            return
        adopted = AdoptedProcess(process, runner)
        with self._lock:
            if runner.is_going:
                self._get_hooks().adopt(adopted)
            elif self._interrupted:
                runner.post(runner.stop_late, adopted)

    def snapshot(self) -> Activity:
        """The run's activity now."""
        with self._lock:
            now = self._now()
            alive_at, progress_at, description = self._latest()
            count, most, tool = self._api_calls, self._max_iterations, None
            trail: tuple[str, ...] = ()
            if self._spans or self._trail:
                spans = list(self._spans)
                tool = next((span.name for span in spans if span.kind is Kind.TOOL), None)
                description = description or (spans[-1].label if spans else "")
                still_open = [(s.label, "open for", now - s.since) for s in spans[:_TRAIL]]
                trail = tuple(trail_entry(*e) for e in (*self._trail, *still_open)[-_TRAIL:])
            for follower in self._followers:
                seen = follower.seen
                count, most = max(count, seen.api_call_count), seen.max_iterations or most
                tool, description = tool or seen.tool, description or seen.description
        idle, stalled = max(now - alive_at, 0.0), max(now - progress_at, 0.0)
        return Activity(idle, stalled, description, tool, count, most, trail)

    # The rest is for the runtime. Methods that do not take the lock need it held.

    def _read(self, ready: bool) -> Reading:
        alive_at, progress_at, _ = self._latest()
        quiet, waits, has_children = [], [], False
        for span in list(self._spans):
            if span.kind is Kind.WAIT:
                waits.append(Wait(span.since, span.seconds, span.name))
            elif span.kind is Kind.CHILD:
                has_children = True
            elif span.seconds is not None:
                quiet.append((span.since, span.seconds))
        return Reading(
            self._started,
            alive_at,
            progress_at,
            ready,
            tuple(quiet),
            tuple(waits),
            self._waited,
            has_children,
        )

    def _latest(self) -> tuple[float, float, str]:
        """When the agent was last alive, when it last made progress, and what it last said."""
        alive_at, description, follows = self._alive
        progress = self._progress
        progress_at = progress[0]
        if follows is not progress:
            description = progress[1]
        if progress_at < self._started:
            progress_at = self._started
        for follower in self._followers:
            seen = follower.seen
            if seen.active_at > max(alive_at, progress[0]):
                alive_at, description = seen.active_at, seen.description
            if follower.is_progress:
                progress_at = max(progress_at, seen.active_at)
        return max(alive_at, progress_at), progress_at, as_text(description)

    def _is_ready(self, handshake: bool) -> bool:
        if self._ready or handshake:
            return self._ready
        return (
            self._progress is not _NEVER
            or bool(self._spans or self._trail)
            or any(f.is_progress and f.seen.active_at >= self._started for f in self._followers)
        )

    def _is_waiting(self) -> bool:
        return any(span.kind is Kind.WAIT for span in list(self._spans))

    def _get_hooks(self) -> Hooks:
        hooks = self._hooks = self._hooks or Hooks(self._lock)
        return hooks

    def _interrupt(self) -> None:
        self._interrupted = True
        if self._woken is not None:
            self._woken.set()

    def _paused_for(self) -> str | None:
        """The open span that has stopped the clocks, a wait before a child."""
        spans = [span for span in list(self._spans) if span.kind in (Kind.WAIT, Kind.CHILD)]
        first = min(spans, key=lambda span: span.kind is Kind.CHILD, default=None)
        if first is None:
            return None
        return first.name if first.kind is Kind.WAIT else "a child run"

    def _open(self, kind: Kind, name: str) -> Span | None:
        with self._lock:
            if self._interrupted:
                return None
            span = Span(self, kind, name, None)
            self._enter(span, None)
            return span

    def _enter(self, span: Span, frame: FrameType | None) -> None:
        with self._lock:
            self.checkpoint()
            if (runner := self._runner) is None:
                return
            span.since = self._now()
            if span.kind is Kind.API_CALL:
                self._api_calls += 1
            elif span.kind is Kind.WAIT and not self._is_waiting():
                self._wait_began = span.since
            if not runner.engine.on_loop() and not in_pool_thread():
                span.frame = holding_frame(frame)
            self._spans[span] = None
            self._alive = (span.since, span.label, self._progress)
        if span.kind is Kind.WAIT:
            runner.wake()

    def _exit(self, span: Span, failed: bool) -> None:
        with self._lock:
            if span not in self._spans:
                return
            del self._spans[span]
            span.frame, now, runner = None, self._now(), self._runner
            status = "failed after" if failed else "done in"
            self._trail = (*self._trail[1 - _TRAIL :], (span.label, status, now - span.since))
            if span.kind is Kind.WAIT and not self._is_waiting():
                self._waited += now - self._wait_began
            report = self.keepalive if failed and span.kind is Kind.API_CALL else self.touch
            report(f"{span.label} {'failed' if failed else 'finished'}")
        if span.on_exit is not None:
            span.on_exit(span)
        elif runner is not None and span.moves_deadlines:
            runner.wake()


class _NoTracker(Tracker):
    """The tracker outside any run. Having no runner turns the other methods off."""

    __slots__ = ()

    def touch(self, description: str = "") -> None:
        pass

    def keepalive(self, description: str = "") -> None:
        pass


NO_TRACKER = _NoTracker()
CURRENT: ContextVar[Tracker] = ContextVar("stallwatch.tracker", default=NO_TRACKER)


def current() -> Tracker:
    """The tracker of the run that this is called in, or one that does nothing."""
    return CURRENT.get()


def caller_context() -> Context:
    """A copy of the current context variables, with no current tracker."""
    context = copy_context()
    if CURRENT.get() is not NO_TRACKER:
        context.run(CURRENT.set, NO_TRACKER)
    return context

"""All that one agent has reported. Any thread writes it, and the poll loop reads it.

`progress` and `alive` are replaced whole, so they need no lock. The rest is guarded by `lock`,
under which a run also claims its final state. So a span is either entered before the look that
gives a verdict, or refused.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from math import inf
from types import FrameType
from typing import Protocol

from stallwatch._core.activity import Activity, Reading, Wait
from stallwatch._core.text import as_text
from stallwatch._system.threads import in_own_thread
from stallwatch._tracking.followed import FollowedAgent
from stallwatch._tracking.interrupt import Interrupt
from stallwatch._tracking.spans import Kind, Span, holding_frame, trail_entry

_TRAIL = 8
_NEVER = (-inf, "")
_NO_SIGN = (-inf, "", None)


class ActivitySink(Protocol):
    """Whoever supervises the agent. It hears only what cannot wait until it next reads the log.

    These are called in the agent's thread, with no lock held.
    """

    def on_loop(self) -> bool:
        """Whether the caller is on the supervisor's event loop."""

    def span_changed(self, span: Span) -> None:
        """A span has opened or closed in a way that can bring a deadline nearer."""

    def follow(self, followed: FollowedAgent) -> None: ...

    def adopt(self, process: object) -> None: ...

    def call_hook(self, callback: Callable[[], object]) -> None:
        """Call an `on_interrupt` callback in this thread."""


class ActivityLog:
    __slots__ = (
        "_api_calls",
        "_max_iterations",
        "_said_ready",
        "_trail",
        "_wait_began",
        "_waited",
        "alive",
        "excused_until",
        "followed",
        "interrupt",
        "lock",
        "now",
        "open_waits",
        "progress",
        "sink",
        "spans",
        "started",
    )

    def __init__(
        self,
        now: Callable[[], float],
        lock: AbstractContextManager[object],
        max_iterations: int | None = None,
    ) -> None:
        self.now = now
        self.lock = lock
        self.interrupt = Interrupt(lock)
        self.sink: ActivitySink | None = None
        """None before the agent starts, and after it has ended by itself. Spans then do nothing."""
        self.started = inf
        self.progress: tuple[float, str] = _NEVER
        self.alive: tuple[float, str, object] = _NO_SIGN
        """The last sign of life. Its third item is the progress it followed, which orders them."""
        self.spans: dict[Span, None] = {}
        """Those that are open, oldest first."""
        self.followed: tuple[FollowedAgent, ...] = ()
        self.excused_until: Callable[[], tuple[float, float]] | None = None
        """Up to when someone else is to blame for a lack of life, and for a lack of progress."""
        self.open_waits = self._api_calls = 0
        self._wait_began = self._waited = 0.0
        self._max_iterations = max_iterations
        self._said_ready = False
        self._trail: tuple[tuple[str, str, float], ...] = ()

    def ready(self) -> None:
        with self.lock:
            if self.sink is not None and not self._said_ready:
                self._said_ready = True
                self.alive = (self.now(), "ready", self.progress)

    def enter(self, span: Span, frame: FrameType | None) -> None:
        with self.lock:
            self.interrupt.check()
            if (sink := self.sink) is None:
                return
            span.since = self.now()
            if span.kind is Kind.API_CALL:
                self._api_calls += 1
            elif span.kind is Kind.WAIT:
                self._wait_began = self._wait_began if self.open_waits else span.since
                self.open_waits += 1
            if not sink.on_loop() and not in_own_thread():
                span.frame = holding_frame(frame)
            self.spans[span] = None
            self.alive = (span.since, span.label, self.progress)
        if span.kind is Kind.WAIT:
            sink.span_changed(span)

    def exit(self, span: Span, failed: bool) -> None:
        with self.lock:
            if span not in self.spans:
                return
            del self.spans[span]
            span.frame, now, sink = None, self.now(), self.sink
            status = "failed after" if failed else "done in"
            self._trail = (*self._trail[1 - _TRAIL :], (span.label, status, now - span.since))
            if span.kind is Kind.WAIT:
                self.open_waits -= 1
                self._waited += 0.0 if self.open_waits else now - self._wait_began
            description = f"{span.label} {'failed' if failed else 'finished'}"
            if failed and span.kind is Kind.API_CALL:  # Retries can fail for ever.
                self.alive = (now, description, self.progress)
            else:
                self.progress = (now, description)
        if span.on_exit is not None:
            span.on_exit(span)
        elif sink is not None and span.holds_deadlines_back:
            sink.span_changed(span)

    def is_ready(self, handshake: bool) -> bool:
        """With a handshake, only `ready` counts. Otherwise progress and spans do too."""
        if self._said_ready or handshake:
            return self._said_ready
        return (
            self.progress is not _NEVER
            or bool(self.spans or self._trail)
            or any(f.is_progress and f.seen.active_at >= self.started for f in self.followed)
        )

    def read(self, ready: bool) -> Reading:
        """What deadlines depend on. The caller holds the lock."""
        alive_at, progress_at, _ = self._latest()
        if self.excused_until is not None:
            alive_at, progress_at = map(max, (alive_at, progress_at), self.excused_until())
        quiet, waits, has_children = [], [], False
        for span in list(self.spans):  # A copy, as the collector can close a span at any moment.
            if span.kind is Kind.WAIT:
                waits.append(Wait(span.since, span.seconds, span.name))
            elif span.kind is Kind.CHILD:
                has_children = True
            elif span.seconds is not None:
                quiet.append((span.since, span.seconds))
        held = (tuple(quiet), tuple(waits), self._waited, has_children)
        return Reading(self.started, alive_at, progress_at, ready, *held)

    def snapshot(self) -> Activity:
        with self.lock:
            now = self.now()
            alive_at, progress_at, description = self._latest()
            count, most, tool = self._api_calls, self._max_iterations, None
            trail: tuple[str, ...] = ()
            if self.spans or self._trail:
                spans = list(self.spans)
                tool = next((span.name for span in spans if span.kind is Kind.TOOL), None)
                description = description or (spans[-1].label if spans else "")
                still_open = [(s.label, "open for", now - s.since) for s in spans[:_TRAIL]]
                trail = tuple(trail_entry(*e) for e in (*self._trail, *still_open)[-_TRAIL:])
            for followed in self.followed:
                seen = followed.seen
                count, most = max(count, seen.api_call_count), seen.max_iterations or most
                tool, description = tool or seen.tool, description or seen.description
        idle, stalled = max(now - alive_at, 0.0), max(now - progress_at, 0.0)
        return Activity(idle, stalled, description, tool, count, most, trail)

    def _latest(self) -> tuple[float, float, str]:
        """When the agent was last alive, when it last made progress, and what it last said."""
        alive_at, description, follows = self.alive
        progress = self.progress
        progress_at = max(progress[0], self.started)
        if follows is not progress:
            description = progress[1]
        for followed in self.followed:
            seen = followed.seen
            if seen.active_at > max(alive_at, progress[0]):
                alive_at, description = seen.active_at, seen.description
            if followed.is_progress:
                progress_at = max(progress_at, seen.active_at)
        return max(alive_at, progress_at), progress_at, as_text(description)

"""All that one agent has reported. Any thread writes it, and the poll loop reads it.

Its spans are guarded by `lock`, under which a run also claims its final state. So a span is either
entered before the look that gives a verdict, or refused.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import inf
from types import FrameType

from stallwatch._core.activity import (
    Activity,
    Clues,
    Quiet,
    Reading,
    Repeats,
    StepReading,
    Wait,
    Withheld,
)
from stallwatch._core.silences import Silences, silence_length
from stallwatch._core.text import as_text
from stallwatch._system.threads import in_own_thread
from stallwatch._tracking.activity_sink import ActivitySink
from stallwatch._tracking.interrupt import Interrupt
from stallwatch._tracking.repeats import StepCounter
from stallwatch._tracking.replies import ModelReplies
from stallwatch._tracking.signs import NEVER, Signs
from stallwatch._tracking.spans import Kind, Span, holding_frame, trail_entry
from stallwatch._tracking.steps import Step, Steps

_TRAIL = 8
_NO_REPEATS, _NONE_WITHHELD = Repeats(), Withheld()
_NO_CLUES, _REPORTED_NOTHING = Clues(), Clues(reported_nothing=True)
_TOO_SHORT_FOR_A_PAUSE = 0.01


@dataclass(slots=True, eq=False, repr=False)
class ActivityLog(Signs):
    interrupt: Interrupt
    max_iterations: int | None = None
    sink: ActivitySink | None = None
    """None before the agent starts, and after it has ended by itself. Spans then do nothing."""
    spans: dict[Span, None] = field(default_factory=dict)
    """Those that are open, oldest first."""
    open_waits: int = 0
    open_children: int = 0
    quiet_tools: Mapping[str, float] | None = None
    hidden_quiet_for: float | None = None
    """The silence that hidden work is allowed, unless `quiet_tools` names it."""
    shortest_limit: float = inf
    """Of those on a silence, and those of the steps that have begun."""
    step_counter: StepCounter | None = None
    excused_until: Callable[[], tuple[float, float]] | None = None
    """Up to when someone else is to blame for a lack of life, and for a lack of progress."""
    steps: Steps | None = None
    """None until a step limit is in use."""
    withheld: Withheld = _NONE_WITHHELD
    _let_go_at: float = -inf
    """When the agent was last free to go on. It is infinite while the agent is held back."""
    _open_quiet: int = 0
    _least_quiet: float = 0.0
    """Each of the `_open_quiet` spans allows at least this silence. It is 0 if there is none."""
    _replies: ModelReplies | None = None
    _said_ready: bool = False
    _api_calls: int = 0
    _trail: tuple[tuple[str, str, float], ...] = ()
    _wait_began: float = 0.0
    _waited: float = 0.0

    def ready(self) -> None:
        with self.lock:
            if self.sink is not None and not self._said_ready:
                self._said_ready = True
                self.note_life("ready", self.now())

    def hold_back(self) -> None:
        """Until `let_go`, the agent's silence is not its own, and is not measured."""
        with self.lock:
            if (now := self.now()) - self.progress[0] > self.harmless_gap:
                self.measure(now)
            self._let_go_at = inf

    def let_go(self) -> None:
        with self.lock:
            self._let_go_at = self.now()
            self._excuse_ended()

    def _excuse_ended(self) -> None:
        self.harmless_gap = min(self.harmless_gap, max(self.longest[0], self._least_quiet))

    def tell_resumed(self) -> None:
        if (sink := self.sink) is not None:
            sink.announce("resumed")

    def enter(self, span: Span, frame: FrameType | None, *, is_async: bool = False) -> None:
        with self.lock:
            if span.raises_interrupted:
                self.interrupt.check()
            if (sink := self.sink) is None or self.interrupt.error is not None:
                return
            now = self.now()
            span.since = now if span.began is None else span.began
            if span.kind is Kind.TOOL and (listed := self._listed(span.name)):
                span.seconds = max(span.seconds or 0.0, listed)
            elif span.is_hidden:
                span.seconds = self.hidden_quiet_for
            # It is no progress, but it may excuse the lack of it from here on.
            may_end_quiet = self.quiet_tools and self._replies and self._replies.tools
            last = self.progress if span.holds_deadlines_back or may_end_quiet else self.alive
            has_resumed = now - max(last[0], self.started) > self.harmless_gap and self.end_silence(
                now, is_progress=span.kind in (Kind.WAIT, Kind.CHILD)
            )
            was_quiet = self._replies is not None and self._leave_requested(self._replies, span)
            is_first_wait = span.kind is Kind.WAIT and not self.open_waits
            self._wait_began = now if is_first_wait else self._wait_began
            self._api_calls += span.kind is Kind.API_CALL
            if span.holds_deadlines_back and span not in self.spans:
                self._count_open(span, 1)
            if not is_async and not sink.on_loop() and not in_own_thread():
                span.frame = holding_frame(frame)
            if (self.steps is not None or span.idle_timeout) and (steps := sink.watch_steps()):
                span.begin_step(steps, frame, self._listed(span.name))
            self.spans[span] = None
            self.alive = (now, span.label, self.progress)
            if has_resumed:
                sink.announce("resumed")
            if is_first_wait:
                sink.announce("waiting")
        if span.kind is Kind.WAIT or was_quiet:
            sink.span_changed(span)

    def exit(self, span: Span, failed: bool) -> None:
        with self.lock:
            if span not in self.spans:
                return
            now, sink = self.now(), self.sink
            is_progress = not failed or span.kind is not Kind.API_CALL  # Retries can fail for ever.
            is_progress = is_progress if span.step is None else span.end_step(is_progress)
            last = self.progress if is_progress else self.alive
            has_resumed = now - last[0] > self.harmless_gap and self.end_silence(
                now, is_progress=is_progress
            )
            del self.spans[span]
            span.frame = None
            status = "failed after" if failed else "done in"
            self._trail = (*self._trail[1 - _TRAIL :], (span.label, status, now - span.since))
            if span.holds_deadlines_back:
                self._count_open(span, -1)
                self._excuse_ended()
            if span.kind is Kind.WAIT and not self.open_waits:
                self._waited, has_resumed = self._waited + now - self._wait_began, True
            description = f"{span.label} {'failed' if failed else 'finished'}"
            if is_progress:
                self.progress = (now, description)
            else:
                self.alive = (now, description, self.progress)
            if has_resumed:
                self.tell_resumed()
        if span.on_exit is not None:
            span.on_exit(span)
        elif sink is not None and span.holds_deadlines_back:
            sink.span_changed(span)

    def _count_open(self, span: Span, change: int) -> None:
        if span.kind is Kind.WAIT:
            self.open_waits += change
        elif span.kind is Kind.CHILD:
            self.open_children += change
        elif span.seconds is not None:
            least = min(self._least_quiet if self._open_quiet else inf, span.seconds)
            self._open_quiet += change
            self._least_quiet = least if self._open_quiet else 0.0

    def model_asked(self) -> None:
        """A model request is being sent, which may be a retry within one API call."""
        with self.lock:
            sink = self.sink if self._replies is not None and self._replies.asked() else None
        if sink is not None:
            sink.span_changed(Span(self, Kind.API_CALL, "", None))

    def model_answered(self, rate_limit: int | None, retry_after: float | None) -> None:
        """A reply's headers are in. `rate_limit` is its status, if it is one."""
        with self.lock:
            if self.sink is not None and (rate_limit or self._replies):
                self._replies = self._replies or ModelReplies()
                self._replies.answered(self.now(), rate_limit, retry_after)

    def model_requested(self, tools: tuple[str, ...]) -> None:
        """A reply that asked for tools is complete."""
        with self.lock:
            if self.sink is not None:
                if self.quiet_tools:
                    self.measure(self.now())
                begun = {span.name for span in list(self.spans) if span.kind is Kind.TOOL}
                replies = self._replies = self._replies or ModelReplies()
                # Any that are still there come from a call that overlapped this one.
                names = dict.fromkeys((*replies.tools, *tools))
                replies.tools = tuple(name for name in names if name not in begun)
                replies.requested_at = self.now()

    def _leave_requested(self, replies: ModelReplies, span: Span) -> bool:
        """True if `span` ends the silence that `quiet_tools` allowed for a requested tool."""
        if span.kind not in (Kind.API_CALL, Kind.TOOL):
            return False
        ended = replies.moved_on(span.name if span.kind is Kind.TOOL else None)
        if was_quiet := any(map(self._listed, ended)):
            # As at the end of a tool's span, or the progress limit could be overdue at once.
            self.progress = (span.since, span.label)
            self._excuse_ended()
        return was_quiet

    def _listed(self, tool: str) -> float | None:
        return self.quiet_tools.get(tool) if self.quiet_tools else None

    def is_ready(self, handshake: bool) -> bool:
        """With a handshake, only `ready` counts. Otherwise progress and spans do too."""
        if self._said_ready or handshake:
            return self._said_ready
        return (
            self.progress is not NEVER
            or bool(self.spans or self._trail)
            or any(f.is_progress and f.seen.active_at >= self.started for f in self.followed)
            or any(probe.progress_at >= self.started for probe in self.probes)
        )

    def read(self, ready: bool, excused: bool = True) -> Reading:
        """What deadlines depend on. The caller holds the lock."""
        alive_at, progress_at, _ = self.latest()
        quiet, waits, hidden = [], [], ""
        for span in list(self.spans):  # A copy, as the collector can close a span at any moment.
            if span.kind is Kind.WAIT:
                waits.append(Wait(span.since, span.seconds, span.name))
            elif span.seconds is not None:
                is_listed = span.is_hidden or span.seconds == self._listed(span.name)
                quiet.append(Quiet(span.since, span.seconds, is_listed))
                hidden = span.name if span.is_hidden else hidden
        if (replies := self._replies) is None:
            nothing = self.progress is NEVER and self.alive[0] == -inf and not self.followed
            nothing = nothing and progress_at <= self.started
            retry_at, clues = -inf, _REPORTED_NOTHING if nothing else _NO_CLUES
        else:
            for seconds in filter(None, map(self._listed, replies.tools)):
                quiet.append(Quiet(replies.requested_at, seconds, is_listed=True))
            retry_at, clues = replies.retry_at, replies.clues(progress_at, bool(self.spans))
        if hidden:
            clues = clues._replace(hidden_tool=hidden)
        if excused and self.excused_until is not None:
            alive_at, progress_at = map(max, (alive_at, progress_at), self.excused_until())
        held = (tuple(quiet), tuple(waits), self._waited, self.open_children > 0)
        repeats = self.step_counter.repeats if self.step_counter else _NO_REPEATS
        steps = () if self.steps is None else tuple(self.read_steps(retry_at).values())
        rest = (retry_at, clues, steps, repeats, self.withheld)
        return Reading._make((self.started, alive_at, progress_at, ready, *held, *rest))

    def longest_until(self, now: float) -> tuple[Silences, float]:
        return self._longest_of(now, *self.latest()[:2])

    def _longest_of(
        self, now: float, alive_at: float, progress_at: float
    ) -> tuple[Silences, float]:
        sink, free_at = self.sink, self._let_go_at
        if sink is None or self.open_waits or self.open_children or free_at == inf:
            return self.longest, inf
        if free_at > progress_at:
            alive_at, progress_at = max(alive_at, free_at), free_at
        idle, stalled, allowed = now - alive_at, now - progress_at, 0.0
        quiet: tuple[Quiet, ...] = ()
        if self._open_quiet or self._replies:
            reading = self.read(True, False)
            quiet, allowed, alive_at = (
                reading.quiet,
                reading.quiet_for,
                max(alive_at, reading.retry_at),
            )
        if stalled > _TOO_SHORT_FOR_A_PAUSE or quiet or self._replies:
            idle = silence_length(alive_at, now, quiet, pauses := sink.pauses())
            stalled = silence_length(progress_at, now, quiet, pauses)
        life, progress = self.longest
        return (idle if idle > life else life, stalled if stalled > progress else progress), allowed

    def read_steps(self, retry_at: float) -> dict[Step, StepReading]:
        """A followed agent's progress has no context, so it counts for all the steps."""
        times = (followed.seen.active_at for followed in self.followed if followed.is_progress)
        return self.steps.read(retry_at, max(times, default=-inf)) if self.steps else {}

    def snapshot(self, *, is_last: bool = False) -> Activity:
        """With `is_last`, the silences that are under way end here."""
        with self.lock:
            now = self.now()
            alive_at, progress_at, said = self.latest()
            idle = now - alive_at if now > alive_at else 0.0
            stalled = now - progress_at if now > progress_at else 0.0
            longest = self.longest
            if idle > longest[0] or (is_last and stalled > longest[1]):
                longest = self._longest_of(now, alive_at, progress_at)[0]
                self.longest = longest if is_last else self.longest
            description = as_text(said)
            count, most, tool = self._api_calls, self.max_iterations, None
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
        repeats = self.step_counter.repeats.length if self.step_counter else 0
        return Activity(idle, stalled, description, tool, count, most, trail, repeats, longest[0])

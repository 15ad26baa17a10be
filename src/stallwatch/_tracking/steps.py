"""The model calls and tools of a run that can be cut one by one, and whose report is whose.

Nothing here exists for a run until it has a step limit. A report is written to the innermost step
of its context alone, with no lock. The steps around that one learn of it when they are read.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar, Token
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from types import FrameType
from typing import Protocol

from stallwatch._core.activity import StepLimit, StepReading
from stallwatch._core.pauses import Credit
from stallwatch._core.steps import Cut, Stalled
from stallwatch._tracking.interrupt import Interrupt
from stallwatch._tracking.role import ROLE, Role

INNERMOST: ContextVar["Step | None"] = ContextVar("stallwatch.step", default=None)
"""The step that was last entered in this context. It may have ended, or be another run's."""


class Form(Enum):
    BLOCK = auto()  # A `with` block, which is cut with all that began inside it.
    REQUEST = auto()  # A model request. It is cut alone, and no step is inside it.
    REPORTED = auto()  # A span between two hooks of a framework, which offer no way to cut it.
    PAUSE = auto()  # A wait or a child run.


class Cutter(Protocol):
    """Whoever acts on the steps. It is called in any thread."""

    def opened(self, shortest: float) -> None: ...
    def cut_stalled(self, pauses: Credit, now: float, in_thread: int | None = None) -> None: ...
    def closed(self) -> None: ...
    def announce(self, cut: Cut, label: str) -> Stalled | None: ...


@dataclass(slots=True, eq=False, repr=False)
class Step:
    form: Form
    label: str = ""
    tool: str | None = None
    first: StepLimit | None = None
    later: StepLimit | None = None
    """Its limits before and after its first progress."""
    allows: StepLimit | None = None
    """A silence that it has announced, which the steps around it allow too."""
    owner: "Steps | None" = None
    """None unless it is open."""
    outer: "Step | None" = None
    is_workers_call: bool = False
    """It is no tool, and began in a plain thread, which may be a worker that serves any tool."""
    scope: Interrupt = field(init=False)
    counts_from: float = -inf
    progress_at: float = -inf
    unread_since: float | None = None
    error: Stalled | None = None
    """Set once it has itself been cut."""
    has_lost_work: bool = False
    """Whether its cut, or that of a step inside it, found a request, process or hook to stop."""
    spared_at: float = -inf
    """When `observe_only` withheld its cut. Its limit rests until it is heard from again."""
    token: "Token[Step | None] | None" = None
    has_moved: bool = False
    """It ended in another context than it began in, where it is still the innermost."""
    thread_id: int = 0
    generator: FrameType | None = None
    """The generator that holds it open, which may be suspended at a `yield`."""
    task: "asyncio.Task[object] | None" = None
    """The task to cancel. Only that task's loop changes this, and the next two."""
    cancels_before: int = 0
    is_cancelled: bool = False
    reader: "asyncio.Task[object] | None" = None
    """The task that waits for a request which can be cut with no cancellation."""

    @property
    def shortest(self) -> float:
        return min((limit.seconds for limit in (self.first, self.later) if limit), default=inf)

    def lose_work(self) -> None:
        """So do the steps around it that have been cut with it."""
        self.has_lost_work |= self.error is not None
        if self.outer is not None:
            self.outer.lose_work()

    def pause(self) -> None:
        """Nobody is reading the request's body, so its clock stops, with that of its call."""
        if (owner := self.owner) is not None:
            self.unread_since = owner.now()

    def resume(self) -> None:
        if (owner := self.owner) is not None and (paused := self.unread_since) is not None:
            heard_at, outer = max(self.progress_at, owner.progress_at), self.outer
            for step in (self, outer) if outer and outer.tool is None else (self,):
                since = max(step.counts_from, step.progress_at, heard_at)
                step.counts_from = owner.now() - max(paused - since, 0.0)
            self.unread_since = None

    def enter_task(self) -> None:
        """From now until `leave_task`, a cut cancels the current task, if there is one."""
        self.thread_id = threading.get_ident()
        self.task = asyncio.current_task() if asyncio._get_running_loop() else None
        self.cancels_before = self.task.cancelling() if self.task else 0

    def leave_task(self) -> bool:
        """Take our cancellation back. True if there was one, and nobody else has asked for one."""
        task, was_cancelled = self.task, self.is_cancelled
        self.task, self.is_cancelled = None, False
        return was_cancelled and task is not None and task.uncancel() <= self.cancels_before


@dataclass(slots=True, eq=False, repr=False)
class Steps:
    """Those of one run. The run's lock guards it, apart from the times of reports."""

    now: Callable[[], float]
    lock: AbstractContextManager[object]
    interrupt: Interrupt
    cutter: Cutter
    first_token: StepLimit | None
    call_idle: StepLimit | None
    tool_idle: StepLimit | None
    progress_at: float = -inf
    """The last report that was made outside any step, which counts for all."""
    workers_at: float = -inf
    """The last progress of the calls that plain threads have finished outside any step."""
    open: dict[Step, None] = field(default_factory=dict)
    """Oldest first, so each comes after those around it."""

    def around(self, step: Step | None) -> Step | None:
        """The first of `step` and those around it that is open in this run."""
        while step is not None and step.owner is not self:
            step = step.outer
        return step

    def report(self, step: Step | None, now: float) -> None:
        (self.around(step) or self).progress_at = now

    def set_limits(self, step: Step, own: float | None) -> None:
        """Give a block or a request its limits. `own` is its span's `idle_timeout`."""
        if own is not None:
            step.first = step.later = step.allows = StepLimit(own)
        elif step.tool is None:
            step.first, step.later = self.first_token, self.call_idle
        else:
            step.first = step.later = self.tool_idle

    def enter(self, step: Step, within: Step | None) -> None:
        with self.lock:
            outer = self.around(within)
            if outer is not None and outer.form is Form.REQUEST:
                outer = self.around(outer.outer)
            step.scope = Interrupt(self.lock, within=scope_of(within, self.interrupt))
            if step.form is Form.REQUEST and outer and outer.tool is None and outer.allows:
                # The call's own limit takes their place, and its cut may not reach a plain thread.
                own = None if step.scope.is_within(outer.scope) else outer.allows
                step.first = step.later = own
            step.owner, step.outer, step.counts_from = self, outer, self.now()
            step.is_workers_call = step.tool is None and ROLE.get() is Role.THREAD
            self.open[step] = None
        if step.form is not Form.PAUSE:
            step.token = INNERMOST.set(step)
        if step.shortest < inf:
            self.cutter.opened(step.shortest)

    def leave(self, step: Step, *, is_progress: bool) -> None:
        with self.lock:
            if step.owner is not self:
                return
            del self.open[step]
            step.owner = step.generator = step.reader = None
            step.scope.end()
            outer, now = self.around(step.outer), self.now()
            latest = now if is_progress else step.progress_at
            if outer is not None:
                outer.progress_at = max(outer.progress_at, latest)
                if _carries(step, outer) and not is_progress:  # A retry begins afresh.
                    outer.counts_from, outer.progress_at = now, -inf
                elif _runs_tool(step, outer):
                    outer.counts_from = now
            elif step.form is Form.PAUSE:
                self.progress_at = now
            elif step.is_workers_call:
                self.workers_at = max(self.workers_at, latest)
        token, step.token = step.token, None
        if token is not None and step.scope.error is not None:
            step.has_moved = not _is_of_this_context(token)
        inner = INNERMOST.get()
        while inner is not None and inner is not step:
            inner = inner.outer
        if inner is step and step.form is not Form.REQUEST:
            INNERMOST.set(step.outer)
        if step.shortest < inf:
            self.cutter.closed()

    def read(self, retry_at: float, followed_at: float) -> dict[Step, StepReading]:
        """Those that have a limit and are not cut yet, innermost first. Needs the lock."""
        steps, readings, for_all_at = list(self.open), {}, max(self.progress_at, followed_at)
        all_paused = any(step.form is Form.PAUSE and step.outer is None for step in steps)
        heard: dict[Step | None, float] = {}
        allowed: dict[Step | None, list[StepLimit]] = {}
        paused: set[Step | None] = set()
        running_tools: set[Step] = set()
        workers_at = self.workers_at
        for step in reversed(steps):
            outer = self.around(step.outer)
            progress_at = max(step.progress_at, heard.get(step, -inf))
            heard[outer] = max(progress_at, heard.get(outer, -inf))
            if outer is None and step.is_workers_call:
                workers_at = max(workers_at, progress_at)  # It may be for any tool before it.
            allows = [*allowed.get(step, ()), *filter(None, [step.allows])]
            allowed.setdefault(outer, []).extend(sorted(allows, key=_length)[-1:])
            if step.form is Form.PAUSE or step in paused or (outer and _holds_up(step, outer)):
                paused.add(outer)
            elif outer and _runs_tool(step, outer):
                running_tools.add(outer)
            if step.shortest == inf or step.scope.error is not None:
                continue
            is_block = step.form is Form.BLOCK
            outside_at = for_all_at if step.tool is None else max(for_all_at, workers_at)
            limit = step.first if progress_at == -inf else step.later
            if is_block and progress_at == -inf and outside_at > step.counts_from:
                # A report from outside may or may not have been this call's first content.
                limit = max(filter(None, (step.first, step.later)), key=_length)
            since = max(step.counts_from, progress_at, outside_at)
            is_paused = step in paused or step in running_tools or (all_paused and is_block)
            readings[step] = StepReading(
                max(since, retry_at) if is_block and step.tool is None else since,
                limit and max([limit, *allows], key=_length),
                step.shortest,
                is_paused or step.unread_since is not None or since < step.spared_at,
            )
        return readings


def _is_of_this_context(token: Token[Step | None]) -> bool:
    innermost = INNERMOST.get()
    try:
        INNERMOST.reset(token)
    except ValueError:
        return False
    INNERMOST.set(innermost)
    return True


def _length(limit: StepLimit) -> float:
    return limit.seconds


def _carries(step: Step, outer: Step) -> bool:
    """Whether a request stands in for the call around it, so that its SDK can retry it."""
    return step.form is Form.REQUEST and outer.tool is None and outer.allows is None


def _runs_tool(step: Step, outer: Step) -> bool:
    """Whether a call has stopped to run a tool, which is no silence of the model's."""
    return step.tool is not None and outer.tool is None


def _holds_up(step: Step, outer: Step) -> bool:
    """Whether a request stops the clock of the call around it."""
    is_unread = step.unread_since is not None and outer.tool is None
    return is_unread or (_carries(step, outer) and step.shortest < inf)


def scope_of(step: Step | None, run: Interrupt) -> Interrupt:
    """The interrupt for code inside `step`: that of the nearest block, or else the run's.

    A block that was cut still counts after its end, for the jobs and tasks that it has left behind.
    A plain thread may be a worker that serves other steps too, so only its own blocks count for it.
    """
    only_in = threading.get_ident() if ROLE.get() is Role.THREAD else None
    while step is not None and run.error is None:
        is_live = step.owner is not None or (step.scope.error is not None and not step.has_moved)
        is_own = step.form is Form.BLOCK and only_in in (None, step.thread_id)
        if is_own and is_live and step.scope.is_within(run):
            return step.scope
        step = step.outer
    return run


def scopes_around(step: Step | None, run: Interrupt) -> Iterator[Interrupt]:
    while step is not None:
        yield step.scope
        step = step.outer
    yield run

"""The state of one run, and the lock under which it changes.

Nothing else assigns a state, and this takes each one from the lifecycle table. The table has no
way out of a final state, so the first ending that is claimed stands for good.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from stallwatch._core.activity import Activity, Reading
from stallwatch._core.deadlines import Deadline
from stallwatch._core.lifecycle import Reason, State, Step, transition
from stallwatch._core.steps import Cut
from stallwatch._tracking.activity_log import ActivityLog
from stallwatch._tracking.interrupt import Interrupt
from stallwatch._tracking.tracker import NO_TRACKER, log_of

_INTERRUPTED = (State.TIMED_OUT, State.CANCELLED)
# Every run reads these, and before Python 3.12 an enum's member is slow to look up.
_QUEUED, _STARTING = State.QUEUED, State.STARTING
_LAUNCH, _READY, _COMPLETE = Step.LAUNCH, Step.READY, Step.COMPLETE
_NO_LOG = log_of(NO_TRACKER)


class Ending(NamedTuple):
    """Why and when a final state was claimed, and what the agent was doing then."""

    reason: Reason | None
    verdict: Deadline | None
    at: float
    activity: Activity
    longest_without_progress: float


class RunState:
    """Safe from any thread."""

    __slots__ = ("_handshake", "_state", "ending", "in_review", "lock", "log", "started", "stopped")

    def __init__(self, now: Callable[[], float], max_iterations: int | None, handshake: bool):
        # Reentrant, because the collector can close a generator, and so a span, at any moment.
        self.lock = threading.RLock()
        self.log = ActivityLog(now, self.lock, Interrupt(self.lock), max_iterations)
        self.started: float | None = None
        self.ending: Ending | None = None
        self.stopped: float | None = None
        """When the stop that followed its ending was over."""
        self.in_review = False
        """The agent has ended by itself, and nothing may be claimed until that is confirmed."""
        self._state = _QUEUED
        self._handshake = handshake

    @property
    def value(self) -> State:
        # `touch` makes an agent ready without taking the lock, so that step is derived when read.
        state = self._state
        if state is _STARTING and self.log.is_ready(self._handshake):
            return transition(state, _READY) or state
        return state

    @property
    def was_interrupted(self) -> bool:
        return self._state in _INTERRUPTED

    def launch(self, *, ready: bool) -> bool:
        """False if the run has ended in the queue."""
        with self.lock:
            if (state := transition(self._state, _LAUNCH)) is None:
                return False
            self._state = (ready and transition(state, _READY)) or state
            self.started = self.log.started = self.log.now()
            return True

    def claim(self, reason: Reason | None, verdict: Deadline | None) -> bool:
        """Take the final state that `reason` leads to. False if it does not apply now."""
        with self.lock:
            state = transition(self.value, reason or _COMPLETE)
            if state is None or self.in_review:
                return False
            self._state = state
            log, activity = self.log, self.log.snapshot(is_last=True)
            self.ending = Ending(reason, verdict, log.now(), activity, log.longest[1])
            return True

    def claim_for(self, cut: Cut) -> bool:
        """The agent has ended of this cut, so the run is described as it was then."""
        with self.lock:
            verdict = Deadline(self.log.now(), cut.reason, cut.limit, cut.field)
            if claimed := self.claim(cut.reason, verdict):
                longest, without_progress = self.log.longest
                activity = replace(cut.activity, longest_silence=longest)
                self.ending = Ending(cut.reason, verdict, verdict.at, activity, without_progress)
            return claimed

    def read(self, *, excused: bool = True) -> Reading:
        """What the run's deadlines depend on."""
        with self.lock:
            return self.log.read(self.value is not _STARTING, excused)

    def forget_agent(self) -> None:
        """The run is over, and a handle that someone keeps must not keep the agent alive."""
        self.log.followed, self.log.steps = (), None
        self.log = _NO_LOG

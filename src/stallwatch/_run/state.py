"""The state of one run, and its journal, under whose lock the state changes.

Nothing else assigns a state, and this takes each one from the lifecycle table. The table has no
way out of a final state, so the first ending that is claimed stands for good.
"""

from typing import NamedTuple

from stallwatch._core.activity import Activity, Reading
from stallwatch._core.deadlines import Verdict
from stallwatch._core.lifecycle import Reason, State, Step, transition
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.owner import Owner

_INTERRUPTED = (State.TIMED_OUT, State.CANCELLED)


class Ending(NamedTuple):
    """Why and when a final state was claimed, and what the agent was doing then."""

    reason: Reason | None
    verdict: Verdict | None
    at: float
    activity: Activity
    longest_without_progress: float
    tools: tuple[str, ...]
    """Those that were under way, unless it completed."""


class RunState:
    """Safe from any thread."""

    __slots__ = ("_handshake", "_state", "ending", "in_review", "journal", "started", "stopped")

    def __init__(self, journal: Journal, handshake: bool) -> None:
        self.journal = journal
        self.started: float | None = None
        self.ending: Ending | None = None
        self.stopped: float | None = None
        """When the stop that followed its ending was over."""
        self.in_review = False
        """The agent has ended by itself, and nothing may be claimed until that is confirmed."""
        self._state = State.QUEUED
        self._handshake = handshake

    @property
    def value(self) -> State:
        # `touch` makes an agent ready without taking the lock, so that step is derived when read.
        state = self._state
        if state is State.STARTING and self.journal.is_ready(self._handshake):
            return transition(state, Step.READY) or state
        return state

    @property
    def is_undecided(self) -> bool:
        """Whether a final state can still be claimed."""
        return self.ending is None and not self.in_review

    @property
    def was_interrupted(self) -> bool:
        return self._state in _INTERRUPTED

    def launch(self, owner: Owner, *, ready: bool) -> bool:
        """False if the run has ended in the queue."""
        with self.journal.lock:
            if (state := transition(self._state, Step.LAUNCH)) is None:
                return False
            self._state = (ready and transition(state, Step.READY)) or state
            self.started = self.journal.start(owner)
            return True

    def claim(self, reason: Reason | None, verdict: Verdict | None) -> bool:
        """Take the final state that `reason` leads to. False if it does not apply now."""
        with self.journal.lock:
            state = transition(self.value, reason or Step.COMPLETE)
            if state is None or self.in_review:
                return False
            self._state = state
            activity, stalled = self.journal.last_snapshot(verdict.activity if verdict else None)
            names = (activity.current_tool, *self.journal.tools_under_way()) if reason else ()
            tools = tuple(dict.fromkeys(filter(None, names))) if names else ()
            self.ending = Ending(reason, verdict, self.journal.now(), activity, stalled, tools)
            return True

    def read(self, *, excused: bool = True) -> Reading:
        """What the run's deadlines depend on."""
        with self.journal.lock:
            return self.journal.read(is_ready=self.value is not State.STARTING, excused=excused)

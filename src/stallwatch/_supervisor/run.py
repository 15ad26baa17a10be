"""The gateway's handle on a run."""

from collections.abc import Mapping
from typing import Any, Generic

from stallwatch._core import messages
from stallwatch._core.activity import Activity
from stallwatch._core.durations import Duration, seconds_argument
from stallwatch._core.lifecycle import Liveness, Reason, State
from stallwatch._core.limits import Limits
from stallwatch._core.outcome import Outcome, T_co
from stallwatch._sessions.turn import Turn


class Run(Generic[T_co]):
    """A run, from `Supervisor.start` or `Supervisor.runs`."""

    __slots__ = ("__weakref__", "_run", "_turn")

    def __init__(self, turn: Turn) -> None:
        self._turn, self._run = turn, turn.run

    @property
    def id(self) -> str:
        """Unique, also among processes."""
        return self._run.id

    @property
    def session(self) -> str | None:
        """The session's name, also for a run on a lease."""
        return self._run.session

    @property
    def state(self) -> State:
        """Final as soon as it is claimed, which is before the stop has ended."""
        return self._run.state.value

    @property
    def activity(self) -> Activity:
        """The tracker's snapshot: now, or when the final state was claimed."""
        return self._run.activity

    @property
    def liveness(self) -> Liveness:
        """Unlike the outcome's, this is updated when a late exit arrives."""
        return self._run.liveness

    @property
    def limits(self) -> Limits:
        """The limits in effect, after merging with the settings."""
        return self._run.plan.limits

    @property
    def metadata(self) -> Mapping[str, Any]:
        """What the gateway passed as `metadata`."""
        return self._run.metadata

    @property
    def summary(self) -> str:
        """One line for /status, safe to show in a chat."""
        with self._run.journal.lock:
            run, reading = self._run.snapshot(), self._run.state.read()
        now, words = self._run.services.clock.now(), run.plan.words
        if run.state is State.QUEUED:
            return messages.queued_summary(words, now - self._turn.created, self._turn.waiting_for)
        age = 0.0 if run.started is None else now - run.started
        if run.state is State.RUNNING and (reading.waits or reading.has_children):
            return messages.paused_summary(words, age, run.activity, reading)
        age = age if run.outcome is None else run.outcome.elapsed
        reason = run.ending and run.ending.reason
        return messages.summary(words, run.state, reason, age, run.activity, run.liveness)

    def cancel(self) -> bool:
        """Cancel the run, from any thread. True only for the call that ended it."""
        return self._run.end(Reason.REQUESTED)

    def extend(self, duration: Duration) -> bool:
        """Let no limit end it for this long from now, from any thread. False if it has ended."""
        seconds = seconds_argument("duration", duration)
        with self._run.journal.lock:
            if self._run.state.ending is not None:
                return False
            self._run.journal.extend(seconds or 0.0)
            return True

    async def wait(self) -> Outcome[T_co]:
        """Wait for the outcome. Cancelling this leaves the run alone."""
        if self._run.outcome is None and not self._run.services.on_loop():
            raise RuntimeError("Run.wait() must be awaited on its supervisor's event loop")
        return await self._run.wait()

    def __repr__(self) -> str:
        return f"<Run {self.id} of session {self.session!r}: {self.summary}>"


def handle(turn: Turn) -> Run[Any]:
    """The one `Run` of a turn. It is made on demand, as `Supervisor.run` needs none."""
    run: Run[Any] = turn.handle or Run(turn)
    if turn.run.worker is not None:
        turn.handle = run
    return run

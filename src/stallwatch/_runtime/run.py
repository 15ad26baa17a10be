"""The gateway's handle on a run."""

from collections.abc import Mapping
from typing import Any, Generic

from stallwatch._core import messages
from stallwatch._core.activity import Activity
from stallwatch._core.lifecycle import Liveness, Reason, State
from stallwatch._core.limits import Limits
from stallwatch._core.outcome import Outcome, T_co
from stallwatch._runtime.runner import Runner


class Run(Generic[T_co]):
    """A run, from `Supervisor.start` or `Supervisor.runs`."""

    __slots__ = ("__weakref__", "_runner")

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @property
    def id(self) -> str:
        """Unique, also among processes."""
        return self._runner.id

    @property
    def session(self) -> str | None:
        """The session's name, also for a run on a lease."""
        return self._runner.session

    @property
    def state(self) -> State:
        """Final as soon as it is claimed, which is before the stop has ended."""
        return self._runner.state

    @property
    def activity(self) -> Activity:
        """The tracker's snapshot: now, or when the final state was claimed."""
        return self._runner.activity

    @property
    def liveness(self) -> Liveness:
        """Unlike the outcome's, this is updated when a late exit arrives."""
        return self._runner.liveness

    @property
    def limits(self) -> Limits:
        """The limits in effect, after merging with the settings."""
        return self._runner.limits

    @property
    def metadata(self) -> Mapping[str, Any]:
        """What the gateway passed as `metadata`."""
        return self._runner.metadata

    @property
    def summary(self) -> str:
        """One line for /status, safe to show in a chat."""
        runner = self._runner
        now, waiting_for, state = runner.engine.clock.now(), runner.waiting_for, runner.state
        if state is State.QUEUED:
            return messages.queued_summary(now - runner.created, waiting_for)
        age = 0.0 if runner.started is None else now - runner.started
        if state is State.RUNNING and (subject := runner.tracker._paused_for()) is not None:
            return messages.paused_summary(age, runner.activity, subject)
        age = age if runner.outcome is None else runner.outcome.elapsed
        return messages.summary(state, runner.reason, age, runner.activity, runner.liveness)

    def cancel(self) -> bool:
        """Cancel the run, from any thread. True only for the call that ended it."""
        return self._runner.end(Reason.REQUESTED)

    async def wait(self) -> Outcome[T_co]:
        """Wait for the outcome. Cancelling this leaves the run alone."""
        if self._runner.outcome is None and not self._runner.engine.on_loop():
            raise RuntimeError("Run.wait() must be awaited on its supervisor's event loop")
        return await self._runner.wait()

    def __repr__(self) -> str:
        return f"<Run {self.id} of session {self.session!r}: {self.summary}>"


def handle(runner: Runner) -> Run[Any]:
    """The one `Run` of a runner. It is made on demand, as `Supervisor.run` needs none."""
    run: Run[Any] = runner.handle or Run(runner)
    if runner.worker is not None:
        runner.handle = run
    return run

"""What a run does with the reports that cannot wait for its next look. Called in any thread."""

from collections.abc import Callable
from functools import partial
from math import inf
from types import FrameType
from typing import Literal, Protocol

from stallwatch._core.pauses import Credit, PausesOfOthers
from stallwatch._run.cuts import StepCutter
from stallwatch._run.hooks import ThreadHook, call_hook, interrupt_text
from stallwatch._run.jobs import RunningJobs
from stallwatch._run.observers import Announcing
from stallwatch._run.poll import PollLoop
from stallwatch._run.stop import Stop
from stallwatch._tracking.followed import FollowedAgent
from stallwatch._tracking.interrupt import Interrupt
from stallwatch._tracking.spans import Span
from stallwatch._tracking.steps import Steps
from stallwatch._tracking.tracker import current_scope
from stallwatch._workers.process.adopted import AdoptedProcess, Adoptions


class Reported(Announcing, Protocol):
    pauses: Credit
    poll: PollLoop | None
    stop: Stop | None


class RunSink:
    """The `ActivitySink` of a run. The run's lock guards the processes and jobs that it keeps."""

    __slots__ = ("adopted", "cutter", "jobs", "run")

    def __init__(self, run: Reported) -> None:
        self.run = run
        self.adopted: Adoptions | None = None
        self.cutter: StepCutter | None = None
        self.jobs: RunningJobs | None = None

    def on_loop(self) -> bool:
        return self.run.services.on_loop()

    def span_changed(self, span: Span) -> None:
        log = self.run.state.log
        since = span.since if span in log.spans else log.now()
        self.look_by(since + min(self.run.plan.first_look or inf, span.seconds or inf))

    def look_by(self, when: float) -> None:
        if (poll := self.run.poll) is not None:
            self.run.services.post(poll.look_by, when)

    def pauses(self) -> Credit:
        pauses, ongoing = self.run.pauses, self.run.services.monitor.ongoing_pause()
        if ongoing is None:
            return pauses
        of_others = pauses if isinstance(pauses, PausesOfOthers) else PausesOfOthers(pauses, [])
        return of_others._replace(ongoing=ongoing)

    def announce(self, kind: Literal["waiting", "resumed"]) -> None:
        if self.run.state.ending is None:
            self.run.announce_soon(kind)

    def watch_steps(self) -> Steps:
        with self.run.state.lock:
            if self.cutter is None:
                self.cutter = StepCutter(self.run, self.look_by)
                self.run.state.log.steps = self.cutter.steps
            return self.cutter.steps

    def follow(self, followed: FollowedAgent) -> None:
        state = self.run.state
        with state.lock:
            log, late = state.log, state.was_interrupted
            for known in log.followed:
                if known.agent is followed.agent:
                    known.is_progress = followed.is_progress
                    return
            if log.sink is self:
                log.followed += (followed,)
        interrupt = partial(followed.agent.interrupt, interrupt_text(state))
        if not late:
            self.look_by(log.now())
        elif self.on_loop():
            ThreadHook(self.run, interrupt).stop()
        else:  # Whoever follows it is about to run it, so this cannot wait.
            self.call_hook(interrupt)

    def adopt(self, process: object) -> None:
        adopted = self._adopt(AdoptedProcess(process, self.run), Stop.add_late)
        self._stop_with(current_scope(self.run.state.log), adopted)

    def hold_process(self, process: object, scope: Interrupt | None = None) -> Callable[[], object]:
        adopted = self._adopt(AdoptedProcess(process, self.run), Stop.add_within_grace)
        if (undo := self._stop_with(scope, adopted)) is None:
            return adopted.holds.pop

        def release() -> None:
            undo()
            if scope is not None and scope.error is None:  # Or it is the run's until it is gone.
                adopted.holds.pop()

        return release

    def _stop_with(
        self, scope: Interrupt | None, adopted: AdoptedProcess
    ) -> Callable[[], None] | None:
        """Have the cut of a block stop a process. Gives the way to undo that."""
        state = self.run.state
        if scope is None or scope is state.log.interrupt:
            return None

        def stop() -> None:
            if not state.was_interrupted:  # The run's own stop sees to it.
                adopted.stop_without_loop()

        if (undo := scope.register(stop, is_quick=True)) is None:
            stop()
        return undo

    def _adopt(
        self, new: AdoptedProcess, join: Callable[[Stop, AdoptedProcess], None]
    ) -> AdoptedProcess:
        """`join` adds it to a stop that has begun. Gives the run's one record of the process."""
        run, state = self.run, self.run.state
        with state.lock:
            if state.ending is not None and not state.was_interrupted:
                return new
            self.adopted = self.adopted or Adoptions()
            adopted = self.adopted.add(new)
            if adopted is new and state.was_interrupted:
                run.services.post(new.stop if run.stop is None else partial(join, run.stop, new))
            return adopted

    def trace_process(self, pid: int) -> None:
        with self.run.state.lock:
            adopted = self.adopted and self.adopted.get(pid)
        if adopted:
            adopted.trace()

    def begin_job(self, caller: FrameType) -> Callable[[], None]:
        with self.run.state.lock:
            jobs = self.jobs or RunningJobs(self.run)
            if self.run.state.ending is None:
                self.jobs = jobs
            return jobs.begin(caller)

    def call_hook(self, callback: Callable[[], object]) -> None:
        call_hook(self.run, callback)

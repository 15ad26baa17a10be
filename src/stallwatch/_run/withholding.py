"""Under `observe_only`: telling of a verdict or a cut, in place of acting on it."""

from stallwatch._core import messages
from stallwatch._core.deadlines import Deadline, withheld_after
from stallwatch._core.lifecycle import Liveness, Reason, State
from stallwatch._core.steps import Cut
from stallwatch._run.observers import Announcing


def withhold(run: Announcing, verdict: Deadline, cut: Cut) -> None:
    """From any thread. `cut` says where the agent is. Without new progress nothing is told."""
    state = run.state
    with state.lock:
        reading = state.read()
        if state.ending is not None or state.in_review or reading.awaits_progress:
            return
        state.log.withheld = withheld_after(verdict, reading, state.log.now())
        if verdict.reason is Reason.REPETITION and (counter := state.log.step_counter):
            counter.go_on()
        facts = (verdict.reason, verdict, cut.activity, Liveness.EXITED, run.plan)
        run.announce_soon("would_time_out", messages.ending(State.TIMED_OUT, *facts), cut)

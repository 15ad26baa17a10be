"""When one step of an agent has stalled, and the error that tells the agent so."""

from math import inf
from typing import NamedTuple

from stallwatch._core.activity import Activity, StepReading
from stallwatch._core.lifecycle import Reason
from stallwatch._core.pauses import Credit


class Cut(NamedTuple):
    """Why a step was cut, and where the agent was. It explains a run that ends of it."""

    reason: Reason
    limit: float
    field: str | None
    activity: Activity = Activity()
    stack: str = ""
    run_id: str = ""


class Stalled(TimeoutError):
    """Raised inside an agent when one model call or tool has been cut. The run goes on."""

    _cut: Cut | None = None


def step_deadline(step: StepReading, pauses: Credit) -> float:
    """When it is cut if it stays silent. It is infinite unless a limit is running."""
    if step.limit is None or step.is_paused:
        return inf
    return step.since + step.limit.seconds + pauses.credit(step.since, step.limit.seconds)


def next_look(step: StepReading, pauses: Credit, now: float) -> float:
    """A report wakes nothing, although it can end a pause or begin a phase with a shorter limit."""
    return min(step_deadline(step, pauses), now + step.shortest)


def after_steps(at: float, steps: tuple[StepReading, ...], pauses: Credit) -> float:
    """A run's verdict that falls due `at` waits for the limits that were running by then."""
    ends = (step_deadline(step, pauses) for step in steps if step.since <= at)
    return max([at, *(end for end in ends if end < inf)])


def stalled(cut: Cut, text: str) -> Stalled:
    error = Stalled(text)
    error._cut = cut
    return error


def cut_behind(error: BaseException | None) -> Cut | None:
    """The cut that an error leads to, through causes, contexts and groups."""
    waiting, seen = [error], set()
    while waiting:
        if (each := waiting.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, Stalled) and each._cut is not None:
            return each._cut
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        waiting += [each.__context__, *members, each.__cause__]
    return None

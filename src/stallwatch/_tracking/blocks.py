"""A `with` block as a step: its limits on the way in, and `Stalled` on the way out."""

from asyncio import CancelledError
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from types import FrameType

from stallwatch._core.activity import StepLimit
from stallwatch._core.steps import Stalled
from stallwatch._tracking.steps import INNERMOST, Form, Step, Steps


def enter_block(
    steps: Steps,
    label: str,
    tool: str | None,
    own: float | None,
    quiet: StepLimit | None,
    frame: FrameType | None,
) -> Step:
    step = Step(Form.BLOCK, label, tool, generator=_generator_holding(frame))
    steps.set_limits(step, own)
    if quiet is not None and quiet.seconds > (own or 0.0):
        step.allows = quiet
    step.enter_task()
    steps.enter(step, INNERMOST.get())
    return step


def raise_if_cut(step: Step, error: BaseException | None) -> None:
    """At the end of a block. One that has finished in spite of its cut keeps its result."""
    cancel_is_ours = step.leave_task()
    if step.error is None or isinstance(error, Stalled):
        return
    if isinstance(error, Exception) or (cancel_is_ours and isinstance(error, CancelledError)):
        raise step.error from error


def _generator_holding(frame: FrameType | None) -> FrameType | None:
    """A generator that `contextlib` drives holds nothing: the block that uses it does."""
    while frame is not None:
        is_generator = frame.f_code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR)
        if not (_is_contextlib(frame) or (is_generator and _is_contextlib(frame.f_back))):
            return frame if is_generator else None
        frame = frame.f_back
    return None


def _is_contextlib(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__") == "contextlib"

"""Cutting the steps of a run that have stalled, and leaving the rest of the run alone."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf

from stallwatch._core.activity import StepLimit
from stallwatch._core.deadlines import Deadline
from stallwatch._core.durations import format_duration
from stallwatch._core.lifecycle import Reason
from stallwatch._core.pauses import Credit
from stallwatch._core.steps import Cut, Stalled, stalled, step_deadline
from stallwatch._run.hooks import ThreadHook, call_hook
from stallwatch._run.observers import Announcing
from stallwatch._run.withholding import withhold
from stallwatch._system.stacks import awaited_frames, format_frames, task_stack, thread_frames
from stallwatch._system.threads import on_loop, post
from stallwatch._tracking.interrupt import Hook
from stallwatch._tracking.steps import Step, Steps


class StepCutter:
    """The `Cutter` of a run. It exists only once the run has a use for it."""

    def __init__(self, run: Announcing, look_by: Callable[[float], None]) -> None:
        self._run, self._look_by = run, look_by
        self._held: float | None = None
        log, limits = run.state.log, run.plan.limits
        first_token, call_idle, tool_idle = (
            StepLimit(seconds, field) if (seconds := getattr(limits, field)) else None
            for field in ("first_token_timeout", "call_idle_timeout", "tool_idle_timeout")
        )
        self.steps = Steps(
            log.now, log.lock, log.interrupt, self, first_token, call_idle, tool_idle
        )

    def opened(self, shortest: float) -> None:
        if shortest < (self._held or inf):
            with (log := self._run.state.log).lock:
                log.shortest_limit = min(log.shortest_limit, shortest)
            self._run.services.post(self._hold, shortest)
        self._look_by(self.steps.now() + shortest)

    def closed(self) -> None:
        """A verdict of the run's may have been waiting for that step."""
        log = self._run.state.log
        self._look_by(max(log.progress[0], log.started) + (self._run.plan.shortest_silence or inf))

    def _hold(self, limit: float) -> None:
        """Have the monitor notice a pause that matters to so short a limit."""
        if self._run.state.ending is None and limit < (self._held or inf):
            self._run.services.monitor.hold(limit)
            self.release()
            self._held = limit

    def release(self) -> None:
        self._run.services.monitor.release(self._held)
        self._held = None

    def cut_stalled(self, pauses: Credit, now: float, in_thread: int | None = None) -> None:
        """From any thread, with no lock held. `in_thread` spares the tasks that are waiting."""
        state, due = self._run.state, []
        with state.lock:
            if state.ending is not None or state.in_review:
                return
            activity = None
            # Innermost first, and each is stopped only after all have been judged.
            for step, reading in state.log.read_steps(state.read().retry_at).items():
                if reading.limit is None or step_deadline(reading, pauses) > now:
                    continue
                if in_thread is not None and not _blocks(step, in_thread):
                    continue
                if _is_at_yield(step):
                    step.counts_from = now
                    continue
                activity = replace(activity or state.log.snapshot(), current_tool=step.tool)
                cut = Cut(Reason.STALLED, *reading.limit, activity, _stack(step))
                due.append((step, cut))
            fired, is_withheld = [], False
            for step, cut in due:
                # After one cut that is withheld, the next is told only if progress comes between.
                step.error = None if is_withheld else self.announce(cut, step.label)
                if step.error is None:
                    step.spared_at, is_withheld = now, True
                else:
                    fired.append((step, step.scope.fire(step.error)))
            for step, hooks in fired:
                if hooks:
                    step.lose_work()
        for step, hooks in fired:
            self._stop(step, hooks)

    def announce(self, cut: Cut, label: str) -> Stalled | None:
        """Tell of a cut, which is a sign of life. Gives the agent's error, unless it is spared."""
        run, log = self._run, self._run.state.log
        if run.plan.limits.observe_only:
            withhold(run, Deadline(log.now(), cut.reason, cut.limit, cut.field), cut)
            return None
        cut = cut._replace(run_id=run.id)
        run.announce_soon("stalled", "", cut)
        log.note_life(f"{label} failed", log.now())
        if cut.reason is not Reason.STALLED:
            return stalled(cut, f"The {label} was stopped for {cut.reason}.")
        limit = format_duration(cut.limit)
        return stalled(cut, f"The {label} stalled: it was stopped after {limit} with no progress.")

    def _stop(self, step: Step, hooks: list[Hook]) -> None:
        run = self._run
        for hook in hooks:
            if hook.is_quick:
                call_hook(run, hook.callback)
            elif hook.loop is run.services.loop:
                call = partial(run.services.callbacks.call, run.context, call_hook, run)
                run.services.post(call, hook.callback)
            else:
                ThreadHook(run, hook.callback).stop()
        if (task := step.task) is not None:
            if on_loop(task.get_loop()):
                _cancel(step)
            else:
                post(task.get_loop(), _cancel, step)


def _cancel(step: Step) -> None:
    """On the task's loop. The task is suspended inside the step, so that is where this arrives."""
    if (task := _task_inside(step)) is not None:
        if task is not step.task:
            step.task, step.cancels_before = task, task.cancelling()
        step.is_cancelled = task.cancel()


def _task_inside(step: Step) -> "asyncio.Task[object] | None":
    """A generator may be resumed by another task than the one in which it entered the step."""
    task, frame = step.task, step.generator
    if task is None or frame is None:
        return task
    tasks = asyncio.all_tasks(task.get_loop()) if task.done() else {task}
    return next((each for each in tasks if frame in awaited_frames(each.get_coro())), None)


def _is_at_yield(step: Step) -> bool:
    frame = step.generator
    return frame is not None and frame.f_back is None and _task_inside(step) is None


def _blocks(step: Step, thread_id: int) -> bool:
    task = step.task or step.reader
    is_running = task is None or asyncio.current_task(task.get_loop()) is task
    return step.thread_id == thread_id and is_running


def _stack(step: Step) -> str:
    task = _task_inside(step) or step.reader
    if task is None or asyncio.current_task(task.get_loop()) is task:
        return format_frames(thread_frames(step.thread_id))
    return task_stack(task)

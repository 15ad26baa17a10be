"""The stop of one run: everything that has to end with it, side by side and within the budget."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from stallwatch._core.errors import Interrupted
from stallwatch._core.lifecycle import Liveness, Reason
from stallwatch._runtime.strays import stray_calls
from stallwatch._system.clock import Timer
from stallwatch._system.log import log
from stallwatch._workers.base import Stoppable, Worker

if TYPE_CHECKING:
    from stallwatch._runtime.runner import Runner
    from stallwatch._workers.process import AdoptedProcess

Hook = Callable[[], object]

_HEAD_START = 0.1


class Hooks:
    """What an agent has registered for its own interrupt. Its tracker's lock guards it."""

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self.callbacks: dict[object, tuple[Hook, bool]] = {}
        self.adopted: list[AdoptedProcess] = []
        self._lock = lock
        self._prune_at = 16

    def add(self, callback: Hook, *, on_loop: bool) -> Callable[[], None]:
        key = object()
        self.callbacks[key] = (callback, on_loop)

        def remove() -> None:
            with self._lock:
                self.callbacks.pop(key, None)

        return remove

    def adopt(self, process: "AdoptedProcess") -> None:
        if len(self.adopted) >= self._prune_at:
            self.adopted = [each for each in self.adopted if not each.gone()]
            self._prune_at = 2 * len(self.adopted) + 16
        self.adopted.append(process)


def call_hook(runner: "Runner", hook: Hook) -> None:
    """Call an agent's callback in this thread. An awaitable that it gives goes to the loop."""
    try:
        result = hook()
    except KeyboardInterrupt:
        if runner.engine.on_loop():
            raise
    except Interrupted:
        pass
    except BaseException as error:
        log("error", "callback_failed", run_id=runner.id, error=error)
    else:
        if inspect.isawaitable(result):
            runner.post(runner.call_out, lambda: result)


class ThreadHook(Stoppable):
    """A callback in a thread. The stop waits for it, so that it cannot hit the next run."""

    abandonable = True

    def __init__(self, runner: "Runner", hook: Hook) -> None:
        super().__init__()
        self.liveness = Liveness.EXITED  # It is no part of the agent.
        self.on_begun: Callable[[], None] | None = None
        self._runner = runner
        self._hook = hook
        self._context = runner.context.copy()

    def stop(self) -> None:
        try:
            self._runner.engine.pool.submit(self._work, self._report)
        except RuntimeError as error:
            log("error", "callback_failed", run_id=self._runner.id, error=error)
            self.stopped = True

    def _work(self) -> None:
        if self.on_begun is not None:
            self._runner.post(self.on_begun)
        self._context.run(call_hook, self._runner, self._hook)

    def _report(self) -> None:
        self.stopped = True
        self._runner.post(self._runner.changed)


class Stop:
    """Made in any thread as the final state is claimed. From `begin` on it is the loop's."""

    __slots__ = (
        "_begun",
        "_children",
        "_first",
        "_grace_ends",
        "_hooks",
        "_late",
        "_runner",
        "_timers",
        "_worker",
        "parts",
    )

    def __init__(self, runner: "Runner", worker: Worker, adopted: Iterable[Stoppable]) -> None:
        self._runner = runner
        self._worker: Worker | None = worker  # Until it has been told to stop.
        self._begun = False
        self.parts: list[Stoppable] = [worker, *adopted]
        self._late: list[Stoppable] = []
        self._hooks: list[Hook] = []
        self._first: list[ThreadHook] = []
        self._children: list[Runner] = []
        self._timers: list[Timer] = []

    def prepare_interrupt(self, hooks: Hooks | None) -> str:
        """Gather all that the interrupt must reach. Gives the stack, as it is before that."""
        runner, tracker = self._runner, self._runner.tracker
        assert self._worker is not None
        strays = stray_calls(runner, list(tracker._spans))
        self.parts += strays
        for hook, on_loop in hooks.callbacks.values() if hooks else ():
            if on_loop:
                self._hooks.append(hook)
            else:
                self.parts.append(ThreadHook(runner, hook))
        for follower in tracker._followers:
            # This goes before the worker's stop, as cancelling a task makes the agent return.
            part = ThreadHook(runner, follower.interrupter(runner))
            part.on_begun = self._limit_head_start
            self._first.append(part)
            self.parts.append(part)
        return "\n".join([self._worker.stack(), *(stray.stack for stray in strays)])

    def begin(self, children: Iterable["Runner"]) -> None:
        runner, engine = self._runner, self._runner.engine
        self._children = list(children)
        for child in reversed(self._children):
            child.end(Reason.PARENT)
        for hook in self._hooks:
            engine.events.call(runner.context, call_hook, runner, hook)
        self._hooks.clear()
        for part in self.parts[1:]:
            part.stop()
        self._grace_ends = engine.clock.now() + runner.limits.interrupt_grace
        self._stop_worker()
        self._begun = True
        engine.clock.expect(self._all_stopped, max(part.patience for part in self.parts))
        if self._children:
            self._at(engine.clock.now() + runner.limits.stop_budget, self._leave_children)

    def add_late(self, part: Stoppable) -> None:
        """The stop does not wait for this, as its budget began earlier. Liveness tells of it."""
        self._late.append(part)
        part.stop()

    def advance(self) -> bool:
        """Do what has become possible. True when there is nothing more to wait for."""
        if not self._begun:
            return False
        self._stop_worker()
        if not self._all_stopped() or any(child.outcome is None for child in self._children):
            return False
        for timer in self._timers:
            timer.cancel()
        self._timers.clear()
        return True

    @property
    def liveness(self) -> Liveness:
        found = Liveness.EXITED
        for part in self.parts + self._late:
            if part.liveness is Liveness.LIVE:
                return Liveness.LIVE
            if part.liveness is Liveness.UNVERIFIABLE:
                found = Liveness.UNVERIFIABLE
        return found

    def _stop_worker(self) -> None:
        if self._worker is not None and all(part.stopped for part in self._first):
            worker, self._worker = self._worker, None
            worker.stop()
            if not self._all_stopped() and self._runner.ended_at is None:
                self._at(self._grace_ends, self.abandon)

    def _all_stopped(self) -> bool:
        return all(part.stopped for part in self.parts)

    def _at(self, when: float, callback: Callable[[], None]) -> None:
        self._timers.append(self._runner.engine.clock.call_at(when, callback))

    def _limit_head_start(self) -> None:
        if self._worker is not None:
            self._timers.append(self._runner.loop.call_later(_HEAD_START, self._end_head_start))

    def _end_head_start(self) -> None:
        self._first.clear()
        self._runner.changed()

    def abandon(self) -> None:
        for part in self.parts:
            part.stopped = part.stopped or part.abandonable
        self._runner.changed()

    def _leave_children(self) -> None:
        self._children.clear()
        self._runner.changed()

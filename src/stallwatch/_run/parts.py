"""What has to end with a run besides its worker and its processes: callbacks, and its work."""

import inspect
import threading
from asyncio import Task
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from types import FrameType

from stallwatch._core.errors import Interrupted
from stallwatch._core.lifecycle import Liveness
from stallwatch._core.text import one_line
from stallwatch._system.callbacks import Callbacks
from stallwatch._system.clock import Timer
from stallwatch._system.log import log
from stallwatch._system.process_table import is_running
from stallwatch._system.stacks import format_frames, thread_frames
from stallwatch._system.threads import on_loop, post
from stallwatch._system.waits import context_of
from stallwatch._tracking.awaited import is_sure_of
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.place import Callback
from stallwatch._tracking.scope import Kind, Scope
from stallwatch._tracking.strands import Strand
from stallwatch._workers.base import Host, Stoppable

_FIRST_LOOK = 0.01
_THEIR_TURN = 0.08
_MOST_NAMES = 100
# Their frames go on from one job to the next, and so say nothing of this one.
_POOLS = ("threading", "concurrent.futures.", "anyio.")


class CallbackCall(Stoppable):
    """One call of a cut's callback. A stop waits for one in a thread, lest it hit the next run."""

    abandonable = True

    def __init__(self, host: Host, callback: Callback) -> None:
        super().__init__()
        self.liveness = Liveness.EXITED  # It is no part of the agent.
        self._host, self._callback, self._context = host, callback, host.context.copy()
        self._once = threading.Lock()

    def stop(self) -> None:
        if not self._once.acquire(blocking=False):
            return
        loop, is_quick = self._callback.loop, self._callback.is_quick
        loop = None if loop is None or loop.is_closed() else loop
        self.stopped = is_quick or loop is not None
        if is_quick or (loop is not None and on_loop(loop)):
            self._call()
        elif loop is not None:
            post(loop, self._call)
        else:
            try:
                self._host.services.in_thread(self._call, self._returned)
            except RuntimeError as error:
                log("error", "callback_failed", run_id=self._host.id, error=error)
                self.stopped = True

    def stop_without_loop(self) -> None:
        if self._callback.is_quick or self._callback.loop is not self._host.services.loop:
            self.stop()

    def _call(self) -> None:
        self._context.run(self._call_and_log, self._callback.function)

    def _call_and_log(self, function: Callable[[], object]) -> None:
        services = self._host.services
        try:
            result = function()
        except KeyboardInterrupt:
            if services.on_loop():
                raise
        except Interrupted:
            pass
        except BaseException as error:
            log("error", "callback_failed", run_id=self._host.id, error=error)
        else:
            if inspect.isawaitable(result):
                loop = self._callback.loop or services.loop
                callbacks = services.callbacks if loop is services.loop else Callbacks(loop)
                post(loop, callbacks.call, self._context, lambda: result)

    def _returned(self) -> None:
        self.stopped = True
        self._host.changed()


class Awaited(Stoppable):
    """The tasks, jobs and threads that the turn was waiting for, and any thread that is in a block.

    Cancelling the agent does not end them all, so the run is live until they have ended.
    """

    abandonable = True

    def __init__(self, host: Host) -> None:
        cut = host.journal.tree.root.cut
        assert cut is not None
        self._host, self._cut = host, cut
        self._calls: list[CallbackCall] = []
        self._holders = _holders(host.journal)
        self._timer: Timer | None = None
        self._watched: Strand | None = None
        self._given_up = self._agent_has_ended = False
        # What the turn comes to wait for later is its clean-up. The worker cancels the agent.
        agent = host.journal.owner.runners() if host.journal.owner else []
        self._to_cancel = [each for each in cut.work.own() if each.ref() not in agent]

    @property
    def liveness(self) -> Liveness:  # type: ignore[override]
        return Liveness.LIVE if self._is_live() else Liveness.EXITED

    def _is_live(self) -> bool:
        with self._host.journal.lock:
            scopes = list(self._host.journal.tree.in_threads)
            return bool(self._cut.work.unfinished()) or any(map(self._is_waited_for, scopes))

    def _is_waited_for(self, scope: Scope) -> bool:
        if scope.kind is Kind.JOB:
            return scope.shared is None and self._cut.is_for(scope)
        is_workers = scope.shared is not None and scope.shared.inbox is not None
        is_unseen_work = scope.is_block and not is_workers
        return scope in self._holders and (scope.cut is not None or is_unseen_work)

    @property
    def stopped(self) -> bool:
        # Until the agent has ended, its cancellation may yet show more that it was waiting for.
        is_quiet = self._agent_has_ended and all(call.stopped for call in self._calls)
        return self._given_up or (is_quiet and not self._is_live())

    @stopped.setter
    def stopped(self, value: bool) -> None:
        self._given_up = value

    def stop(self) -> None:
        if self._is_live():
            self._look_in(_FIRST_LOOK)

    def agent_has_ended(self) -> None:
        if not self._agent_has_ended:
            self._agent_has_ended = True
            self._cancel_tasks()
            self._look(_FIRST_LOOK, tells=False)

    def _look_in(self, delay: float) -> None:
        self._timer = self._host.services.real_clock.call_later(delay, partial(self._look, delay))

    def _look(self, delay: float, *, tells: bool = True) -> None:
        """Nothing tells of a thread's end, or of a span whose last callback a framework skips."""
        journal = self._host.journal
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if delay >= _THEIR_TURN:
            self._cancel_tasks()
        with journal.lock:
            due = journal.tree.cut_again(journal.tree.root)
        for callback in due:
            self._calls.append(call := CallbackCall(self._host, callback))
            call.stop()
        self._holders = {
            scope: frame
            for scope, frame in self._holders.items()
            if (place := scope.place) and frame in thread_frames(place.thread)
        }
        if self._is_live():
            self._look_in(min(delay * 2, 1))
            self._watch_last_task()
        elif tells:
            self._host.changed()

    def _watch_last_task(self) -> None:
        """Most stops are over within a few turns of the loop, and should not wait for a timer."""
        *_, strand = None, *self._cut.work.unfinished()
        task, loop = strand and strand.ref(), self._host.services.loop
        if strand is not self._watched and isinstance(task, Task) and task.get_loop() is loop:
            self._watched, context = strand, context_of(task).copy()
            task.add_done_callback(lambda _: self._look(_FIRST_LOOK), context=context)

    def _cancel_tasks(self) -> None:
        """Cancellation does not pass `asyncio.wait`, a queue, or the edge of an event loop.

        Whoever waits there may cancel its tasks itself, so it has a moment to do that first.
        """
        while self._to_cancel:
            runner = self._to_cancel.pop().ref()
            if isinstance(runner, Task) and not runner.done():
                post(runner.get_loop(), _cancel_unless_cancelled, runner)
            elif isinstance(runner, Future):  # A job in its pool's queue then never begins.
                runner.cancel()

    def left_running(self) -> tuple[str, ...]:
        journal = self._host.journal
        with journal.lock:
            names = [strand.name for strand in self._cut.work.left_running()]
            started = journal.tree.strands.processes
            processes = list(started.items()) if started else []
        names += [f"process {name}" for process, (name, _) in processes if is_running(process)]
        return tuple(one_line(name) for name in names[:_MOST_NAMES])


def _cancel_unless_cancelled(task: "Task[object]") -> None:
    if not task.cancelling():
        task.cancel()


def thread_stacks(journal: Journal) -> list[str]:
    """Where each of its jobs is, and each of its threads that is in a span."""
    stacks: dict[int, str] = {}
    for scope, holder in _holders(journal).items():
        if not (place := scope.place) or not is_sure_of(journal, scope.author):
            continue
        if holder in (frames := thread_frames(place.thread)):
            at = frames.index(holder)
            if scope.kind is Kind.JOB:
                stack = f"  In a thread pool:\n{format_frames(frames[at + 1 :])}"
            else:
                stack = f"  In another thread:\n{format_frames(frames[at:])}"
            stacks.setdefault(place.thread, stack)  # The oldest scope is the outermost.
    return list(dict.fromkeys(stacks.values()))


def _holders(journal: Journal) -> dict[Scope, FrameType]:
    """For each scope in a thread, the innermost call that began it and is still running."""
    found = {}
    running: dict[int, list[FrameType]] = {}
    for scope in list(journal.tree.in_threads):
        is_shared_job = scope.kind is Kind.JOB and scope.shared is not None
        if scope.place is None or is_shared_job:
            continue
        if (thread := scope.place.thread) not in running:
            running[thread] = thread_frames(thread)
        frame = next((each for each in scope.frames or () if each in running[thread]), None)
        if frame is not None and not frame.f_globals.get("__name__", "").startswith(_POOLS):
            found[scope] = frame
    return found

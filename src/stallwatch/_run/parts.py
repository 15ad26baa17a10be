"""What has to end with a run besides its worker and its processes: callbacks, and threads."""

import inspect
import threading
from collections.abc import Callable
from types import FrameType

from stallwatch._core.errors import Interrupted
from stallwatch._core.lifecycle import Liveness
from stallwatch._system.callbacks import Callbacks
from stallwatch._system.log import log
from stallwatch._system.stacks import format_frames, thread_frames
from stallwatch._system.threads import on_loop, post
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.place import Callback
from stallwatch._tracking.scope import Kind, Scope
from stallwatch._workers.base import Host, Stoppable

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


class Threads(Stoppable):
    """The run's jobs, and the threads of the agent's own that are in a span.

    Cancelling the agent does not end them, so the run is live until they have left. A job that is
    still in its pool's queue is not one of these: it may never begin.
    """

    abandonable = True

    def __init__(self, host: Host) -> None:
        self._host, self._given_up = host, False
        self._holders = _holders(host.journal)

    @property
    def liveness(self) -> Liveness:  # type: ignore[override]
        scopes = self._host.journal.in_threads()
        is_live = any(scope.kind is Kind.JOB or scope in self._holders for scope in scopes)
        return Liveness.LIVE if is_live else Liveness.EXITED

    @property
    def stopped(self) -> bool:
        return self._given_up or self.liveness is Liveness.EXITED

    @stopped.setter
    def stopped(self, value: bool) -> None:
        self._given_up = value

    def stop(self, delay: float = 0.01) -> None:
        """The interrupt is all that can be done. But as it passes through a framework, that may
        skip the hook which ends a span, so the threads are also looked at now and then.
        """
        before, self._holders = self._holders, {}
        for scope, frame in before.items():
            if scope.is_open and scope.place and frame in thread_frames(scope.place.thread):
                self._holders[scope] = frame
        services = self._host.services
        if self._holders:
            services.real_clock.call_later(delay, lambda: self.stop(min(delay * 2, 1)))
        elif before:
            services.post(self._host.changed)


def thread_stacks(journal: Journal) -> list[str]:
    """Where each of the threads is that `Threads` would wait for."""
    stacks: dict[int, str] = {}
    for scope, holder in _holders(journal).items():
        if scope.place and holder in (frames := thread_frames(scope.place.thread)):
            at = frames.index(holder)
            if scope.kind is Kind.JOB:
                stack = f"  In a thread pool:\n{format_frames(frames[at + 1 :])}"
            else:
                stack = f"  In another thread:\n{format_frames(frames[at:])}"
            stacks.setdefault(scope.place.thread, stack)  # The oldest scope is the outermost.
    return list(dict.fromkeys(stacks.values()))


def _holders(journal: Journal) -> dict[Scope, FrameType]:
    """For each scope in a thread, the innermost call that began it and is still running."""
    found, running = {}, dict[int, list[FrameType]]()
    for scope in journal.in_threads():
        if scope.place is None:
            continue
        if (thread := scope.place.thread) not in running:
            running[thread] = thread_frames(thread)
        frame = next((each for each in scope.frames or () if each in running[thread]), None)
        if frame is not None and not frame.f_globals.get("__name__", "").startswith(_POOLS):
            found[scope] = frame
    return found

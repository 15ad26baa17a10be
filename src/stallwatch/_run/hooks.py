"""Calling what an agent has registered for its own interrupt."""

import inspect
import threading
from collections.abc import Callable

from stallwatch._core.errors import Interrupted
from stallwatch._core.lifecycle import Liveness, Reason, State
from stallwatch._run.state import RunState
from stallwatch._system.log import log
from stallwatch._workers.base import Host, Stoppable


def call_hook(host: Host, hook: Callable[[], object]) -> None:
    """Call it in this thread. An awaitable that it gives goes to the loop."""
    services = host.services
    try:
        result = hook()
    except KeyboardInterrupt:
        if services.on_loop():
            raise
    except Interrupted:
        pass
    except BaseException as error:
        log("error", "callback_failed", run_id=host.id, error=error)
    else:
        if inspect.isawaitable(result):
            services.post(services.callbacks.call, host.context, lambda: result)


class ThreadHook(Stoppable):
    """A hook that is called in a thread. The stop waits for it, so it cannot hit the next run."""

    abandonable = True

    def __init__(self, host: Host, hook: Callable[[], object]) -> None:
        super().__init__()
        self.liveness = Liveness.EXITED  # It is no part of the agent.
        self._host, self._hook, self._context = host, hook, host.context.copy()
        self._once = threading.Lock()

    def stop(self) -> None:
        if not self._once.acquire(blocking=False):
            return
        try:
            self._host.services.in_thread(self._call, self._returned)
        except RuntimeError as error:
            log("error", "callback_failed", run_id=self._host.id, error=error)
            self.stopped = True

    stop_without_loop = stop

    def _call(self) -> None:
        self._context.run(call_hook, self._host, self._hook)

    def _returned(self) -> None:
        self.stopped = True
        self._host.changed()


def interrupt_text(state: RunState) -> str:
    """What a followed agent is told. It takes any text but these three for the user's message."""
    if state.value is State.TIMED_OUT:
        return "Execution timed out (inactivity)"
    shutting_down = state.ending is not None and state.ending.reason is Reason.SHUTDOWN
    return "Gateway shutting down" if shutting_down else "Stop requested"

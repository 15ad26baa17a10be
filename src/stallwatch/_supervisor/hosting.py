"""A `Supervisor` on a loop of its own, for as long as a `BlockingSupervisor` needs one."""

import asyncio
import atexit
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from typing import TypeVar

from stallwatch._sessions.lock import Lease, lock_of
from stallwatch._supervisor.loop_thread import Inbox, LoopThread
from stallwatch._supervisor.supervisor import Supervisor
from stallwatch._system.threads import in_own_thread, on_loop

T = TypeVar("T")

_PATIENCE = 1.0
"""How long the interpreter's exit waits for a shutdown, and a shutdown for the loop's thread."""

_HOSTED: "set[Hosted]" = set()
"""A forked child keeps its parent's for good: collecting one would close what the parent uses."""


class Hosted:
    """One supervisor with its loop."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self.thread = LoopThread()
        self._leases: dict[Lease, int] = {}
        """Each with the thread that is in its block."""
        _HOSTED.add(self)

    def call(self, work: Callable[[], Awaitable[T]], inbox: "Inbox | None" = None) -> T:
        caller = threading.get_ident()

        def as_the_caller() -> Awaitable[T]:
            # The supervisor knows a lock's holder by its task, and this task stands for the thread.
            for lease, holder in self._leases.copy().items():
                if holder == caller and lease.held:
                    lock_of(lease).task = asyncio.current_task()
            return work()

        return self.thread.call(as_the_caller if self._leases else work, inbox)

    @contextmanager
    def entered(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """`async with manager`, from a thread. After Ctrl-C it is left without waiting."""
        stack, waits, entered_in = AsyncExitStack(), True, threading.get_ident()
        try:
            yield self.call(lambda: stack.enter_async_context(manager))
        except (KeyboardInterrupt, SystemExit):
            waits = False
            raise
        except GeneratorExit:  # The collector may be at work in a thread that the loop waits for.
            waits = threading.get_ident() == entered_in and not in_own_thread()
            raise
        finally:
            # The collector can close a generator, and so a block, in the loop's own thread too.
            if not self.thread.is_inherited:
                leave = self.call if waits and not on_loop(self.thread.loop) else self.thread.send
                leave(stack.aclose)

    @contextmanager
    def holding(self, lease: Lease) -> Iterator[None]:
        self._leases[lease] = threading.get_ident()
        try:
            yield
        finally:
            del self._leases[lease]


class Hosting:
    """Starts a `Hosted` on first use, and ends it once it is shut down and nobody uses it.

    A call after that gets another, which is shut down first, and so is answered as ever.
    It belongs to one process.
    """

    def __init__(self, make: Callable[[], Supervisor], is_closed: Callable[[], bool]) -> None:
        self._make, self._is_closed = make, is_closed
        # Reentrant, because the collector can close a generator, and so a block, at any moment.
        self._lock = threading.RLock()
        self._users = 0
        self._hosted: Hosted | None = None

    @contextmanager
    def use(self) -> Iterator[Hosted]:
        with self._lock:
            if (hosted := self._hosted) is None:
                hosted = self._hosted = Hosted(self._make())
                if self._is_closed():
                    hosted.thread.send(hosted.supervisor.shutdown)
            self._users += 1
        try:
            yield hosted
        finally:
            if not hosted.thread.is_inherited:
                self._leave(hosted)

    def _leave(self, hosted: Hosted) -> None:
        with self._lock:
            self._users -= 1
            if self._users or not self._is_closed():
                return
            if hosted.supervisor.runs():  # The loop has yet to report that they have ended.
                self._users += 1
                hosted.thread.send(lambda: self._leave_later(hosted))
                return
            self._hosted = None
        _HOSTED.discard(hosted)
        hosted.thread.end(_PATIENCE)

    async def _leave_later(self, hosted: Hosted) -> None:
        while hosted.supervisor.runs():
            await asyncio.sleep(_PATIENCE / 4)
        await hosted.supervisor.shutdown()
        self._leave(hosted)


@atexit.register
def _shut_down_at_exit() -> None:
    """Gives agents a moment to clean up, and a store to free its sessions."""
    ours = [hosted for hosted in _HOSTED.copy() if not hosted.thread.is_inherited]
    shutdowns = [hosted.thread.send(hosted.supervisor.shutdown) for hosted in ours]
    concurrent.futures.wait(shutdowns, _PATIENCE)

"""The signal that tells an agent to stop."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from stallwatch._core.errors import Interrupted


class Hook(NamedTuple):
    """A callback that waits for an interrupt."""

    callback: Callable[[], object]
    loop: asyncio.AbstractEventLoop | None
    """The loop that was running where it was registered."""
    is_quick: bool
    """It is safe in any thread and never blocks, so it need wait for no loop and no thread."""


class Interrupt:
    """Fires once, from any thread. Its scope is a whole run or, if it is `within` one, a span.

    Firing it fires those within it too. Firing one of those leaves the rest of the run alone.
    """

    __slots__ = ("_has_ended", "_lock", "_waiting", "_within", "_woken", "cut_requests", "error")

    def __init__(
        self, lock: AbstractContextManager[object], within: "Interrupt | None" = None
    ) -> None:
        self.error: type[BaseException] | BaseException | None = None
        """What code in its scope gets from `check`, once it has fired."""
        self.cut_requests: set[bytes] | None = None
        """Fingerprints of the requests that it failed with an error which invites a retry."""
        self._lock = lock
        self._has_ended = False
        self._within = within
        self._waiting: dict[object, Hook | Interrupt] | None = None
        self._woken: threading.Event | None = None
        if within is not None and not within._add(self, self):
            self.error = within.error

    def check(self) -> None:
        if self.error is not None:
            expect_interrupted()
            raise self.error

    def sleep(self, seconds: float) -> None:
        sleeper = Interrupt(self._lock, within=self)  # It may outlast the span that it began in.
        try:
            with self._lock:
                sleeper.check()
                woken = sleeper._woken = threading.Event()
            woken.wait(min(seconds, threading.TIMEOUT_MAX))
            sleeper.check()
        finally:
            sleeper.close()

    def register(
        self, callback: Callable[[], object], *, is_quick: bool = False
    ) -> Callable[[], None] | None:
        """Gives a function that undoes this, or None if it has fired already."""
        key = object()
        added = self._add(key, Hook(callback, asyncio._get_running_loop(), is_quick))
        return (lambda: self._remove(key)) if added else None

    def fire(self, error: type[BaseException] | BaseException = Interrupted) -> list[Hook]:
        """Gives the hooks that are now due. The caller calls them, once it holds no lock."""
        with self._lock:
            waiting, hooks = list((self._waiting or {}).values()), []
            self.error = self.error or error
            self.close()
            if self._woken is not None:
                self._woken.set()
            for each in waiting:
                hooks += each.fire(error) if isinstance(each, Interrupt) else [each]
            return hooks

    def close(self) -> None:
        """Its scope has ended, so forget the hooks."""
        self._waiting = None
        if self._within is not None:
            self._within._remove(self)

    def end(self) -> None:
        """Its span has ended. Hooks that are still there go on waiting for the scope around it."""
        with self._lock:
            self._has_ended = True
            if not self._waiting:
                self.close()

    def origin(self) -> "Interrupt":
        """The outermost that has fired, of this one and those around it."""
        within = self._within
        return within.origin() if within is not None and within.error is not None else self

    def is_within(self, other: "Interrupt") -> bool:
        return self is other or (self._within is not None and self._within.is_within(other))

    def _add(self, key: object, waiting: "Hook | Interrupt") -> bool:
        with self._lock:
            if self.error is None:
                self._waiting = self._waiting or {}
                self._waiting[key] = waiting
            return self.error is None

    def _remove(self, key: object) -> None:
        with self._lock:
            if self._waiting is not None:
                self._waiting.pop(key, None)
                if self._has_ended:
                    self.end()


def expect_interrupted() -> None:
    """Keep asyncio from logging that nobody took the `Interrupted` which ends the caller's task.

    A task that an agent has spawned can meet the interrupt after its spawner was cancelled.
    """
    if asyncio._get_running_loop() is not None and (task := asyncio.current_task()):
        task.remove_done_callback(_take_interrupted)
        task.add_done_callback(_take_interrupted)


def _take_interrupted(task: "asyncio.Task[object]") -> None:
    if isinstance(getattr(task, "_exception", None), Interrupted):  # Any other is still logged.
        task.exception()

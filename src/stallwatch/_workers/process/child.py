"""One agent process from launch to confirmed end, minded by threads so the loop never waits.

One thread launches the agent, runs the stop sequence when asked and, if that confirms nothing,
waits on for a late exit. Another only waits for the agent's own exit. Neither needs the loop, so a
stop finishes even if the loop is blocked, and one begins by itself if the loop is closed.
"""

import contextlib
import math
import os
import threading
import time
from asyncio import AbstractEventLoop
from collections.abc import Callable, Iterator
from typing import Protocol

from stallwatch._core.limits import Limits
from stallwatch._system.threads import post, start_thread
from stallwatch._workers.process.launch import Launched, Program, close_pipes, launch
from stallwatch._workers.process.tree import stop_tree, wait_empty

_LOOP_CHECK = 0.5
"""How often a waiting thread looks whether the loop has been closed under it."""


class _Throttle:
    """Lets about one thread for each core launch a program at a time.

    A hundred interpreters that start together starve the loop for a second. A turn lapses after
    `LAPSE` seconds, so that one launch stuck on a dead file system holds up no other.
    """

    LAPSE = 0.25

    def __init__(self) -> None:
        self.at_once = max(os.cpu_count() or 1, 2)
        self._freed = threading.Condition()
        self._taken: dict[object, float] = {}

    @contextlib.contextmanager
    def take(self, give_up: Callable[[], bool]) -> Iterator[None]:
        turn = object()
        with self._freed:
            while self._in_use() >= self.at_once and not give_up():
                self._freed.wait(self.LAPSE)
            self._taken[turn] = time.monotonic()
        try:
            yield
        finally:
            with self._freed:
                del self._taken[turn]
                self._freed.notify()

    def _in_use(self) -> int:
        since = time.monotonic() - self.LAPSE
        return sum(taken > since for taken in self._taken.values())


_LAUNCHES = _Throttle()


class Listener(Protocol):
    """Called on the loop, with `launched` first and `ended` last, or with `launch_failed` alone."""

    def launch_failed(self, error: Exception) -> None: ...
    def launched(self, process: Launched) -> None: ...
    def exited(self) -> None: ...
    def overdue(self) -> None: ...
    def ended(self, confirmed: bool) -> None: ...
    def close(self) -> None:
        """Let go of the pipes. Called from a thread, and only if the loop has been closed."""


class Child:
    def __init__(
        self, program: Program, limits: Limits, loop: AbstractEventLoop, listener: Listener
    ) -> None:
        self._program, self._limits, self._loop, self._listener = program, limits, loop, listener
        self._process: Launched | None = None
        # `_changed` guards the next three fields, and is notified whenever one changes.
        self._changed = threading.Condition()
        self.exited = False
        self._begun: float | None = None
        self._signal_at = math.inf
        self._launched = threading.Event()
        self.released = threading.Event()
        """Set by the listener once it has let go of the pipes."""

    def start(self) -> None:
        try:
            start_thread("child", self._mind)
        except RuntimeError as error:
            post(self._loop, self._listener.launch_failed, error)

    def stop(self, patience: float) -> None:
        """Give the agent `patience` seconds to exit by itself, then signal what is left."""
        with self._changed:
            if self._begun is not None:
                return
            self._begun = time.monotonic()
            self._signal_at = self._begun + patience
            self._changed.notify_all()

    def allow_exit(self) -> None:
        """The cooperative abort has worked, so the rest is clean-up."""
        limits = self._limits
        with self._changed:
            if self._begun is not None:
                latest = self._begun + max(limits.interrupt_grace, limits.terminate_grace)
                self._signal_at = min(time.monotonic() + limits.terminate_grace, latest)
                self._changed.notify_all()

    def _mind(self) -> None:
        # Both threads exist before the agent does, so nothing that starts can lack its stop.
        try:
            watcher = start_thread("exit", self._watch)
            with _LAUNCHES.take(give_up=lambda: self._begun is not None):
                if self._begun is not None or self._loop.is_closed():
                    raise ChildProcessError("it was stopped before it started")
                self._process = process = launch(self._program)
        except Exception as error:
            post(self._loop, self._listener.launch_failed, error)
            return
        else:
            post(self._loop, self._listener.launched, process)
        finally:
            self._launched.set()
        patience_left = self._wait_for_stop()
        tree = process.tree
        # Helpers often follow the agent out within a moment, and may have output to flush.
        wait_empty(tree, min(patience_left, self._limits.terminate_grace / 10))
        if not stop_tree(tree, self._limits, self._begun):
            post(self._loop, self._listener.overdue)
            wait_empty(tree, math.inf)
        watcher.join()
        process.release()
        post(self._loop, self._listener.ended, tree.confirmed())
        while not self.released.wait(_LOOP_CHECK):
            if self._loop.is_closed():
                self._listener.close()
                close_pipes(process.popen)
                return

    def _wait_for_stop(self) -> float:
        with self._changed:
            while True:
                if self._loop.is_closed():
                    self.stop(0)
                left = self._signal_at - time.monotonic()
                if left <= 0 or (self.exited and self._begun is not None):
                    return left
                self._changed.wait(min(left, _LOOP_CHECK))

    def _watch(self) -> None:
        self._launched.wait()
        if self._process is not None:
            self._process.wait_exit()
            post(self._loop, self._listener.exited)
            with self._changed:
                self.exited = True
                self._changed.notify_all()

"""Between the event loop and the threads that block on its behalf."""

import contextlib
import os
import threading
import time
from asyncio import AbstractEventLoop
from collections.abc import Callable, Iterator


def post(loop: AbstractEventLoop, callback: Callable[..., object], *args: object) -> bool:
    """Have the loop call this, from any thread. False if the loop has been closed."""
    try:
        loop.call_soon_threadsafe(callback, *args)
    except RuntimeError:
        return False
    return True


def start_thread(
    name: str, target: Callable[[], object], refused: Callable[[RuntimeError], object]
) -> None:
    """Start a daemon thread, or call `refused` if there is none to be had."""
    try:
        threading.Thread(target=target, name=name, daemon=True).start()
    except RuntimeError as error:
        refused(error)


class Turns:
    """Lets about one thread for each core do heavy work at a time.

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

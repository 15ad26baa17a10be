"""The signals that ask this process to stop, delivered on the loop."""

import asyncio
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import inf

from stallwatch._cli import exits
from stallwatch._system.threads import post

_STOPS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")


class Signals:
    def __init__(self) -> None:
        self.received, self.received_at = 0, inf
        """The first one's number, and when it came."""
        self._handlers: list[Callable[[int], object]] = []

    @contextmanager
    def caught(self) -> Iterator[None]:
        with ExitStack() as undo:
            for name in _STOPS:
                undo.enter_context(catching(name, self._receive))
            yield

    @property
    def status(self) -> int:
        return exits.signalled(self.received)

    @contextmanager
    def handled_by(self, handler: Callable[[int], object]) -> Iterator[None]:
        """Only the innermost handler is called."""
        self._handlers.append(handler)
        try:
            yield
        finally:
            self._handlers.remove(handler)

    def _receive(self, number: int) -> None:
        if not self.received:
            self.received, self.received_at = number, time.monotonic()
        if self._handlers:
            self._handlers[-1](number)


@contextmanager
def catching(name: str, handler: Callable[[int], object]) -> Iterator[None]:
    """Does nothing for a signal that this system lacks, or that is ignored, as under nohup."""
    loop, number = asyncio.get_running_loop(), getattr(signal, name, None)
    in_main_thread = threading.current_thread() is threading.main_thread()
    if number is None or not in_main_thread or signal.getsignal(number) == signal.SIG_IGN:
        yield
        return
    before = signal.getsignal(number)
    if sys.platform == "win32":
        signal.signal(number, lambda *_: post(loop, handler, number))
    else:
        loop.add_signal_handler(number, handler, number)
    try:
        yield
    finally:
        if sys.platform != "win32":
            loop.remove_signal_handler(number)
        signal.signal(number, signal.SIG_DFL if before is None else before)

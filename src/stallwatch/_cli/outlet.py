"""One output of this process, written by a thread so that its reader cannot block the loop.

Making the descriptor non-blocking instead would change it for the shell that shares it.
"""

import asyncio
import os
import queue
import select
from collections.abc import Callable

from stallwatch._system.threads import post, start_thread

_LARGEST_CHUNK = 256 * 1024


class Outlet:
    """All its fields belong to the loop. The thread has only the queue, and reports back."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.is_terminal = os.isatty(descriptor)
        self.backlog = 0
        """The bytes that have not been written yet."""
        self.error: OSError | None = None
        """Why it takes no more."""
        self.mid_line = False
        self.empty = asyncio.Event()
        self.empty.set()
        self.on_change: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._chunks: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        # One chunk is with the thread at a time. The rest is joined here, since a million
        # one-byte chunks would take far more memory than `backlog` says.
        self._waiting = bytearray()
        start_thread("output", self._serve)

    def write(self, data: bytes) -> None:
        if not data or self.error is not None:
            return
        self.backlog += len(data)
        self.mid_line = not data.endswith(b"\n")
        if self.empty.is_set():
            self.empty.clear()
            self._chunks.put(data)
        else:
            self._waiting += data
        self.on_change()

    def close(self) -> None:
        self._chunks.put(None)

    def _written(self, count: int, error: OSError | None) -> None:
        self.backlog -= count
        if error is not None:
            self.error, self.backlog, self._waiting = error, 0, bytearray()
        if self._waiting:
            self._chunks.put(bytes(self._waiting[:_LARGEST_CHUNK]))
            del self._waiting[:_LARGEST_CHUNK]
        else:
            self.empty.set()
        self.on_change()

    def _serve(self) -> None:
        while (chunk := self._chunks.get()) is not None:
            error = None
            try:
                self._write_all(memoryview(chunk))
            except OSError as caught:
                error = caught
            post(self._loop, self._written, len(chunk), error)

    def _write_all(self, rest: memoryview) -> None:
        while rest:
            try:
                rest = rest[os.write(self.descriptor, rest) :]
            except BlockingIOError:  # Another program has left it non-blocking.
                select.select([], [self.descriptor], [])

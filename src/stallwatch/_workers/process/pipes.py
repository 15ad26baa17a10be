"""An agent's pipes, read and written without ever blocking the event loop.

asyncio's own subprocess support is not used: it forks on the loop, its `wait` hangs while a
grandchild holds a pipe, and its clean-up needs a loop that may have been closed.
"""

import contextlib
import functools
import os
import queue
import sys
import threading
from abc import ABC, abstractmethod
from asyncio import AbstractEventLoop
from collections.abc import Callable
from subprocess import Popen
from typing import IO

from stallwatch._core.limits import CONFIRM_TIME
from stallwatch._system.threads import post, start_thread

SELECTABLE = sys.platform != "win32"
"""Whether an event loop can watch a pipe. Where it cannot, each pipe gets a thread."""

STDOUT, STDERR = 1, 2

_CHUNK = 64 * 1024
_SMALLEST_PIPE = 16 * 1024
_LARGEST_PIPE = 1024 * 1024


class PipeReader(ABC):
    """Gives `receive` each chunk on the loop, and an empty one at the end."""

    def __init__(
        self, loop: AbstractEventLoop, pipe: IO[bytes], receive: Callable[[bytes], None]
    ) -> None:
        self._loop, self._pipe, self._receive = loop, pipe, receive
        self.open = True
        self.holders: set[object] = set()
        self._start()

    def hold(self, holder: object, held: bool) -> None:
        """While anyone holds it the pipe is not read, so the agent's writes soon block."""
        was_held = bool(self.holders)
        (self.holders.add if held else self.holders.discard)(holder)
        if self.open and was_held != bool(self.holders):
            self._set_reading(was_held)

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _set_reading(self, reading: bool) -> None: ...

    @abstractmethod
    def flush(self, then: Callable[[], None]) -> None:
        """Deliver what has been written so far, even if the pipe is still held, and call `then`."""

    @abstractmethod
    def close(self) -> None: ...


class Pipes:
    """Those of one agent. It has none before `attach`, and no readers after `close`."""

    def __init__(self) -> None:
        self.readers: dict[int, PipeReader] = {}
        self._stdin: _LoopWriter | _ThreadWriter | None = None

    def attach(
        self, loop: AbstractEventLoop, popen: "Popen[bytes]", receive: Callable[[int, bytes], None]
    ) -> None:
        if popen.stdin is not None:
            self._stdin = (
                _LoopWriter(loop, popen.stdin) if SELECTABLE else _ThreadWriter(popen.stdin)
            )
        reader = _LoopReader if SELECTABLE else _ThreadReader
        for stream, pipe in (STDOUT, popen.stdout), (STDERR, popen.stderr):
            if pipe is not None:
                self.readers[stream] = reader(loop, pipe, functools.partial(receive, stream))

    def write(self, data: bytes) -> None:
        """Takes any amount at once. What the agent does not read is dropped when it exits."""
        if self._stdin is not None:
            self._stdin.write(data)

    def finish_input(self) -> None:
        """Close the agent's input once everything has been written."""
        if self._stdin is not None:
            self._stdin.finish()

    def unread(self) -> int | None:
        """From any thread: the bytes in the agent's outputs. None if it may be waiting for us."""
        readers = list(self.readers.values())
        if sys.platform == "win32" or not SELECTABLE or not readers:
            return None
        if isinstance(self._stdin, _LoopWriter) and self._stdin._unsent:
            return None
        import fcntl
        import termios

        try:
            answers = [fcntl.ioctl(r._pipe, termios.FIONREAD, bytes(4)) for r in readers if r.open]
        except (OSError, ValueError):
            return None
        unread = sum(int.from_bytes(answer, sys.byteorder) for answer in answers)
        return unread if unread < _SMALLEST_PIPE // 2 else None

    def flush(self, then: Callable[[], None]) -> None:
        for reader in self.readers.values():  # Standard error first, if it has its own pipe.
            then = functools.partial(reader.flush, then)
        then()

    def close(self) -> None:
        for pipe in self._stdin, *self.readers.values():
            if pipe is not None:
                pipe.close()
        self.readers = {}


class _LoopReader(PipeReader):
    def _start(self) -> None:
        os.set_blocking(self._pipe.fileno(), False)
        self._set_reading(True)

    def _set_reading(self, reading: bool) -> None:
        if reading:
            self._loop.add_reader(self._pipe.fileno(), self._read)
        else:
            self._loop.remove_reader(self._pipe.fileno())

    def _read(self) -> int:
        if not self.open:
            return 0
        try:
            data = os.read(self._pipe.fileno(), _CHUNK)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""
        if not data:
            self.close()
        self._receive(data)
        return len(data)

    def flush(self, then: Callable[[], None]) -> None:
        left = _LARGEST_PIPE  # A descendant may never stop writing.
        while left >= 0 and (count := self._read()):
            left -= count
        then()

    def close(self) -> None:
        if self.open:
            self.open = False
            self._loop.remove_reader(self._pipe.fileno())
            self._pipe.close()


class _LoopWriter:
    def __init__(self, loop: AbstractEventLoop, pipe: IO[bytes]) -> None:
        self._loop, self._pipe = loop, pipe
        self._unsent = bytearray()
        self._finishing = False
        os.set_blocking(pipe.fileno(), False)

    def write(self, data: bytes) -> None:
        # After the prompt there are only short replies. An agent that asks and asks without ever
        # reading one must not fill memory.
        if not self._pipe.closed and not self._finishing and len(self._unsent) < 64 * _LARGEST_PIPE:
            self._unsent += data
            self._write()

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._pipe.fileno(), self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.close()
            return
        if self._unsent:
            self._loop.add_writer(self._pipe.fileno(), self._write)
        elif self._finishing:
            self.close()
        else:
            self._loop.remove_writer(self._pipe.fileno())

    def finish(self) -> None:
        self._finishing = True
        if not self._unsent:
            self.close()

    def close(self) -> None:
        if not self._pipe.closed:
            self._loop.remove_writer(self._pipe.fileno())
            self._pipe.close()
            self._unsent.clear()


class _ThreadReader(PipeReader):
    """The thread owns the pipe, and reads a chunk only when the loop has taken the last one."""

    def _start(self) -> None:
        self._taken = threading.Semaphore(0)
        self._wanted = threading.Event()
        self._wanted.set()
        self._waiting: list[Callable[[], None]] = []
        start_thread("pipe", self._serve)

    def _serve(self) -> None:
        with self._pipe, contextlib.suppress(OSError, ValueError):
            while self.open and (data := self._pipe.read(_CHUNK)):
                post(self._loop, self._deliver, data)
                while not (self._wanted.wait(1) and self._taken.acquire(timeout=1)):
                    if self._loop.is_closed():
                        return
        post(self._loop, self._deliver, b"")

    def _set_reading(self, reading: bool) -> None:
        (self._wanted.set if reading else self._wanted.clear)()

    def _deliver(self, data: bytes) -> None:
        self._taken.release()
        if self.open:
            self.open = bool(data)
            self._receive(data)
        if not data:
            self._flushed()

    def flush(self, then: Callable[[], None]) -> None:
        # A blocked read cannot tell an empty pipe from a slow thread, so it gets a moment.
        self._waiting.append(then)
        self._wanted.set()
        if self.open:
            self._loop.call_later(CONFIRM_TIME / 8, self._flushed)
        else:
            self._flushed()

    def _flushed(self) -> None:
        while self._waiting:
            self._waiting.pop(0)()

    def close(self) -> None:
        self.open = False
        self._wanted.set()


class _ThreadWriter:
    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._unsent: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        start_thread("pipe", self._serve)

    def _serve(self) -> None:
        with contextlib.suppress(OSError, ValueError), self._pipe:
            while (data := self._unsent.get()) is not None:
                rest = memoryview(data)
                while rest:
                    rest = rest[self._pipe.write(rest) :]

    def write(self, data: bytes) -> None:
        if self._unsent.qsize() < _CHUNK:
            self._unsent.put(data)

    def finish(self) -> None:
        self._unsent.put(None)

    def close(self) -> None:
        self.finish()

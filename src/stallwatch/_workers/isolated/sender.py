"""The thread that pickles the job and writes to the child, so that neither needs the loop."""

import queue
from asyncio import AbstractEventLoop
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import IO

from stallwatch._system.threads import post
from stallwatch._workers.isolated.wire import Setup, encode, write_all


class Sender:
    """`moved` is called in its thread for each piece, and `failed` on the loop."""

    def __init__(
        self,
        loop: AbstractEventLoop,
        moved: Callable[[], None],
        failed: Callable[[Exception], None],
    ) -> None:
        self._loop, self._moved, self._failed = loop, moved, failed
        self._pipes: queue.SimpleQueue[IO[bytes] | None] = queue.SimpleQueue()
        self._orders: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def attach(self, pipe: IO[bytes]) -> None:
        """The thread owns the pipe from now on."""
        self._pipes.put(pipe)

    def order(self, *message: object) -> None:
        """From any thread. It is written after the job."""
        self._orders.put(encode(*message))

    def close(self) -> None:
        self._pipes.put(None)
        self._orders.put(None)

    def serve(self, setup: Setup, job: Iterable[tuple[object, str]]) -> None:
        """`job` has each value, and the words for it. It is pickled while the child starts."""
        pieces: deque[bytes] = deque()
        try:
            self._pack(job, pieces.append)
        except Exception as error:
            pieces.clear()
            post(self._loop, self._failed, error)
        if (pipe := self._wait_for_pipe()) is None:
            return
        with suppress(OSError), pipe:  # The child has ended, which the worker sees for itself.
            if pieces:
                write_all(pipe, encode(*setup))
            while pieces:
                write_all(pipe, encode("piece", pieces.popleft()))
                self._moved()
            while (order := self._orders.get()) is not None:
                write_all(pipe, order)

    def _pack(self, job: Iterable[tuple[object, str]], keep: Callable[[bytes], None]) -> None:
        from stallwatch._workers.isolated.parcels import Packer  # It loads cloudpickle.

        def packed(piece: bytes) -> None:
            keep(piece)
            self._moved()

        packer = Packer(packed)
        for value, what in job:
            packer.pack(value, what)

    def _wait_for_pipe(self) -> IO[bytes] | None:
        while not self._loop.is_closed():  # A closed loop never hears how the launch went.
            with suppress(queue.Empty):
                return self._pipes.get(timeout=1)
        return None

"""The items of a stream, between the agent that produces them and the reader that takes them.

The reader is on the loop. If the agent is too, no lock is needed. If it is in a thread, both hold
`thread_lock` to put and to take.

While an item is untaken the reader is the one that is waited for. The agent's silence then gets no
verdict, and the reader gets one if it takes nothing for `idle_timeout`.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from math import inf
from typing import Any

from stallwatch._workers.base import Host

MOST_ITEMS = 64
MOST_TEXT = 256 * 1024
"""In characters, or bytes. At either bound the agent is held back, until half has been taken."""

STREAMING = "streaming its answer"
_TEXT = (str, bytes)


def is_progress(item: object) -> bool:
    return bool(item) if isinstance(item, _TEXT) else item is not None


class ItemBuffer:
    def __init__(self) -> None:
        self.items: deque[tuple[Any, int]] = deque()
        """Each with its size."""
        self.text_size = 0
        self.is_holding = False
        """Whether the agent has to wait for the reader."""
        self.thread_lock: AbstractContextManager[object] | None = None
        """The run's lock, from before a thread puts its first item."""
        self._reader: asyncio.Future[None] | None = None
        self._untaken_since = self._held_until = 0.0

    def open(self, host: Host, release: Callable[[], object]) -> None:
        """The run has started. `release` is called on the loop when a held agent may go on."""
        self._host, self._journal, self._release = host, host.journal, release
        host.journal.carry_by(self)

    def close(self) -> None:
        """The run has its outcome. Untaken items stay, and nothing else of the run does."""
        self.is_holding = False
        self._wake_reader()
        if hasattr(self, "_host"):
            del self._host, self._release

    def put(self, item: object, size: int, now: float) -> None:
        """`size` is the length of text. The agent waits afterwards if `is_holding`."""
        items = self.items
        items.append((item, size))
        self.text_size += size
        count = len(items)
        if count >= MOST_ITEMS or self.text_size >= MOST_TEXT:
            # It may itself be the reader of a stream, so a slow pace must not hold it for long.
            longest = (self._host.plan.limits.idle_timeout or inf) / 10
            self.is_holding, self._held_until = True, now + longest
            self._journal.hold_back()
        if count == 1:
            self._untaken_since = now
            if asyncio._get_running_loop() is self._host.services.loop:
                self._wake_reader()
            else:
                self._host.services.post(self._wake_reader)

    def take(self) -> Any:
        """The oldest item. There must be one."""
        item, size = self.items.popleft()
        self.text_size -= size
        journal = self._journal
        now = self._untaken_since = journal.now()
        if self.is_holding:
            # The agent goes at the reader's pace, so its silence begins no earlier than this.
            journal.report(STREAMING, None, is_progress(item))
            count, text = len(self.items), self.text_size
            has_room = count < MOST_ITEMS and text < MOST_TEXT
            is_half_empty = 2 * count <= MOST_ITEMS and 2 * text <= MOST_TEXT
            if is_half_empty or (has_room and now > self._held_until):
                self.is_holding = False
                journal.let_go()
                self._release()
        return item

    def next_change(self, loop: asyncio.AbstractEventLoop) -> "asyncio.Future[None]":
        """Done when an item may have come, or the buffer is closed."""
        if self._reader is not None and not self._reader.done():
            raise RuntimeError("another task is already waiting for this stream's next item")
        self._reader = loop.create_future()
        return self._reader

    def _wake_reader(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    def unread_since(self) -> float:
        return self._untaken_since if self.items else inf

    def excused_until(self) -> tuple[float, float]:
        """Empty items excuse no lack of progress, or an agent could send them for ever."""
        items = self.items.copy()  # This is called from any thread.
        now = self._journal.now() if items else -inf
        return now, now if any(is_progress(item) for item, _ in items) else -inf

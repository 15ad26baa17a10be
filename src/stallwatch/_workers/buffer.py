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

from stallwatch._core.deadlines import deadline_of, silence_ends
from stallwatch._core.lifecycle import Reason
from stallwatch._core.messages import READER
from stallwatch._system.clock import Timer
from stallwatch._tracking.activity_log import ActivityLog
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
        self._timer: Timer | None = None
        self._closed = False

    def open(self, host: Host, log: ActivityLog, release: Callable[[], object]) -> None:
        """The run has started. `release` is called on the loop when a held agent may go on."""
        self._host, self._log, self._release = host, log, release
        log.excused_until = self._excused_until

    def close(self) -> None:
        """The run has its outcome. Untaken items stay, and nothing else of the run does."""
        if self._timer is not None:
            self._timer.cancel()
        self._closed, self.is_holding = True, False
        self._wake_reader()
        if hasattr(self, "_host"):
            self._log.excused_until = None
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
            self._log.hold_back()
        if count == 1:
            self._untaken_since = now
            if asyncio._get_running_loop() is self._host.services.loop:
                self._first_item_came()
            else:
                self._host.services.post(self._first_item_came)

    def take(self) -> Any:
        """The oldest item. There must be one."""
        item, size = self.items.popleft()
        self.text_size -= size
        log = self._log
        now = self._untaken_since = log.now()
        if self.is_holding:
            # The agent goes at the reader's pace, so its silence begins no earlier than this.
            if size or is_progress(item):
                log.note_progress(STREAMING, now)
            else:
                log.note_life(STREAMING, now)
            count, text = len(self.items), self.text_size
            has_room = count < MOST_ITEMS and text < MOST_TEXT
            is_half_empty = 2 * count <= MOST_ITEMS and 2 * text <= MOST_TEXT
            if is_half_empty or (has_room and now > self._held_until):
                self.is_holding = False
                log.let_go()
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

    def _first_item_came(self) -> None:
        self._wake_reader()
        # One timer serves many items: when it fires, it finds out which one is untaken by then.
        if self._timer is None and not self._closed:
            host = self._host
            if limit := host.plan.limits.idle_timeout:
                self._timer = host.services.clock.call_at(self._untaken_since + limit, self._look)

    def _look(self) -> None:
        host, self._timer = self._host, None
        limits, monitor = host.plan.limits, host.services.monitor
        now = monitor.now()
        with self._log.lock:
            if not self.items:
                return
            due = silence_ends(self._untaken_since, limits.idle_timeout or inf, monitor.pauses)
        if now < due:
            self._timer = host.services.clock.call_at(due, self._look)
        else:
            host.end(Reason.WAIT, deadline_of(Reason.WAIT, limits, due, READER))

    def _excused_until(self) -> tuple[float, float]:
        """Empty items excuse no lack of progress, or an agent could send them for ever."""
        items = self.items.copy()  # This is called from any thread.
        now = self._log.now() if items else -inf
        return now, now if any(is_progress(item) for item, _ in items) else -inf

"""Waiting that counts only the time in which the waiter itself could run.

An answer may need many turns of an event loop, or many hand-overs of the GIL. If those are slow,
that says nothing of whoever is to answer. So the time is counted in slices, and a slice that ends
late counts for no more than twice its length.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import Context

_SLICES = 200
_SHORTEST_SLICE = 0.002


class Patience:
    """Calls `then` once `seconds` have been counted. It belongs to the running loop."""

    def __init__(self, seconds: float, then: Callable[[], object] = lambda: None) -> None:
        self.counted = 0.0
        self._seconds, self._then = seconds, then
        self._slice = max(seconds / _SLICES, _SHORTEST_SLICE)
        self._begin_slice()

    def cancel(self) -> None:
        self._timer.cancel()

    def _begin_slice(self) -> None:
        self._timer: asyncio.TimerHandle = asyncio.get_running_loop().call_later(
            self._slice, self._end_slice, time.monotonic(), context=Context()
        )

    def _end_slice(self, begun: float) -> None:
        self.counted += min(time.monotonic() - begun, 2 * self._slice)
        if self.counted < self._seconds:
            self._begin_slice()
        else:
            self._then()


@asynccontextmanager
async def patient_timeout(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`, but a blocked or starved loop stretches it."""
    async with asyncio.timeout(None) as timeout:
        patience = Patience(seconds, lambda: timeout.reschedule(0))
        try:
            yield
        finally:
            patience.cancel()

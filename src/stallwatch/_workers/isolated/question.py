"""Asking the child to look, before the run is warned or judged for a silence.

To the run this is a probe, so the verdict waits for the answer. A function that holds the GIL gives
none, and is judged by what it has reported.
"""

import threading
import time
from collections.abc import Callable, Iterator
from math import inf
from typing import Any

from stallwatch._core.activity import Clues

_PATIENCE = 0.75


class Question:
    def __init__(self, ask: Callable[[], None]) -> None:
        self._ask, self._answered = ask, threading.Event()
        self._stack, self._clues, self._answered_at = "", Clues(), -inf

    def search(self) -> Iterator[float]:
        """In a thread. What the child finds comes as reports, before its answer."""
        self._stack, self._clues = "", Clues()
        self._answered.clear()
        self._ask()
        self._answered.wait(_PATIENCE)
        yield -inf

    def answer(self, stack: str, awaited: Any, name: str, waits_for_a_pool: bool) -> None:
        self._stack, self._answered_at = stack, time.monotonic()
        self._clues = Clues(awaited=awaited, awaited_name=name, waits_for_a_pool=waits_for_a_pool)
        self._answered.set()

    def fresh_stack(self) -> str:
        """Empty unless the child has just answered."""
        return self._stack if time.monotonic() < self._answered_at + _PATIENCE else ""

    def add_clues(self, clues: Clues) -> Clues:
        told = self._clues
        clues = clues._replace(waits_for_a_pool=told.waits_for_a_pool)
        if clues.awaited:
            return clues
        return clues._replace(awaited=told.awaited, awaited_name=told.awaited_name)

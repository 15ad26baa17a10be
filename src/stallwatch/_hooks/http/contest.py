"""Which of the requests for one reply is the caller's. Nothing here does I/O."""

import threading
from typing import Generic, TypeVar

T = TypeVar("T")


class Contest(Generic[T]):
    """It is decided once, from any thread. Until then the first request stands for the call."""

    def __init__(self, first: T) -> None:
        self._lock = threading.RLock()
        self.first = self.leader = first
        self.second: T | None = None
        self.is_decided = False

    def enter(self, second: T) -> bool:
        """False if it is too late."""
        with self._lock:
            if not self.is_decided and self.second is None:
                self.second = second
            return self.second is second

    def decide(self, winner: T) -> bool:
        """True only for the call that decided it."""
        with self._lock:
            was_open, self.is_decided = not self.is_decided, True
            self.leader = winner if was_open else self.leader
            return was_open

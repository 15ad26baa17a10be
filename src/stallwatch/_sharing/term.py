"""How long this process's tickets are good for, and the watchdog that gives them up in time.

A renewal counts from a turn of the loop before it was sent, which is no later than the store counts
it from. So a process that is cut off gives its sessions up before the store would hand them on.

That a renewal is overdue is not enough, since the process may have been suspended or its loop
blocked, and the store keeps the tickets of an owner that nobody waited for. The store must also
have had its chance: a stretch in which the loop, or the renewer, could run and still got nothing.
"""

from collections.abc import Callable
from functools import partial
from math import inf

from stallwatch._config import Settings
from stallwatch._store import Reply
from stallwatch._system.clock import Clock, Timer
from stallwatch._system.patience import Patience


class Term:
    """Its methods belong to the loop. The renewer reads its fields, and writes `extended`."""

    def __init__(self, clock: Clock, settings: Settings, on_lapse: Callable[[], None]) -> None:
        self.ttl = settings.lease_timeout
        # What is left of the time to live is for the runs to stop in.
        self._good_for = self.ttl - min(settings.stop_budget, self.ttl / 2)
        self.chance = min(self._good_for / 2, 1.0)
        self.last: Reply | None = None
        self.exchanged = -inf
        """When the exchange that gave `last` was sent."""
        self.extended = -inf
        """What the renewer's latest success counts from."""
        self._clock, self._on_lapse = clock, on_lapse
        self._watchdog: Timer | Patience | None = None

    @property
    def renewed(self) -> float:
        return max(self.exchanged, self.extended)

    def is_valid(self) -> bool:
        """Whether no other process can have the sessions yet."""
        return self._clock.now() < self.renewed + self.ttl

    def is_fresh(self) -> bool:
        """Whether a run that began now would still have the time to stop."""
        return self._clock.now() < self.renewed + self._good_for

    def watch(self) -> None:
        """Call this after each renewal, for as long as there are tickets."""
        self._set(self._clock.call_at(self.renewed + self._good_for / 2, self._worry))

    def stop_watching(self) -> None:
        self._set(None)

    def had_chance(self, renewed: float) -> None:
        """The store has had its chance to follow the renewal of that time with another."""
        if self._watchdog is not None and renewed == self.renewed:
            self._set(self._clock.call_at(renewed + self._good_for, partial(self._lapse, renewed)))

    def _worry(self) -> None:
        self._set(Patience(self.chance, partial(self.had_chance, self.renewed)))

    def _lapse(self, renewed: float) -> None:
        if renewed == self.renewed:  # Otherwise the renewer's call to `watch` is on its way.
            self._on_lapse()

    def _set(self, watchdog: Timer | Patience | None) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        self._watchdog = watchdog

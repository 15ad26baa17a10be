"""Time for which the supervisor itself stood still, and how much of it a silence is forgiven."""

from bisect import bisect_left, bisect_right
from itertools import takewhile
from math import inf
from typing import NamedTuple, Protocol

_KEPT = 20_000
_ENOUGH_BEATS = 10


class Credit(Protocol):
    def credit(self, since: float, limit: float) -> float:
        """The seconds to add to a silence that began at `since`."""


class Pauses:
    """The gaps seen so far, oldest first, and the last few beats of the loop."""

    __slots__ = ("_beats", "_ends", "_starts", "_totals", "period", "seen_at")

    def __init__(self) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        self._totals = [0.0]  # `_totals[i]` is the length of all gaps before the i-th.
        self._beats: tuple[float, ...] = ()
        self.period = inf
        """How often the loop beats, if it can keep up."""
        self.seen_at = 0.0
        """When the supervisor was last at work."""

    def beat(self, at: float) -> None:
        """The loop has come round to its timers, so each agent has had a chance to go on."""
        self._beats = (*self._beats[1 - _ENOUGH_BEATS :], at)

    def add(self, start: float, end: float) -> None:
        self._totals.append(self._totals[-1] + end - start)
        self._starts.append(start)
        self._ends.append(end)  # Last, as the monitor's thread may be reading.
        if len(self._ends) > _KEPT:
            for column in (self._starts, self._ends, self._totals):
                del column[: _KEPT // 2]

    def credit(self, since: float, limit: float) -> float:
        if not self._ends and since + limit >= self.seen_at + self.period:  # As nearly always.
            return 0.0
        return max(self._for_gaps(since, limit), self._for_turns(since, limit))

    def _for_turns(self, since: float, limit: float) -> float:
        """An agent needs several turns of the loop from one report to the next, and on a saturated
        machine each can outlast a limit. So a silence is not over until it has had ten beats, or
        half of those that were due in it.
        """
        if since + limit >= (next_beat := self.seen_at + self.period):
            return 0.0
        had = sum(at > since for at in self._beats)
        is_enough = had + 1 > min(_ENOUGH_BEATS, limit / self.period / 2)
        return 0.0 if is_enough else next_beat - since - limit

    def _for_gaps(self, since: float, limit: float) -> float:
        """Each gap counts whole, so that a suspension of any length is survived. Gaps stop counting
        once they add up to `limit`, so that a hung run on a mostly blocked loop still ends.
        """
        first = bisect_right(self._ends, since)
        if first == len(self._ends):
            return 0.0
        before = self._totals[first] + max(0.0, since - self._starts[first])
        enough = bisect_left(self._totals, before + limit, lo=first + 1)
        return self._totals[min(enough, len(self._ends))] - before


class PausesOfOthers(NamedTuple):
    """The pauses that one run is credited with, if some were no excuse for its silence."""

    shared: Credit
    excluded: list[list[float]]
    """The start and end of each such stretch, oldest first."""
    ongoing: tuple[float, float] = (0.0, 0.0)
    """A pause that is not over, and so is not among the shared ones yet."""

    def exclude(self, start: float, end: float) -> float:
        """Gives the start of the unbroken stretch that this is the end of."""
        if self.excluded and self.excluded[-1][1] == start:
            self.excluded[-1][1] = end
        else:
            self.excluded.append([start, end])
            del self.excluded[:-_KEPT]
        return self.excluded[-1][0]

    def credit(self, since: float, limit: float) -> float:
        recent = takewhile(lambda stretch: stretch[1] > since, reversed(self.excluded))
        own = sum(end - max(start, since) for start, end in recent)
        ongoing = max(self.ongoing[1] - max(self.ongoing[0], since), 0.0)
        return max(self.shared.credit(since, limit + own) + ongoing - own, 0.0)

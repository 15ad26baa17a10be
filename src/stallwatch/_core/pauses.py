"""Time for which the supervisor itself stood still, and how much of it a silence is forgiven."""

from bisect import bisect_left, bisect_right

_KEPT = 20_000


class Pauses:
    """The gaps seen so far, oldest first."""

    __slots__ = ("_ends", "_starts", "_totals")

    def __init__(self) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        self._totals = [0.0]  # `_totals[i]` is the length of all gaps before the i-th.

    def add(self, start: float, end: float) -> None:
        self._starts.append(start)
        self._ends.append(end)
        self._totals.append(self._totals[-1] + end - start)
        if len(self._ends) > _KEPT:
            for column in (self._starts, self._ends, self._totals):
                del column[: _KEPT // 2]

    def credit(self, since: float, limit: float) -> float:
        """The seconds to add to a silence that began at `since`.

        Each gap counts whole, so that a suspension of any length is survived. Gaps stop counting
        once they add up to `limit`, so that a hung run on a mostly blocked loop still ends.
        """
        first = bisect_right(self._ends, since)
        if first == len(self._ends):
            return 0.0
        before = self._totals[first] + max(0.0, since - self._starts[first])
        enough = bisect_left(self._totals, before + limit, lo=first + 1)
        return self._totals[min(enough, len(self._ends))] - before

"""How long a silence counts for, when the longest ones of a run are measured.

What is left out is what the idle and progress limits would not have held against the agent. So a
limit above a run's longest silence would not have stopped that run.
"""

from math import inf

from stallwatch._core.activity import Reading
from stallwatch._core.pauses import Credit

Silences = tuple[float, float]
"""The seconds without a sign of life, and those without progress."""


def silences_until(now: float, reading: Reading, pauses: Credit) -> Silences:
    """Those that are under way. One that outlasts a tool's `quiet_for` counts whole."""

    def length(since: float) -> float:
        for quiet in reading.quiet:
            began = max(since, quiet.since)
            if now - began - pauses.credit(began, inf) <= quiet.seconds:
                return 0.0
        return max(now - since - pauses.credit(since, inf), 0.0)

    return length(reading.silent_since), length(reading.progress_at)

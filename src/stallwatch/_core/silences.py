"""How long a silence counts for, when the longest ones of a run are measured.

What is left out is what the idle and progress limits would not have held against the agent. So a
limit above a run's longest silence would not have stopped that run.
"""

from collections.abc import Iterable
from math import inf

from stallwatch._core.activity import Quiet
from stallwatch._core.pauses import Credit

Silences = tuple[float, float]
"""The seconds without a sign of life, and those without progress."""


def silence_length(since: float, now: float, allowed: Iterable[Quiet], pauses: Credit) -> float:
    """One that outlasts a tool's `quiet_for` counts whole."""
    for quiet in allowed:
        began = max(since, quiet.since)
        if now - began - pauses.credit(began, inf) <= quiet.seconds:
            return 0.0
    return now - since - pauses.credit(since, inf)

"""Choosing the limits from how long the runs that completed were silent."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from math import ceil, inf
from typing import Any, NamedTuple

from stallwatch._core.limits import Limits, chosen

FEWEST_RUNS = 20
MARGIN = 3

_EDGES = (0, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, inf)


class Gaps(NamedTuple):
    """A run's longest times, in seconds, with no sign of life and with no progress."""

    silence: float
    without_progress: float


class Suggestion(NamedTuple):
    usual: Gaps
    """The 99th percentile of each."""
    changes: dict[str, int]
    """Seconds by setting: any that would not suit the new `idle_timeout`, and then that."""
    limits: Limits
    """The present limits with those changes."""


def suggest(runs: Sequence[Gaps], present: Limits) -> Suggestion | None:
    """None if there are too few runs to tell."""
    if len(runs) < FEWEST_RUNS:
        return None
    usual = Gaps(
        _percentile_99([run.silence for run in runs]),
        _percentile_99([run.without_progress for run in runs]),
    )
    # Unless it is set, the progress limit is twice the idle limit. So both get the same margin.
    idle = _whole_seconds(MARGIN * max(usual.silence, usual.without_progress / 2))
    progress = _whole_seconds(MARGIN * usual.without_progress)
    kept = chosen(present)
    changes: dict[str, Any] = {}
    # A cut is no progress, so the run must outlast a stalled step and then its retry.
    steps = (present.first_token_timeout, present.call_idle_timeout, present.tool_idle_timeout)
    progress = max(progress, _whole_seconds(2 * max(limit or 0 for limit in steps)))
    if (kept.get("progress_timeout", 2 * idle) or inf) < progress:
        changes["progress_timeout"] = progress
    if (kept.get("idle_warning") or 0) >= idle:
        changes["idle_warning"] = idle // 2
    changes["idle_timeout"] = idle
    return Suggestion(usual, changes, Limits(**(kept | changes)))


def count_stopped(runs: Iterable[Gaps], limits: Limits) -> int:
    """How many of the runs would have reached the idle limit or the progress limit."""
    idle, progress = limits.idle_timeout or inf, limits.progress_timeout or inf
    return sum(run.silence >= idle or run.without_progress >= progress for run in runs)


def histogram(runs: Iterable[Gaps]) -> list[tuple[float, float, int]]:
    """From, up to, and how many longest silences. It has no empty range at either end."""
    counts = Counter(bisect_right(_EDGES, run.silence) for run in runs)
    used = range(min(counts), max(counts) + 1) if counts else ()
    return [(_EDGES[index - 1], _EDGES[index], counts[index]) for index in used]


def _percentile_99(values: list[float]) -> float:
    """By nearest rank, so of fewer than 100 values it is the largest."""
    return sorted(values)[ceil(len(values) * 99 / 100) - 1]


def _whole_seconds(seconds: float) -> int:
    """Rounded up, but not for a float's error. It is never 0, which would mean no limit."""
    return max(ceil(round(seconds, 3)), 1)

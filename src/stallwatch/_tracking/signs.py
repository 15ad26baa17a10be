"""When an agent was last heard from, and the longest that it has gone unheard.

A silence counts for what the idle and progress limits would have held against the agent. So a
limit above a run's longest silence would not have stopped that run.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from stallwatch._core.activity import Quiet
from stallwatch._core.pauses import Credit
from stallwatch._tracking.excuses import Excuses
from stallwatch._tracking.sources import FollowedAgent, Probe


class Warned(NamedTuple):
    at: float
    of_progress: bool


@dataclass(slots=True, eq=False, repr=False)
class Signs:
    """Part of a run's journal. A sign is written with no lock, and all else under the journal's."""

    started: float = inf
    alive_at: float = -inf
    progress_at: float = -inf
    overheard_at: float = -inf
    """The last progress that nobody reported."""
    description: object = ""
    followed: tuple[FollowedAgent, ...] = ()
    probes: tuple[Probe, ...] = ()
    longest_idle: float = 0.0
    longest_without_progress: float = 0.0
    warnings: tuple[Warned, ...] = ()
    """Those that the present silences have had."""

    def latest(self) -> tuple[float, float, object]:
        """When the agent was last alive, when it last made progress, and what it last said."""
        alive_at, description = self.alive_at, self.description
        progress_at = max(self.progress_at, self.overheard_at, self.started)
        for followed in self.followed:
            seen = followed.seen
            if seen.active_at > alive_at:
                alive_at, description = seen.active_at, seen.description
            if followed.is_progress:
                progress_at = max(progress_at, seen.active_at)
        for probe in self.probes:
            if probe.progress_at > max(alive_at, progress_at):
                description = probe.description
            progress_at = max(progress_at, probe.progress_at)
        return alive_at if alive_at > progress_at else progress_at, progress_at, description

    def silences(self, now: float, excuses: Excuses, pauses: Credit) -> tuple[float, float]:
        """The longest without a sign of life and without progress, if the present ones ended."""
        if excuses.is_paused:
            return self.longest_idle, self.longest_without_progress
        alive_at, progress_at, _ = self.latest()
        if excuses.free_since > progress_at or excuses.retry_at > alive_at:
            alive_at = max(alive_at, excuses.free_since, excuses.retry_at)
            progress_at = max(progress_at, excuses.free_since)
        quiet = excuses.quiet()
        idle = stalled = _length(alive_at, now, quiet, pauses)
        if progress_at != alive_at:
            stalled = _length(progress_at, now, quiet, pauses)
        return max(self.longest_idle, idle), max(self.longest_without_progress, stalled)

    def end_warnings(self, at: float, *, is_progress: bool) -> bool:
        """True if a sign that was given at that time ends a silence that had its warning."""
        before = self.warnings
        self.warnings = tuple(w for w in before if at < w.at or (w.of_progress and not is_progress))
        return self.warnings != before


def _length(since: float, now: float, allowed: Iterable[Quiet], pauses: Credit) -> float:
    """A silence that outlasts a tool's `quiet_for` counts whole."""
    for quiet in allowed:
        began = max(since, quiet.since)
        if now - began - pauses.credit(began, inf) <= quiet.seconds:
            return 0.0
    return now - since - pauses.credit(since, inf)

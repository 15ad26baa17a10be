"""The health of a supervisor."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Stats:
    """From `Supervisor.stats`."""

    running: int = 0
    """Runs that have started and have no outcome yet."""
    queued: int = 0
    """Runs that have not started."""
    abandoned: int = 0
    """Runs that have an outcome, but were not seen to exit."""
    accepting: bool = True
    """False after `shutdown`, at `max_abandoned`, and while every slot and the queue are full."""
    store_ok: bool = True
    """False from a failed write to the store until one succeeds. True without a store."""

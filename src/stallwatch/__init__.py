"""Supervise agent calls by inactivity: never stop a working agent, never miss a stuck one."""

from stallwatch._config import Settings
from stallwatch._core.activity import Activity
from stallwatch._core.errors import ConfigError, Interrupted
from stallwatch._core.lifecycle import Liveness, Reason, State
from stallwatch._core.limits import Limits
from stallwatch._core.outcome import Event, Outcome, RunError, SessionBusy
from stallwatch._instrument import instrument
from stallwatch._runtime.leases import Lease
from stallwatch._runtime.ledger.record import SessionRecord
from stallwatch._runtime.run import Run
from stallwatch._runtime.supervisor import Supervisor
from stallwatch._tracking.tracker import Tracker, current
from stallwatch._workers.process import Command, CommandResult

__all__ = [
    "Activity",
    "Command",
    "CommandResult",
    "ConfigError",
    "Event",
    "Interrupted",
    "Lease",
    "Limits",
    "Liveness",
    "Outcome",
    "Reason",
    "Run",
    "RunError",
    "SessionBusy",
    "SessionRecord",
    "Settings",
    "State",
    "Supervisor",
    "Tracker",
    "current",
    "instrument",
]

"""Supervise agent calls by inactivity: never stop a working agent, never miss a stuck one."""

from ._config import Settings
from ._core.activity import Activity
from ._core.errors import ConfigError, Interrupted
from ._core.lifecycle import Liveness, Reason, State
from ._core.limits import Limits
from ._core.outcome import Event, Outcome, RunError, SessionBusy
from ._runtime.leases import Lease
from ._runtime.ledger.record import SessionRecord
from ._runtime.run import Run
from ._runtime.supervisor import Supervisor
from ._runtime.tracker import Tracker, current
from ._workers.process import Command, CommandResult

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
]

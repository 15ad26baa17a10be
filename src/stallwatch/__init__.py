"""Supervise agent calls by inactivity: never stop a working agent, never miss a stuck one."""

import importlib as _importlib
import typing as _typing

# A name is imported when it is first used, so that `current` costs a tool library no pydantic.
if _typing.TYPE_CHECKING:
    from stallwatch._config import Settings
    from stallwatch._core.activity import Activity
    from stallwatch._core.errors import ConfigError, Interrupted, Stalled
    from stallwatch._core.lifecycle import Liveness, Reason, State
    from stallwatch._core.limits import Limits
    from stallwatch._core.outcome import Event, Outcome, RunError, SessionBusy
    from stallwatch._core.stats import Stats
    from stallwatch._installation import instrument
    from stallwatch._sessions.lock import Lease
    from stallwatch._sharing.record import SessionRecord
    from stallwatch._supervisor.blocking import BlockingSupervisor
    from stallwatch._supervisor.run import Run
    from stallwatch._supervisor.stream import Stream
    from stallwatch._supervisor.supervisor import Supervisor
    from stallwatch._tracking.span import Span
    from stallwatch._tracking.tracker import Tracker, current
    from stallwatch._workers.isolated.function import Isolated
    from stallwatch._workers.process.command import Command, CommandResult
else:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names.split():
                value = getattr(_importlib.import_module(f"{__name__}.{module}"), name)
                return globals().setdefault(name, value)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


_HOMES = {
    "_config": "Settings",
    "_core.activity": "Activity",
    "_core.errors": "ConfigError Interrupted Stalled",
    "_core.lifecycle": "Liveness Reason State",
    "_core.limits": "Limits",
    "_core.outcome": "Event Outcome RunError SessionBusy",
    "_core.stats": "Stats",
    "_installation": "instrument",
    "_sessions.lock": "Lease",
    "_sharing.record": "SessionRecord",
    "_supervisor.blocking": "BlockingSupervisor",
    "_supervisor.run": "Run",
    "_supervisor.stream": "Stream",
    "_supervisor.supervisor": "Supervisor",
    "_tracking.span": "Span",
    "_tracking.tracker": "Tracker current",
    "_workers.isolated.function": "Isolated",
    "_workers.process.command": "Command CommandResult",
}

__all__ = [
    "Activity",
    "BlockingSupervisor",
    "Command",
    "CommandResult",
    "ConfigError",
    "Event",
    "Interrupted",
    "Isolated",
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
    "Span",
    "Stalled",
    "State",
    "Stats",
    "Stream",
    "Supervisor",
    "Tracker",
    "current",
    "instrument",
]

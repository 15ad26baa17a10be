"""A run's record: the details that are stored with it, and what a gateway is shown."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from math import inf
from typing import Any, NotRequired, TypedDict, cast

from stallwatch._core.lifecycle import Liveness, Reason
from stallwatch._core.limits import Limits
from stallwatch._store import ACTIVE, Held, Row

TIMEOUT, LOST, IDLE = "timeout", "lost", "idle"

HEARTBEAT = 60.0
"""The longest between two writes of an active record."""


class Details(TypedDict):
    """The stored format: keys may be added, but these keep their meaning."""

    place: list[str]
    process: list[float]
    limits: dict[str, Any]
    """Those that were chosen, by a setting or for the run."""
    metadata: dict[str, Any]
    started_at: float
    last_activity: float
    """Both in seconds since the epoch. They are shown, and decide nothing."""
    last_activity_desc: str
    written: float
    period: float
    due: float | None
    """When the run is to be stopped if it stays silent. Like `written`, in machine uptime."""
    due_reason: str | None
    # Not in the records of version 0.1:
    longest_silence: NotRequired[float]
    longest_without_progress: NotRequired[float | None]
    """In seconds. The second is known once the run has ended."""
    # Only for a `Command`:
    argv: NotRequired[list[str]]
    protocol: NotRequired[str]
    cwd: NotRequired[str | None]
    prompt: NotRequired[str | None]
    prompt_too_long: NotRequired[bool]
    agent_session_id: NotRequired[str | None]
    agent: NotRequired[list[float] | None]
    keeper: NotRequired[list[float] | None]
    terminal: NotRequired[bool]
    watch: NotRequired[list[str]]
    due_unless_changed: NotRequired[tuple[float, str, float]]
    """The uptime, reason and limit of a verdict that a change to a watched file would put off.

    It is not in `due`, on which a reaper that knows nothing of watched files acts.
    """


@dataclass(frozen=True)
class SessionRecord:
    """What the store knows of a session, and of its last run."""

    session: str | None
    """None for a run that has no session."""
    state: str
    """idle, active, completed, timeout, failed, cancelled or lost."""
    reason: str | None
    liveness: str
    started_at: datetime
    last_activity: datetime
    last_activity_desc: str = ""
    agent_session_id: str | None = None
    cwd: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    argv: list[str] | None = None
    protocol: str | None = None
    longest_silence: float | None = field(default=None, compare=False)
    """As in `Activity`. None for a record that an older release wrote."""


def details_of(row: Row) -> Details:
    return cast(Details, row.details)


def limits_of(details: Details) -> Limits:
    known = details["limits"].keys() & Limits.model_fields.keys()
    return Limits(**{name: details["limits"][name] for name in known})


def reapable_at(details: Details) -> float:
    """The uptime from which a reaper may stop a command, if this is still its latest record.

    Activity in the last period before its owner froze was never written, hence the margin.
    """
    due, period = details["due"], details["period"]
    return inf if due is None else max(due + period, details["written"] + 3 * period)


def with_files_unchanged(details: Details) -> Details:
    """The details of a command that is known to have changed none of its watched files."""
    if "due_unless_changed" not in details:
        return details
    due, reason, _ = details["due_unless_changed"]
    return {**details, "due": due, "due_reason": reason}


def session_record(row: Row, *, locked: bool = False) -> SessionRecord:
    details, idle = details_of(row), locked and row.state != ACTIVE
    return SessionRecord(
        row.session,
        IDLE if idle else row.state,
        None if idle or row.reason is None else _member(Reason, row.reason),
        _member(Liveness, row.liveness),
        datetime.fromtimestamp(details["started_at"], UTC),
        datetime.fromtimestamp(details["last_activity"], UTC),
        details["last_activity_desc"],
        details.get("agent_session_id"),
        details.get("cwd"),
        details["metadata"],
        details.get("argv"),
        details.get("protocol"),
        details.get("longest_silence"),
    )


def session_records(rows: list[Row], held: list[Held]) -> list[SessionRecord]:
    """A record for each row, and for each session that is locked but has had no run."""
    locks = {each.session: each.since for each in held if each.is_lock}
    records = [session_record(row, locked=row.session in locks) for row in rows]
    known = {row.session for row in rows}
    for session, since in locks.items():
        if session not in known:
            moment = datetime.fromtimestamp(since, UTC)
            records.append(SessionRecord(session, IDLE, None, Liveness.EXITED, moment, moment))
    return records


def _member(kind: type[StrEnum], value: str) -> str:
    with suppress(ValueError):  # A later release may have written it.
        return kind(value)
    return value

"""What another process can see of a run's owner: the process that supervises it."""

import hashlib
import os
import re
from enum import StrEnum

from stallwatch._sharing.record import HEARTBEAT, details_of
from stallwatch._store import ACTIVE, Row
from stallwatch._system import machine, process_table
from stallwatch._system.process_table import Identity

_MARK = re.compile(r"(\w+)/(\d+)/([\d.]+):")


class Trouble(StrEnum):
    DEAD = "dead"
    FROZEN = "frozen"
    SILENT = "silent"
    """It has stopped writing the record, and why cannot be seen from here."""


def is_local(row: Row) -> bool:
    """Whether the record's pids and uptimes mean here what they meant to its owner."""
    return machine.Place(*details_of(row)["place"]) == machine.here()


def trouble_with(row: Row) -> Trouble | None:
    if row.state != ACTIVE:
        return None
    if is_local(row):
        owner = process_of(row)
        if process_table.has_ended(owner):
            return Trouble.DEAD
        if (process := process_table.find(owner)) is not None and process.frozen:
            return Trouble.FROZEN
    return Trouble.SILENT if row.age > 2 * HEARTBEAT else None


def is_surely_dead(owner: Identity) -> bool:
    """Stricter than `has_ended`, as it is acted on without anyone having asked for a reaper."""
    entry = process_table.look_up(owner.pid)
    if entry is None:
        return not process_table.pid_exists(owner.pid)  # /proc can hide another user's processes.
    # Some systems move start times with the clock, and an owner that could not read its own has 0.
    is_comparable = process_table.PROCFS and owner.start != 0
    return entry.ended or (is_comparable and entry.identity != owner)


def this_process() -> Identity:
    return process_table.identify(os.getpid()) or Identity(os.getpid(), 0.0)


def ticket_prefix(owner: str) -> str:
    """The start of an owner's ticket ids. It names the process, since a lock has no record."""
    pid, start = this_process()
    return f"{owner}:{_this_place()}/{pid}/{start}:"


def read_ticket(ticket: str) -> tuple[str, Identity | None]:
    """A ticket's owner, and its process if that is named and its pid means the same here."""
    owner, _, rest = ticket.partition(":")
    if (mark := _MARK.match(rest)) and mark[1] == _this_place():
        return owner, Identity(int(mark[2]), float(mark[3]))
    return owner, None


def _this_place() -> str:
    return hashlib.sha256(ascii(tuple(machine.here())).encode()).hexdigest()[:16]


def process_of(row: Row) -> Identity:
    return identity(details_of(row)["process"])


def all_have_ended(row: Row) -> bool:
    """Whether every process that the record names, its owner too, can be seen to be gone."""
    details = details_of(row)
    named = details["process"], details.get("agent"), details.get("keeper")
    return is_local(row) and all(process_table.has_ended(identity(each)) for each in named if each)


def owner_of(row: Row) -> str:
    details = details_of(row)
    return f"pid {int(details['process'][0])} on {details['place'][0]}"


def identity(stored: list[float]) -> Identity:
    return process_table.recognise(Identity(int(stored[0]), stored[1]))

"""What another process can see of a run's owner: the process that supervises it."""

from enum import StrEnum

from stallwatch._sharing.record import HEARTBEAT, details_of
from stallwatch._store import ACTIVE, Row
from stallwatch._system import machine, process_table
from stallwatch._system.process_table import Identity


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
        owner = identity(details_of(row)["process"])
        if process_table.has_ended(owner):
            return Trouble.DEAD
        if (process := process_table.find(owner)) is not None and process.frozen:
            return Trouble.FROZEN
    return Trouble.SILENT if row.age > 2 * HEARTBEAT else None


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

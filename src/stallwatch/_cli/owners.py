"""What can be seen of the process that supervises an active run."""

from enum import StrEnum

from stallwatch._runtime.ledger.journal import HEARTBEAT
from stallwatch._runtime.ledger.owner import Place, here, identity
from stallwatch._runtime.ledger.record import details_of
from stallwatch._store import ACTIVE, Row
from stallwatch._system import process_table


class Trouble(StrEnum):
    DEAD = "dead"
    FROZEN = "frozen"
    SILENT = "silent"
    """It has stopped writing the record, and why cannot be seen from here."""


def trouble_with(row: Row) -> Trouble | None:
    if row.state != ACTIVE:
        return None
    details = details_of(row)
    if Place(*details["place"]) == here():
        owner = identity(details["process"])
        if process_table.has_ended(owner):
            return Trouble.DEAD
        if (entry := process_table.find(owner)) is not None and entry.frozen:
            return Trouble.FROZEN
    return Trouble.SILENT if row.age > 2 * HEARTBEAT else None


def all_have_ended(row: Row) -> bool:
    """Whether every process that the record names, its owner too, can be seen to be gone."""
    details = details_of(row)
    named = details["process"], details.get("agent"), details.get("keeper")
    local = Place(*details["place"]) == here()
    return local and all(process_table.has_ended(identity(each)) for each in named if each)


def owner_of(row: Row) -> str:
    details = details_of(row)
    return f"pid {int(details['process'][0])} on {details['place'][0]}"

"""Records and leases that outlive a process, on SQLite or Redis.

Each half has a version of its own, now 1. A newer one, or another program's data, is refused and
left as it is. `sqlite/schema.py` and `redis/__init__.py` have the layouts.

Session names and a record's `details` are stored as JSON. Records of release 0.1 lack the details
`longest_silence` and `longest_without_progress`, so `suggest` leaves them out.

A ticket's id is `<owner>:<place>/<pid>/<start time>:<number>`. The place is a digest of the host,
the boot and the pid namespace, so that a waiter can see whether the owner is dead. Earlier releases
wrote `<owner>:<number>`: such an owner is known by the session's last record, or else waited for
until it expires.
"""

from stallwatch._store.base import (
    ACTIVE,
    Held,
    Leases,
    News,
    Records,
    Reply,
    Row,
    Store,
    StoreError,
    StoreFull,
    Ticket,
)
from stallwatch._store.location import open_store, redact

__all__ = [
    "ACTIVE",
    "Held",
    "Leases",
    "News",
    "Records",
    "Reply",
    "Row",
    "Store",
    "StoreError",
    "StoreFull",
    "Ticket",
    "open_store",
    "redact",
]

"""Records and leases that outlive a process, on SQLite or Redis."""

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

"""Keeping open databases out of a forked child.

SQLite keeps one account of a file's locks for the whole process. A child inherits the account but
not the locks, so even a new connection of its own would take none. When the parent then closed the
file, it would delete the write-ahead log that the child is writing. So every connection is closed
before a fork, and opened again when it is next needed.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from stallwatch._store.sqlite.connection import LOCK_WAIT, Connection


class ConnectionSlot:
    """Whoever holds `lock` may use the connection."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.connection: Connection | None = None

    def close(self) -> None:
        if self.connection is not None:
            self.connection.close()
            self.connection = None


_slots: set[ConnectionSlot] = set()
_forking = threading.RLock()
"""Held from before a fork until after it. It guards `_slots` and `_held`."""
_held: list[ConnectionSlot] = []


@contextmanager
def connection_slot() -> Iterator[ConnectionSlot]:
    slot = ConnectionSlot()
    with _forking:
        _slots.add(slot)
    try:
        yield slot
    finally:
        with _forking:
            _slots.discard(slot)
            slot.close()


def _before_fork() -> None:
    _forking.acquire()
    deadline = time.monotonic() + 2 * LOCK_WAIT  # A dead disk must not hang the gateway's fork.
    for slot in _slots:
        if slot.lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            _held.append(slot)
            slot.close()


def _after_fork() -> None:
    while _held:
        _held.pop().lock.release()
    _forking.release()


def _in_child() -> None:
    _slots.clear()  # Their threads are gone.
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)

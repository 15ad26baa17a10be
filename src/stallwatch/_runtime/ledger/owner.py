"""Which process a run belongs to, in terms that another process can check."""

import os
import socket
from contextlib import suppress
from typing import NamedTuple

from ..._store.sqlite import clock
from ..._workers.process import table


class Place(NamedTuple):
    """Within one of these, pids, start times and `uptime` mean the same to everyone."""

    host: str
    boot: str
    namespace: str


def here() -> Place:
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return Place(socket.gethostname(), clock.now().boot, namespace)


def uptime() -> float:
    """Seconds that no step of the wall clock moves, and that stop while the machine sleeps."""
    return clock.now().uptime


def this_process() -> table.Identity:
    return table.identify(os.getpid()) or table.Identity(os.getpid(), 0.0)


def identity(stored: list[float]) -> table.Identity:
    return table.Identity(int(stored[0]), stored[1])

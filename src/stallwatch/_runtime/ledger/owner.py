"""Which process a run belongs to, in terms that another process can check."""

import os
import socket
from contextlib import suppress
from typing import NamedTuple

from stallwatch._system import machine, process_table


class Place(NamedTuple):
    """Within one of these, pids, start times and `uptime` mean the same to everyone."""

    host: str
    boot: str
    namespace: str


def here() -> Place:
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return Place(socket.gethostname(), machine.now().boot, namespace)


def uptime() -> float:
    """Seconds that no step of the wall clock moves, and that stop while the machine sleeps."""
    return machine.now().uptime


def this_process() -> process_table.Identity:
    return process_table.identify(os.getpid()) or process_table.Identity(os.getpid(), 0.0)


def identity(stored: list[float]) -> process_table.Identity:
    return process_table.Identity(int(stored[0]), stored[1])

"""Which machine this is, and the time as every process on it sees it."""

import contextlib
import functools
import os
import socket
import sys
import time
from typing import NamedTuple


class Moment(NamedTuple):
    boot: str
    """Differs after a reboot. Uptimes can be compared only within one boot."""
    uptime: float
    """Monotonic seconds, which stand still while the machine sleeps."""
    wall: float


def now() -> Moment:
    return Moment(_boot(), _uptime(), time.time())


class Place(NamedTuple):
    """Within one of these, pids, start times and uptimes mean the same to everyone."""

    host: str
    boot: str
    namespace: str


def here() -> Place:
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return Place(socket.gethostname(), now().boot, namespace)


if sys.platform == "win32":
    import ctypes
    import winreg

    def _uptime() -> float:
        # Here time.monotonic() runs on through sleep.
        ticks = ctypes.c_ulonglong()
        ctypes.windll.kernel32.QueryUnbiasedInterruptTime(ctypes.byref(ticks))
        return ticks.value / 1e7

    def _read_boot() -> str:
        path = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path + r"\PrefetchParameters") as key:
            return str(winreg.QueryValueEx(key, "BootId")[0])

elif sys.platform == "darwin":
    import ctypes

    _uptime = time.monotonic

    def _read_boot() -> str:
        value = ctypes.create_string_buffer(64)
        size = ctypes.c_size_t(len(value))
        ctypes.CDLL(None).sysctlbyname(
            b"kern.bootsessionuuid", value, ctypes.byref(size), None, ctypes.c_size_t(0)
        )
        return value.value.decode()

else:
    _uptime = time.monotonic

    def _read_boot() -> str:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
            return file.read().strip()


@functools.cache
def _boot() -> str:
    """Empty where the system does not tell.

    Any other fault, such as having no descriptor to spare, is raised and not remembered: a process
    that went on with the wrong boot would take every other owner for dead.
    """
    with contextlib.suppress(FileNotFoundError, PermissionError):
        return _read_boot()
    return ""


def rebooted(boot: str, uptime: float, moment: Moment) -> bool:
    """Whether the machine has restarted between an `uptime` of that `boot` and `moment`."""
    return boot != moment.boot if boot and moment.boot else uptime > moment.uptime

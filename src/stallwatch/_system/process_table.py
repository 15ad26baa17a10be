"""The machine's processes: who is who, and how to signal one without hitting another.

Linux is read through /proc, whose start times a step of the wall clock does not move. Everywhere
else it is psutil, which is asked for the start time that the kernel recorded.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from stallwatch._system import keeper

if TYPE_CHECKING:
    import psutil

PROCFS = sys.platform == "linux"
GROUPS = sys.platform != "win32"
_KINDS = "a subprocess.Popen, or an asyncio, anyio, multiprocessing or psutil process"


class Identity(NamedTuple):
    """Names one process until the machine restarts, which a pid alone does not."""

    pid: int
    start: float
    """In the system's own units. It means something only beside another start time."""


class Process(NamedTuple):
    identity: Identity
    parent: int
    group: int
    session: int
    ended: bool
    """It is a zombie: all that is left is a status for its parent."""
    frozen: bool
    failed: bool = False
    """It is a zombie whose status is known, and is not 0."""


def look_up(pid: int) -> Process | None:
    return _from_procfs(pid) if PROCFS else _from_psutil(pid)


def identify(pid: int) -> Identity | None:
    entry = look_up(pid)
    return None if entry is None else entry.identity


def recognise(stored: Identity) -> Identity:
    """What `identify` gives for it now. Earlier releases stored psutil's wall-clock time."""
    if not PROCFS:
        import psutil

        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(stored.pid)
            if process.create_time() == stored.start:
                return Identity(stored.pid, _start_of(process))
    return stored


def find(identity: Identity) -> Process | None:
    entry = look_up(identity.pid)
    return entry if entry is not None and entry.identity == identity else None


def has_ended(identity: Identity) -> bool:
    try:
        entry = find(identity)
    except OSError:
        return False
    return entry is None or entry.ended


def pid_exists(pid: int) -> bool:
    """Whether any process has this pid, even one that `look_up` is not allowed to see."""
    if sys.platform == "win32":
        import psutil

        return psutil.pid_exists(pid)
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def group_exists(group: int) -> bool:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(group, 0)
            return True
    return False


def seconds_between(earlier: Identity, later: Identity) -> float:
    return (later.start - earlier.start) / (os.sysconf("SC_CLK_TCK") if PROCFS else 1)


def scan(known: Iterable[Identity]) -> list[Process]:
    """At least the processes related to these. It takes milliseconds: keep it off the loop."""
    pids = keeper.pids() if PROCFS else _pids_from_psutil(known)
    return [entry for pid in pids if (entry := look_up(pid)) is not None]


def _pids_from_psutil(known: Iterable[Identity]) -> Iterable[int]:
    import psutil

    if GROUPS:
        return psutil.pids()
    # Windows reads its whole process table to answer for one process, so ask about few.
    pids: set[int] = set()
    for identity in sorted(known, key=lambda identity: identity.start):
        if identity.pid not in pids:
            pids.add(identity.pid)
            pids.update(process.pid for process in family_of(identity.pid))
    return pids


def family_of(pid: int) -> list[Any]:
    """psutil's objects for a process and its descendants. Empty if it cannot be seen."""
    import psutil

    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def send(identity: Identity, *names: str) -> None:
    """Send signals to a process, unless it has gone or its pid is now another's.

    Windows has no signals: there SIGTERM and SIGKILL both end the process, and the rest do nothing.
    """
    if PROCFS:
        keeper.send(*identity, *(signal.Signals[name] for name in names))
        return
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(identity.pid)
        if _start_of(process) != identity.start:
            return
        for name in names:
            if sys.platform != "win32":
                process.send_signal(signal.Signals[name])
            elif name in ("SIGTERM", "SIGKILL"):
                process.kill()


def pid_of(process: object) -> int:
    # By shape, so that no library has to be imported in order to ask.
    if not (hasattr(type(process), "kill") and hasattr(process, "pid")):
        raise TypeError(f"adopt() takes {_KINDS}, not {type(process).__name__}")
    pid = process.pid
    if pid is None:
        raise ValueError("adopt() takes a process that has been started")
    if not isinstance(pid, int) or pid <= 0:
        raise TypeError(f"adopt() takes {_KINDS}; this one's pid is {pid!r:.40}")
    if pid == os.getpid():
        raise ValueError("adopt() takes a subprocess, not the gateway's own process")
    return pid


def is_running(process: object) -> bool:
    with contextlib.suppress(OSError):
        entry = None if was_reaped(process) else look_up(pid_of(process))
        return entry is not None and not entry.ended
    return True


def was_reaped(process: object) -> bool:
    """What its owner knows already. `poll` and `exitcode` are avoided, because they reap."""
    if is_alive := getattr(process, "is_running", None):  # psutil, which checks the start time.
        return not is_alive()
    handle = getattr(process, "_popen", process)  # multiprocessing keeps the status there.
    return getattr(handle, "returncode", None) is not None


def _from_procfs(pid: int) -> Process | None:
    try:
        stat = keeper.Stat(pid)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None  # Any other error, such as having no descriptor left, says nothing about it.
    ended = stat.state in "ZX" and stat.threads <= 1  # A main thread can end before the rest.
    return Process(
        Identity(pid, stat.start),
        stat.parent,
        stat.group,
        stat.session,
        ended,
        frozen=stat.state in "Tt",
        failed=ended and stat.status != 0,
    )


def _start_of(process: "psutil.Process") -> float:
    """psutil 7.1 began to move `create_time` with the wall clock, and has no public way not to."""
    try:
        return float(process._proc.create_time(monotonic=True))  # type: ignore[attr-defined]
    except (AttributeError, TypeError):  # On Windows, and before then, it makes no adjustment.
        return process.create_time()


def _from_psutil(pid: int) -> Process | None:
    import psutil

    try:
        process = psutil.Process(pid)
        with process.oneshot():
            status = process.status()
            group = session = 0
            if sys.platform != "win32":
                with contextlib.suppress(OSError):
                    group, session = os.getpgid(pid), os.getsid(pid)
            return Process(
                Identity(pid, _start_of(process)),
                process.ppid(),
                group,
                session,
                ended=status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD),
                frozen=status == psutil.STATUS_STOPPED,
            )
    except psutil.Error:
        return None

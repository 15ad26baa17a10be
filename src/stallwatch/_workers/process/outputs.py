"""The pipes through which a subprocess writes to the gateway, and who else is holding them."""

import os
import select
import stat
from contextlib import suppress
from typing import Any, NamedTuple

from stallwatch._system import keeper, process_table
from stallwatch._system.process_table import Identity


class Output(NamedTuple):
    """The gateway's end of one. It stays its owner's, who may close it at any time."""

    descriptor: int
    inode: int

    def has_writer(self) -> bool:
        with suppress(OSError):
            if os.fstat(self.descriptor).st_ino == self.inode:
                (poll := select.poll()).register(self.descriptor, select.POLLHUP)
                return not poll.poll(0)
        return False


def outputs_of(process: Any) -> list[Output]:
    """None off Linux, and none of a kind of process that has no pipes."""
    found = []
    for number, name in ((1, "stdout"), (2, "stderr")) if process_table.PROCFS else ():
        with suppress(AttributeError, OSError, ValueError):
            if transport := getattr(process, "_transport", None):
                pipe = transport.get_pipe_transport(number)
                file = pipe.get_extra_info("pipe") or pipe.get_extra_info("socket")
            else:
                file = getattr(process, name)
            found.append(Output(file.fileno(), os.fstat(file.fileno()).st_ino))
    return found


def writers_of(outputs: list[Output]) -> list[Identity]:
    """The processes that have the other end open. uvloop uses sockets, whose ends are not found."""
    names = {f"pipe:[{output.inode}]" for output in outputs if output.has_writer()}
    pids = (pid for pid in keeper.pids() if pid != os.getpid()) if names else ()
    writers = (process_table.identify(pid) for pid in pids if _writes_to(pid, names))
    return [identity for identity in writers if identity is not None]


def _writes_to(pid: int, names: set[str]) -> bool:
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
        for link in links:
            with suppress(OSError):
                if os.readlink(link) in names and os.lstat(link).st_mode & stat.S_IWUSR:
                    return True
    return False

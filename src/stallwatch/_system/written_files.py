"""What a process and its descendants have written that has not been read from their pipes.

It is in a file, in a pipe that is read later, or in a filter such as `tail`, which shows nothing
until the end. Of the last two only the amount can be known.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from stallwatch._system.process_table import family_of, pid_of

_TAIL = 4096
_MOST_FILES = 256


class WrittenFiles:
    def __init__(self) -> None:
        self._read_to: dict[str, int] = {}
        self._counts: dict[int, tuple[int, int]] = {}
        self._unread = 0

    def grown(self, process: object) -> Iterator[tuple[str, bytes, float]]:
        """Each file's name, the last of what is new in it, and how long ago that was. May block."""
        before, self._read_to = self._read_to, {}
        for name, (path, end) in list(_being_written(process).items())[:_MOST_FILES]:
            self._read_to[name] = end
            if end == (start := before.get(name, 0)):
                continue
            start = max(start if start < end else 0, end - _TAIL)
            with suppress(OSError), open(path, "rb") as file:
                file.seek(start)
                tail = file.read(end - start)
                if start != before.get(name, 0):  # Part of a line would pass for a new one.
                    tail = tail.partition(b"\n")[2] or tail
                yield name, tail, max(time.time() - os.path.getmtime(path), 0.0)

    def is_more_held_back(self, process: object) -> bool:
        """Whether its pipes have filled, or a filter has read and not written, since last asked."""
        counts, unread = self._counts, self._unread
        self._counts, self._unread = _counts_of_filters(process), _unread_bytes(process)
        for pid, (read, written) in self._counts.items():
            read_before, written_before = counts.get(pid, (0, 0))
            if read > read_before and written == written_before:
                return True
        return self._unread > unread


def _being_written(process: object) -> dict[str, tuple[str, int]]:
    """By name, a path to each and how far it has been written."""
    import psutil

    found: dict[str, tuple[str, int]] = {}
    for each in family_of(pid_of(process)):
        with suppress(psutil.Error, OSError):
            for file in each.open_files():
                # Only Linux shows the mode and the position.
                if getattr(file, "mode", "w") != "r":
                    end = getattr(file, "position", os.path.getsize(file.path))
                    found[file.path] = max(found.get(file.path, ("", 0)), (file.path, end))
            found = _deleted_outputs(each.pid) | found
    # The gateway's own output is left out, as others write it.
    gateways = {file.path for file in psutil.Process().open_files() if file.fd in (1, 2)}
    return {name: found[name] for name in found.keys() - gateways - {*_deleted_outputs("self")}}


def _deleted_outputs(pid: int | str) -> dict[str, tuple[str, int]]:
    """A temporary file is deleted from the start, so psutil leaves it out."""
    found = {}
    for path in (f"/proc/{pid}/fd/1", f"/proc/{pid}/fd/2"):
        with suppress(OSError):
            if os.path.isfile(path) and not (status := os.stat(path)).st_nlink:
                found[os.readlink(path)] = (path, status.st_size)
    return found


def _counts_of_filters(process: object) -> dict[int, tuple[int, int]]:
    """The bytes read and written by each process whose input another of the family has fed."""
    import psutil

    readers, fed = [], set()
    for each in family_of(pid_of(process)):
        with suppress(psutil.Error, OSError, AttributeError):  # Only Linux shows these.
            source, sink = (os.readlink(f"/proc/{each.pid}/fd/{number}") for number in (0, 1))
            counts = each.io_counters()
            readers.append((each.pid, source, (counts.read_chars, counts.write_chars)))
            if sink.startswith("pipe:") and counts.write_chars:
                fed.add(sink)
    return {pid: counts for pid, source, counts in readers if source in fed}


def _unread_bytes(process: object) -> int:
    total = 0
    if sys.platform != "win32":
        import fcntl
        import termios

        for name in ("stdout", "stderr"):
            # It may be missing, closed, or one of asyncio's, which is read as it comes.
            with suppress(AttributeError, TypeError, ValueError, OSError):
                size = fcntl.ioctl(getattr(process, name), termios.FIONREAD, bytes(4))
                total += int.from_bytes(size, sys.byteorder)
    return total

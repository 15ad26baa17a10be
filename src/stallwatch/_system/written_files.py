"""What a process and its descendants have added to the files that they are writing."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress

_TAIL = 4096
_MOST_FILES = 256


class WrittenFiles:
    def __init__(self) -> None:
        self._read_to: dict[str, int] = {}

    def grown(self, pid: int) -> Iterator[tuple[str, bytes, float]]:
        """Each file's path, the last of what is new in it, and how long ago that was. May block."""
        before, self._read_to = self._read_to, {}
        for path, end in list(_being_written(pid).items())[:_MOST_FILES]:
            self._read_to[path] = end
            if end == (start := before.get(path, 0)):
                continue
            start = max(start if start < end else 0, end - _TAIL)
            with suppress(OSError), open(path, "rb") as file:
                file.seek(start)
                tail = file.read(end - start)
                if start != before.get(path, 0):  # Part of a line would pass for a new one.
                    tail = tail.partition(b"\n")[2] or tail
                yield path, tail, max(time.time() - os.path.getmtime(path), 0.0)


def _being_written(pid: int) -> dict[str, int]:
    """How far each has been written. The gateway's own output is left out, as others write it."""
    import psutil

    found: dict[str, int] = {}
    with suppress(psutil.Error):
        gateways = {file.path for file in psutil.Process().open_files() if file.fd in (1, 2)}
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with suppress(psutil.Error, OSError):
                for file in process.open_files():
                    # Only Linux shows the mode and the position.
                    if file.path not in gateways and getattr(file, "mode", "w") != "r":
                        end = getattr(file, "position", os.path.getsize(file.path))
                        found[file.path] = max(found.get(file.path, 0), end)
    return found

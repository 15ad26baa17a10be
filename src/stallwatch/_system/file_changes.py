"""Finding when anything under some paths last changed. It blocks, so it runs in a thread."""

import heapq
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from math import inf


class FileChanges:
    """Changes after the wall time `since`, as times on the clock `now`. One scan at a time.

    `ignored` gives the real paths of files that do not count. Nor do the files that this process's
    own standard output and error go to.
    """

    def __init__(
        self,
        paths: Sequence[str],
        ignored: Callable[[], set[str]],
        now: Callable[[], float],
        since: float,
    ) -> None:
        self._paths, self._ignored, self._now = paths, ignored, now
        self._offset = now() - time.time()
        self._changed_at = -inf
        self._newest = self._furthest_ahead = since
        self._missing: set[str] = set()
        self._contents: dict[str, set[str]] = {}

    def scan(self) -> Iterator[float]:
        """After each file, gives the time of the latest change that has been found."""
        # The wall clock may have been stepped, or the machine have slept, before or after a change.
        # Of the two times that it could then have, the later is taken.
        earlier_offset, self._offset = self._offset, self._now() - time.time()
        offset = max(earlier_offset, self._offset)
        if self._newest > time.time():
            self._furthest_ahead, self._newest = max(self._furthest_ahead, self._newest), -inf
        for stamp in self._stamps():
            if stamp > self._newest:
                if stamp <= time.time():
                    self._newest = stamp
                    self._changed_at = max(self._changed_at, min(stamp + offset, self._now()))
                elif stamp > self._furthest_ahead:  # A file server's clock is fast: count it once.
                    self._furthest_ahead, self._changed_at = stamp, self._now()
            yield self._changed_at

    def _stamps(self) -> Iterator[float]:
        ignored = self._ignored()
        shared = {os.path.dirname(path) for path in ignored}
        outputs = set(_own_outputs())
        folders: list[tuple[float, str]] = []  # Those that changed last are read first.

        def visit(path: str) -> float:
            try:
                status = os.lstat(path)
            except OSError:
                return -inf
            if path in ignored or (status.st_dev, status.st_ino) in outputs:
                return -inf
            # A junction of Windows is a link, though it looks like a directory.
            if stat.S_ISDIR(status.st_mode) and not getattr(status, "st_reparse_tag", 0):
                heapq.heappush(folders, (-_stamp(status), path))
                if path in shared and not self._has_other_contents(path, ignored):
                    return -inf  # Only ignored files have come or gone.
            return _stamp(status)

        for root in map(os.path.realpath, self._paths):
            if os.path.lexists(root):
                self._missing.discard(root)
                yield visit(root)
            elif root not in self._missing:
                self._missing.add(root)
                with suppress(OSError):  # If it has just been removed, only its folder shows when.
                    yield _stamp(os.lstat(os.path.dirname(root)))
        while folders:
            with suppress(OSError), os.scandir(heapq.heappop(folders)[1]) as entries:
                for entry in entries:
                    yield visit(entry.path)
            yield -inf

    def _has_other_contents(self, folder: str, ignored: set[str]) -> bool:
        before = self._contents.get(folder)
        with suppress(OSError):
            paths = (os.path.join(folder, name) for name in os.listdir(folder))
            self._contents[folder] = set(paths) - ignored
        return self._contents.get(folder) != before


def _stamp(status: os.stat_result) -> float:
    """A rename moves the status time too, and no program can set it. Windows has none."""
    return max(status.st_mtime, status.st_ctime) if sys.platform == "win32" else status.st_ctime


def _own_outputs() -> Iterator[tuple[int, int]]:
    for descriptor in 1, 2:
        with suppress(OSError):
            status = os.fstat(descriptor)
            yield status.st_dev, status.st_ino

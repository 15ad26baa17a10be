"""Standard output for results, and standard error for stallwatch's own words."""

import os
import sys
from contextlib import suppress

from stallwatch._cli.outlet import Outlet
from stallwatch._cli.text import printable


def fill_standard_descriptors() -> None:
    """If one is closed, the next file to be opened would take its number, and so its output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class Console:
    def __init__(self) -> None:
        self.out = Outlet(1)
        # Two threads on one file would shuffle its lines.
        one_file = sys.platform != "win32" and os.path.sameopenfile(1, 2)
        self.err = self.out if one_file else Outlet(2)

    def close(self) -> None:
        self.out.close()
        self.err.close()

    def print(self, *lines: str) -> None:
        self.out.write(encode("".join(f"{printable(line)}\n" for line in lines)))

    def say(self, line: str) -> None:
        opening = "\n" if self.err.mid_line else ""
        self.err.write(encode(f"{opening}stallwatch: {printable(line)}\n"))

    @property
    def failure(self) -> OSError | None:
        """Why output was lost, unless it was only that its reader wanted no more."""
        errors = (outlet.error for outlet in (self.out, self.err))
        return next((e for e in errors if e and not isinstance(e, ConnectionError)), None)

    @property
    def screen(self) -> os.terminal_size | None:
        with suppress(OSError):
            if min(size := os.get_terminal_size(self.out.descriptor)) > 0:
                return size
        return None

    async def drained(self) -> None:
        await self.out.empty.wait()
        await self.err.empty.wait()


def encode(text: str) -> bytes:
    return text.encode(sys.getfilesystemencoding(), "backslashreplace")

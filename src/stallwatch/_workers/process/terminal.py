"""A pseudo-terminal for a program's output."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO


@contextmanager
def open_terminal() -> Iterator[tuple[IO[bytes], int]]:
    """Gives our end, which stays open unless the block raises, and the program's, which does not.

    It is nobody's controlling terminal, so it sends no signals, and nothing is ever typed on it.
    """
    assert sys.platform != "win32"
    import termios

    try:
        ours, theirs = os.openpty()
    except OSError as error:
        raise OSError(error.errno, f"no pseudo-terminal is to be had: {error.strerror}") from None
    reader = open(ours, "rb", buffering=0)  # noqa: SIM115
    try:
        modes = termios.tcgetattr(theirs)
        modes[1] &= ~termios.OPOST  # Or it would put a carriage return before each line feed.
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
        columns, lines = (
            shutil.get_terminal_size()
        )  # With a width of 0, some programs draw nothing.
        termios.tcsetwinsize(theirs, (lines, columns))
        yield reader, theirs
    except BaseException:
        reader.close()
        raise
    finally:
        os.close(theirs)

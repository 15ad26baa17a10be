"""Reading a small text file."""

import json
import os
import re
import stat

from stallwatch._core.errors import ConfigError

MAX_BYTES = 1_000_000
UNREADABLE = "\ufffd"  # What stands in the text for bytes that are not UTF-8.


def read_text(path: str) -> str:
    """The text of a regular file, with LF line ends. Raises ConfigError."""
    try:
        # It is looked at before it is opened, since opening a pipe can block for ever.
        if stat.S_ISREG(mode := os.stat(path).st_mode):
            with open(path, "rb") as file:
                data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        where = "" if os.path.isabs(path) else " (the path is relative to the working directory)"
        raise ConfigError(f"{path} does not exist{where}") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError:
        raise ConfigError(f"{path!r} is not a valid path") from None
    if not stat.S_ISREG(mode):
        what = "a directory" if stat.S_ISDIR(mode) else "a pipe, socket or device"
        raise ConfigError(f"{path} is {what}: expected a file")
    text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), "replace"))
    if len(data) > MAX_BYTES:
        line = line_at(text, len(text))
        raise ConfigError(f"{path}, line {line}: the file goes past the limit of 1 MB")
    # A mark starts every file that went into a concatenation. DOS tools end a file with Ctrl-Z.
    return re.sub(r"(?m)^\ufeff+", "", text).rstrip("\x1a")


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1

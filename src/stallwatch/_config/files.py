"""Reading a small text file, however an editor saved it."""

import codecs
import os
import re
import stat

from stallwatch._core.errors import ConfigError

MAX_BYTES = 1_000_000

# UTF-32 comes first: its little-endian mark starts with UTF-16's. A file with no mark is known
# by the zero bytes of its first character, as in the YAML specification.
_WIDE_ENCODINGS = (
    (rb"\xff\xfe\0\0|[^\0]\0\0\0", "utf-32-le"),
    (rb"\0\0\xfe\xff|\0\0\0[^\0]", "utf-32-be"),
    (rb"\xff\xfe|[^\0]\0", "utf-16-le"),
    (rb"\xfe\xff|\0[^\0]", "utf-16-be"),
)


def read_text(path: str) -> str:
    """The text of a regular file, with LF line ends. Raises ConfigError."""
    try:
        # Looked at before it is opened, since opening a pipe can block for ever.
        if not stat.S_ISREG(mode := os.stat(path).st_mode):
            what = "a directory" if stat.S_ISDIR(mode) else "a pipe, socket or device"
            raise ConfigError(f"{path} is {what}: expected a file")
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except ConfigError:
        raise
    except FileNotFoundError:
        where = "" if os.path.isabs(path) else " (the path is relative to the working directory)"
        raise ConfigError(f"{path} does not exist{where}") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError:
        raise ConfigError(f"{path!r} is not a valid path") from None
    text = re.sub(r"\r\n?", "\n", _decode(data))
    if len(data) > MAX_BYTES:
        line = line_at(text, len(text))
        raise ConfigError(f"{path}, line {line}: the file goes past the limit of 1 MB")
    # A mark starts every file that went into a concatenation. DOS tools end a file with Ctrl-Z.
    return re.sub(r"(?m)^\ufeff+", "", text).rstrip("\x1a")


def line_at(text: str, position: int) -> int:
    """The number of the line that holds a position, from 1."""
    return text.count("\n", 0, position) + 1


def _decode(data: bytes) -> str:
    for start, encoding in _WIDE_ENCODINGS:
        if re.match(start, data):
            return data.decode(encoding, errors="replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        lines = data.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
        return "".join(map(_decode_line, lines))


def _decode_line(line: bytes) -> str:
    """By the line, so that one comment in a Windows code page spoils no UTF-8 elsewhere."""
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", errors="replace")

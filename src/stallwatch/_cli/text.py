"""Names and tables as a terminal should get them."""

import math
import os
import re
import shlex
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from stallwatch._core.durations import format_duration, parse_duration
from stallwatch._core.limits import Origin

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """One line, with each control or invisible character spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def without_controls(text: str) -> str:
    """Keeps tabs and line breaks."""
    return _CONTROLS.sub("", text)


def quoted(word: str) -> str:
    """A word that is safe to show, and that a shell reads back as it was."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + printable(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"


def _escape(char: str) -> str:
    try:
        return "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
    except UnicodeError:
        return ascii(char)[1:-1]


def exact_duration(seconds: float) -> str:
    """In human units, unless they would round it."""
    text = f"{seconds / 86400:g} days" if seconds > 86400 else format_duration(seconds)
    return text if parse_duration(text) == seconds else f"{seconds:.10g} s"


def tool_durations(tools: Mapping[str, float]) -> str:
    """`quiet_tools`, as its flag takes it."""
    return ",".join(
        f"{name}={'unlimited' if seconds == math.inf else exact_duration(seconds).replace(' ', '')}"
        for name, seconds in tools.items()
    )


def setting_name(origin: Origin) -> str:
    return origin.name if origin.path is None else f"{origin.name} in {origin.path}"


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    ]


def cut(line: str, columns: int) -> str:
    if _width(line) <= columns:
        return line
    line = line[:columns]
    while line and _width(line) > columns - 3:
        line = line[:-1]
    return line + "..."


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = (char for char in text if unicodedata.category(char) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)

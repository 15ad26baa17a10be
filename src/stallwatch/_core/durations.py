"""Durations as people write and read them."""

import math
import re
from datetime import timedelta
from typing import TypeAlias

from stallwatch._core.errors import ConfigError

Duration: TypeAlias = float | str | timedelta | None

ACCEPTED = (
    "a number of seconds, a duration such as 90s, 30m, 1h30m or 1.5 hours, "
    "or 0, off, false or unlimited for no limit"
)
# ".inf" is how YAML writes infinity.
_FOR_EVER = frozenset({"unlimited", "never", "inf", ".inf", "infinite", "infinity", "∞"})
OFF_WORDS = _FOR_EVER | {"off", "false", "no", "none"}

_LARGEST = 1e300  # So that a limit derived from a duration is finite too.
_UNITS = {
    name: seconds
    for seconds, names in {
        0.001: "ms msec msecs millisecond milliseconds",
        1.0: "s sec secs second seconds",
        60.0: "m min mins minute minutes",
        3600.0: "h hr hrs hour hours",
        86400.0: "d day days",
    }.items()
    for name in names.split()
}
_DECIMAL = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_NUMBER = re.compile(rf"[+-]?{_DECIMAL}(?:e[+-]?[0-9]+)?")
_PART = re.compile(rf"({_DECIMAL})\s*([a-z]+)\s*")


def parse_duration(value: object, *, unit: float = 1.0) -> float | None:
    """Give seconds, or None for off. A bare number counts in `unit` seconds.

    Raises ValueError, whose text lists the accepted forms.
    """
    if value is None or value is False:
        return None
    seconds = math.nan
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        seconds = _from_text(value.strip().lower(), unit)
    elif isinstance(value, int | float) and value is not True and abs(value) < _LARGEST:
        seconds = value * unit
    if not abs(seconds) < _LARGEST:  # Also true of NaN.
        bare = {60.0: "minutes", 3600.0: "hours"}.get(unit, "seconds")
        raise ValueError(f"expected {ACCEPTED.replace('seconds', bare)}")
    return seconds if seconds > 0 else None


def seconds_argument(argument: str, value: Duration) -> float | None:
    """A duration that a call was given. Here 0 is none at all, and "never" is infinite."""
    if value == math.inf or (isinstance(value, str) and value.strip().lower() in _FOR_EVER):
        return math.inf
    try:
        return parse_duration(value)
    except ValueError as error:
        raise ConfigError(f"{argument} is {value!r:.80}: {error}") from None


def _from_text(text: str, unit: float) -> float:
    if text in OFF_WORDS:
        return 0.0
    if _NUMBER.fullmatch(text):
        return float(text) * unit
    position = 1 if text.startswith(("+", "-")) else 0
    seconds, previous = 0.0, math.inf
    while part := _PART.match(text, position):
        size = _UNITS.get(part[2], math.inf)
        if size >= previous:  # An unknown unit, or a likely slip such as "1m30m".
            break
        seconds, previous, position = seconds + float(part[1]) * size, size, part.end()
        if position == len(text):
            return -seconds if text.startswith("-") else seconds
    return math.nan


def format_duration(seconds: float) -> str:
    """Write a length of time for a person: "0.5 s", "45 s", "30 min", "1 h 30 min"."""
    if round(seconds) < 60:
        return format_seconds(seconds)
    minutes, secs = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = ((hours, "h"), (minutes, "min"), (0 if hours else secs, "s"))
    return " ".join(f"{count} {unit}" for count, unit in parts if count)


def format_seconds(seconds: float) -> str:
    """Write seconds with no more digits than mean something: "0.25 s", "2.5 s", "1800 s"."""
    if seconds >= 10:
        return f"{seconds:.0f} s"
    return f"{round(max(seconds, 0.0), 3):.2g} s"

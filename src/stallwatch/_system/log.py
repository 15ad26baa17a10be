"""The library's log: dotted event names, facts as fields, and nothing from a healthy run."""

import logging
import traceback
from contextlib import suppress
from functools import cache
from typing import Any

from stallwatch._core.text import indented, one_line


@cache
def _logger() -> Any:
    import structlog  # Not at the top, so that a tool which only reports activity never loads it.

    return structlog.get_logger("stallwatch")


def is_logged(level: str) -> bool:
    """False only if the logger is known to drop that level."""
    with suppress(Exception):  # Not every kind of logger can tell.
        return bool(_logger().is_enabled_for(getattr(logging, level.upper())))
    return True


def log(level: str, event: str, /, **fields: object) -> None:
    """Write one event. A broken log, such as a closed pipe, never disturbs supervision.

    An exception given as `error` becomes the fields `error_type` and `exception`.
    """
    with suppress(Exception):
        error = fields.pop("error", None)
        for key, value in fields.items():
            if isinstance(value, str) and key != "stack":
                fields[key] = one_line(value)
        if isinstance(error, BaseException):
            # Text rather than `exc_info`, from which some renderers print local variables.
            fields["error_type"] = type(error).__name__
            fields["exception"] = indented("".join(traceback.format_exception(error)))
        getattr(_logger(), level)(f"stallwatch.{event}", **fields)

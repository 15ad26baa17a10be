"""The library's log: dotted event names, facts as fields, and nothing from a healthy run."""

import logging
import traceback
from contextlib import suppress

import structlog

from .._core.activity import Activity
from .._core.text import indented, one_line

_logger = structlog.get_logger("stallwatch")


def is_logged(level: str) -> bool:
    """False only if the logger is known to drop that level."""
    with suppress(Exception):  # Not every kind of logger can tell.
        return bool(_logger.is_enabled_for(getattr(logging, level.upper())))
    return True


def log(level: str, event: str, *, error: BaseException | None = None, **fields: object) -> None:
    """Write one event. A broken log, such as a closed pipe, never disturbs supervision."""
    with suppress(Exception):
        for key, value in fields.items():
            if isinstance(value, str) and key != "stack":
                fields[key] = one_line(value)
        if error is not None:
            # Text rather than `exc_info`, from which some renderers print local variables.
            fields["error_type"] = type(error).__name__
            fields["exception"] = indented("".join(traceback.format_exception(error)))
        getattr(_logger, level)(f"stallwatch.{event}", **fields)


def activity_fields(activity: Activity) -> dict[str, object]:
    return {
        "seconds_since_activity": round(activity.seconds_since_activity, 3),
        "seconds_since_progress": round(activity.seconds_since_progress, 3),
        "last_activity_desc": activity.last_activity_desc,
        "current_tool": activity.current_tool,
        "api_call_count": activity.api_call_count,
        "max_iterations": activity.max_iterations,
        "trail": [one_line(span) for span in activity.trail],
    }

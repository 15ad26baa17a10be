"""A LangGraph node's stream writes and heartbeats, of which no callback handler is told.

Both are functions on the node's `Runtime`, which LangGraph makes with `Runtime.override`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from stallwatch._tracking.tracker import Tracker
from stallwatch.integrations._shared import in_run

_DESCRIPTIONS = {"stream_writer": "a node wrote to the stream", "heartbeat": "a node's heartbeat"}


class _Reporting:
    """A writer or a heartbeat. It keeps its tracker, since a node may hand it to any thread."""

    def __init__(self, function: Callable[..., Any], tracker: Tracker, description: str) -> None:
        self._function = function
        self._description = description
        self.tracker = tracker

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and (args[0] is None or (isinstance(args[0], str) and not args[0])):
            self.tracker.keepalive(self._description)
        else:
            self.tracker.touch(self._description)
        return self._function(*args, **kwargs)


def reporting(runtime: Any) -> Any:
    """`runtime`, with a writer and a heartbeat that report to the current run, if there is one."""
    if (tracker := in_run()) is None:
        return runtime
    changes: dict[str, Any] = {}
    for name, description in _DESCRIPTIONS.items():
        function = getattr(runtime, name, None)
        reports = isinstance(function, _Reporting) and function.tracker is tracker
        if function is not None and not reports:
            changes[name] = _Reporting(function, tracker, description)
    return dataclasses.replace(runtime, **changes) if changes else runtime

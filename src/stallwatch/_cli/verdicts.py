"""A verdict in an operator's words: which limit was reached, and where that limit was set."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stallwatch._cli.arguments import flag
from stallwatch._cli.context import Context
from stallwatch._cli.text import exact_duration, quoted, setting_name
from stallwatch._core.lifecycle import Reason
from stallwatch._core.text import one_line
from stallwatch._run.observers import Snapshot

_REACHED = {
    Reason.IDLE: "after {} with no activity",
    Reason.PROGRESS: "after {} with no progress",
    Reason.STARTUP: "after {} without becoming ready",
    Reason.TOTAL: "after {} in all",
    Reason.QUEUE: "after {} of waiting for the session",
}


def reached(reason: Reason, limit: float) -> str:
    """What follows "timed out"."""
    if reason is Reason.REPETITION:
        return f"after {int(limit)} repeated steps in a row"
    return _REACHED[reason].format(exact_duration(limit))


@dataclass(frozen=True)
class Sources:
    """The limits in `flags` override those `kept` from an earlier run, and those the settings."""

    context: Context
    flags: Mapping[str, Any]
    kept: Mapping[str, Any]

    def of(self, field: str) -> str:
        origin = self.context.origins[field]
        if field in self.flags:
            return flag(field)
        if field in self.kept:
            return "the limit of the run that this continues"
        if origin.kind != "default":
            return setting_name(origin)
        if field == "progress_timeout":
            return f"twice the idle limit: {self.of('idle_timeout')}"
        return f"the default of {flag(field)}"


class WithheldLines:
    """The observer that prints a line for each verdict that `observe_only` withholds."""

    kinds = frozenset({"would_time_out"})

    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    def observe(self, kind: str, run: Snapshot, message: str) -> None:
        assert run.verdict is not None
        reason, tool = run.verdict.reason, run.activity.current_tool
        source = self._sources.of(run.verdict.field or f"{reason}_timeout")
        where = "" if tool is None else f", in the tool {quoted(one_line(tool, 60))}"
        self._sources.context.console.say(
            f"Would have timed out {reached(reason, run.verdict.limit)} ({source}){where}. "
            "It is only observed, and runs on."
        )

"""Activity that nobody reports, so that the run has to ask for it: followed agents and probes.

Asking may block, as on a lock that the hung agent holds, so it is always done in a thread.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import inf, isfinite
from numbers import Real
from typing import Any, NamedTuple, Protocol

from stallwatch._core.text import as_text
from stallwatch._system.log import log


class Followable(Protocol):
    def get_activity_summary(self) -> object: ...
    def interrupt(self, reason: str, /) -> object: ...


class Seen(NamedTuple):
    """What the last summary said."""

    active_at: float = -inf
    description: str = ""
    tool: str | None = None
    api_call_count: int = 0
    max_iterations: int | None = None


class FollowedAgent:
    """An agent object that keeps its own account of its activity."""

    def __init__(self, agent: Followable, counts_as: str) -> None:
        if counts_as not in ("progress", "keepalive"):
            raise ValueError(f"counts_as must be 'progress' or 'keepalive', not {counts_as!r}")
        for method in ("get_activity_summary", "interrupt"):
            if not callable(getattr(agent, method, None)):
                raise TypeError(f"cannot follow a {type(agent).__name__}: it has no {method}()")
        if inspect.iscoroutinefunction(agent.get_activity_summary):
            raise TypeError("get_activity_summary() is read in a thread, so it cannot be async")
        self.agent = agent
        self.is_progress = counts_as == "progress"
        self.seen = Seen()  # Replaced whole by the one thread that is reading.
        self.being_read = False
        self._complained = False

    def read(self, now: Callable[[], float], note: Callable[[Seen], None], run_id: str) -> None:
        """Take a summary for `note`. One that cannot be had or understood is no sign of life."""
        try:
            summary = self.agent.get_activity_summary()
            note(self._understand(summary, now()))
            if _get(summary, "seconds_since_activity", ...) is ...:
                raise LookupError("the summary has no seconds_since_activity")
        except BaseException as error:
            self._complain(run_id, error)
        finally:
            self.being_read = False

    def excuse(self, now: float, run_id: str, error: Exception) -> None:
        """There was no thread to read it with. That is our fault, and not its silence."""
        self.seen, self.being_read = self.seen._replace(active_at=now), False
        self._complain(run_id, error)

    def _complain(self, run_id: str, error: BaseException) -> None:
        if not self._complained:
            self._complained = True
            log("warning", "summary_failed", run_id=run_id, error=error)

    def _understand(self, summary: object, now: float) -> Seen:
        get = partial(_get, summary)
        active_at, idle = self.seen.active_at, get("seconds_since_activity")
        if isinstance(idle, Real) and not isinstance(idle, bool) and isfinite(idle):
            active_at = max(active_at, now - max(float(idle), 0.0))
        tool = get("current_tool")
        return Seen(
            active_at,
            as_text(get("last_activity_desc") or ""),
            as_text(tool) if tool else None,
            _count(get("api_call_count")),
            _count(get("max_iterations")) or None,
        )


@dataclass(slots=True, eq=False, repr=False)
class Probe:
    """A search for progress that is too costly to make before a silence matters."""

    search: Callable[[], Iterator[float]]
    """Each short step gives the time of the latest progress that it has found so far."""
    description: str
    has_work: Callable[[], bool] = lambda: True
    """Whether there is anything to search. It is quick."""
    progress_at: float = -inf
    searched_at: float = -inf
    """When the last search began that is over. All progress before then is in `progress_at`."""
    # Of the search that is under way, if one is:
    is_searching: bool = False
    asked_at: float = 0.0
    seconds_in_all: float = 0.0
    seconds_in_step: float = 0.0
    was_given_up: bool = False


def _get(summary: object, key: str, default: object = None) -> Any:
    if isinstance(summary, Mapping):
        return summary.get(key, default)
    return getattr(summary, key, default)


def _count(value: object) -> int:
    return value if isinstance(value, int) and 0 < value < 10**9 else 0

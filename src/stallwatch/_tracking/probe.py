"""Progress that nobody reports, and that is too costly to look for before a silence matters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf


@dataclass(slots=True, eq=False, repr=False)
class Probe:
    """The run's lock guards what it has found."""

    search: Callable[[], Iterator[float]]
    """Called in a thread. Each short step gives the time of the latest progress found so far."""
    description: str
    progress_at: float = -inf
    searched_at: float = -inf
    """When the last search began that is over. All progress before then is in `progress_at`."""
    # Of the search that is under way, if one is:
    is_searching: bool = False
    asked_at: float = 0.0
    seconds_in_all: float = 0.0
    seconds_in_step: float = 0.0
    was_given_up: bool = False

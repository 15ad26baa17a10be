"""When a model call that has had no content is sent once more, and what came of that."""

from math import inf
from typing import Literal, NamedTuple

Winner = Literal["first", "second", "neither"]

LONGEST_DEFAULT = 300.0
_MOST_MODELS = 256
_REMEMBERED_FOR = 3600.0


class Hedge(NamedTuple):
    """A model call that was sent twice."""

    model: str
    winner: Winner
    seconds: float
    """From the first request to the content, or to the end."""


class SlowModels:
    """Those that have answered a first request after the second was sent. They were merely slow."""

    def __init__(self) -> None:
        self._took: dict[str, tuple[float, float]] = {}

    def learn(self, hedge: Hedge, now: float) -> None:
        if hedge.winner == "first":
            # A new dictionary, so that any thread may read it.
            recent = list(self._took.items())[1 - _MOST_MODELS :]
            self._took = dict([*recent, (hedge.model, (hedge.seconds, now))])

    def took(self, model: str, now: float) -> float:
        seconds, when = self._took.get(model, (0.0, -inf))
        return seconds if now - when < _REMEMBERED_FOR else 0.0


def wait_before_hedge(hedge_after: float, took: float, limit: float) -> float:
    """`took` is the time of a model that was slow, and `limit` is what would end the call.

    Twice that time may be past the limit. Halfway there, a call that has stalled is still saved.
    """
    return max(hedge_after, min(2 * took, (took + limit) / 2) if took else 0.0)

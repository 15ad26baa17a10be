"""What a journal asks of those above it: the run that keeps it, and the carrier of its output."""

from collections.abc import Callable
from math import inf
from typing import Literal, Protocol

from stallwatch._core.hedges import Hedge
from stallwatch._core.pauses import Credit
from stallwatch._tracking.place import Callback
from stallwatch._tracking.scope import Scope
from stallwatch._tracking.sources import FollowedAgent


class Owner(Protocol):
    """The run that keeps a journal. It hears only what cannot wait until its next look.

    These are called in any thread, and the first three with the lock held.
    """

    def look_by(self, when: float, limit: float = inf) -> None:
        """Have the journal read by then. `limit` is that of a step which has begun."""

    def pauses(self) -> Credit: ...
    def time_to_answer(self, model: str) -> float:
        """How long that model took, if it has lately been merely slow. Otherwise 0."""

    def hedged(self, hedge: Hedge) -> None: ...
    def announce_soon(self, kind: Literal["waiting", "resumed"]) -> None: ...
    def judge_step(self, scope: Scope) -> None: ...
    def call_back(self, callback: Callback) -> None: ...
    def follow(self, followed: FollowedAgent) -> None: ...
    def adopt(self, process: object, scope: Scope, within: Scope | None) -> Callable[[], None]: ...
    def trace(self, pid: int) -> None: ...
    def thread_left(self) -> None: ...
    def on_loop(self) -> bool: ...
    def runners(self) -> list[object]:
        """The agent's own task or thread."""

    def is_alone(self) -> bool:
        """Whether no other run has been going at any time during this one."""


class Courier(Protocol):
    """What carries the agent's output, and so may be the one that keeps it silent."""

    def excused_until(self) -> tuple[float, float]:
        """Up to when it is to blame for a lack of life, and for a lack of progress."""

    def unread_since(self) -> float | None: ...

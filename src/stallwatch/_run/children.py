"""The link between a child run and its parent. It belongs to the loop."""

from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from stallwatch._core.lifecycle import Reason
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.scope import INNERMOST, Kind, Scope


class Relative(Protocol):
    journal: Journal

    def claim(self, reason: Reason) -> bool: ...
    def begin_stop(self) -> None: ...
    def changed(self) -> None: ...


R = TypeVar("R", bound=Relative)


class _InTurn:
    """Takes steps in turn, not one inside another, so that no chain of runs is too deep to stop."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()
        self._busy = False

    def take(self, step: Callable[[], None]) -> None:
        self._waiting.append(step)
        if not self._busy:
            self._busy = True
            try:
                while self._waiting:
                    self._waiting.popleft()()
            finally:
                self._busy = False


class ChildLink(Generic[R]):
    """Shows the child as a span of its parent's, which pauses the parent's clocks."""

    __slots__ = (
        "_awaiting",
        "_child",
        "_first_awaited",
        "_in_turn",
        "_queued",
        "_span",
        "_within",
        "parent",
    )

    def __init__(self, parent: R, child: R, above: "ChildLink[R] | None") -> None:
        self.parent, self._child = parent, child
        self._in_turn: _InTurn = _InTurn() if above is None else above._in_turn
        self._span: Scope | None = None
        self._queued = False
        self._within = INNERMOST.get()
        self._awaiting = 0
        self._first_awaited: float | None = None

    def queued(self) -> None:
        self._queued = True
        self.awaited(0)

    def awaited(self, change: int) -> None:
        """The parent has begun (1) or ceased (-1) to await the child."""
        self._awaiting += change
        # A wait, which has a limit: two parents can each have a child queued behind the other.
        if self._queued and bool(self._awaiting) != bool(self._span):
            self._show(Kind.WAIT if self._awaiting else None, "a child run to start")

    def started(self) -> None:
        self._queued = False
        self._show(Kind.CHILD, "")

    def end_child(self) -> None:
        if self._child.claim(Reason.PARENT):
            self._in_turn.take(self._child.begin_stop)

    def close(self, *, failed: bool) -> None:
        """The child has its outcome."""
        self._queued = False
        if self._span is not None:
            self.parent.journal.close(self._span, failed=failed)
        self._in_turn.take(self.parent.changed)

    def _show(self, kind: Kind | None, name: str) -> None:
        journal, last, self._span = self.parent.journal, self._span, None
        if kind is not None:
            self._span = Scope(kind, name)
            if kind is Kind.WAIT:  # Or a parent that polls its child could wait for ever.
                if self._first_awaited is None:
                    self._first_awaited = journal.now()
                self._span.began = self._first_awaited
            journal.open(self._span, self._within)  # It pauses the step in which it was started.
        if last is not None:
            journal.close(last)

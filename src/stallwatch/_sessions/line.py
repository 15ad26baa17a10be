"""The gate of a session, of a lock's runs, or of the execution slots."""

from collections import OrderedDict
from collections.abc import Callable

from stallwatch._core.lifecycle import Reason
from stallwatch._core.messages import STORE
from stallwatch._sessions.waiter import Waiter


class Line:
    """A gate with a number of places, first in, first out."""

    __slots__ = ("_holders", "_name", "_on_empty", "_places", "_serving", "_session", "_waiting")

    is_queue: bool = True

    def __init__(
        self, name: str, places: int, on_empty: Callable[[str], object] | None, session: str = ""
    ) -> None:
        """`on_empty` is given `session`, so that all lines can share one callback."""
        self._name = name
        self._places = places
        self._on_empty, self._session = on_empty, session
        self._holders: dict[Waiter, None] = {}
        self._waiting: OrderedDict[Waiter, None] | None = None
        self._serving = False

    @property
    def name(self) -> str:
        """To wait behind one who only waits for a store that is down is to wait for the store."""
        for holder in self._holders:
            if not holder.room.is_store_down():
                break
            if holder in holder.room.waiters and holder.waiting_for == STORE:
                return STORE
        return self._name

    @property
    def is_full(self) -> bool:
        return len(self._holders) >= self._places or bool(self._waiting)

    @property
    def holders(self) -> list[Waiter]:
        return list(self._holders)

    @property
    def waiting(self) -> list[Waiter]:
        return list(self._waiting or ())

    def enter(self, waiter: Waiter) -> bool:
        if not self.is_full:
            self._holders[waiter] = None
            return True
        if self._waiting is None:
            self._waiting = OrderedDict()
        self._waiting[waiter] = None
        return False

    def leave(self, waiter: Waiter) -> None:
        self._holders.pop(waiter, None)
        if self._waiting:
            self._waiting.pop(waiter, None)
        if self._serving:  # A waiter that ends as it is served must not recurse into the next.
            return
        self._serving = True
        try:
            while self._waiting and len(self._holders) < self._places:
                first, _ = self._waiting.popitem(last=False)
                self._holders[first] = None
                first.proceed()
        finally:
            self._serving = False
        if not self._holders and self._on_empty is not None:
            self._on_empty(self._session)

    def clear(self, reason: Reason) -> bool:
        """End everything here, the last first so that none starts. True if any was still going."""
        ended = [waiter.revoke(reason) for waiter in reversed(self.holders + self.waiting)]
        return any(ended)

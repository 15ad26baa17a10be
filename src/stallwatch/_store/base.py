"""What the runtime needs of a store: records of runs, and a line of tickets for each session.

The two halves fail apart, so that records which cannot be written keep nobody from a session.
Every method can be repeated after a lost reply, never blocks the event loop, and is atomic, except
that `pages`, `active`, `completed` and `prune` work a page at a time. Each raises `StoreError`
within a few seconds if it cannot do its work, and tries afresh when next called, even once closed.
A call that raised, or was cancelled, may still have taken effect.
"""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

ACTIVE = "active"

PAGE = 500
"""The most rows that one step of a long read or a pruning handles."""

DORMANT_LIFE = 86400.0
"""How long an owner whose time is up is kept, if it keeps nobody waiting."""


class StoreError(OSError):
    """The store cannot be used. The text is one line, names the store, and has no password."""


class StoreFull(StoreError):
    """The store has no room for the change, and has made none of it."""


@dataclass(frozen=True)
class Row:
    """The record of one run."""

    run_id: str
    session: str | None
    owner: str
    """The supervisor that runs it."""
    state: str
    """`ACTIVE`, or how it ended."""
    reason: str | None
    liveness: str
    revision: int
    """Rises with each write by the owner."""
    details: Mapping[str, Any]
    """JSON that means nothing to the store."""
    age: float = field(default=0.0, compare=False)
    """On reading: the seconds since it was last written, by the store's clock."""


class Records(Protocol):
    """A store subclasses this, and provides the methods that have no body here."""

    async def write(self, rows: Sequence[Row]) -> list[Row]:
        """Insert or replace rows, but never with a lower revision.

        A stored row with a final state keeps its state and reason, and takes `liveness` unless its
        own is "exited". It takes the rest only from a row that is final too. Gives the stored rows
        whose final state or reason differs from what was to be written.
        A run's session never changes.
        """

    async def finish(self, row: Row, state: str, reason: str | None, liveness: str) -> bool:
        """End another owner's run. False unless it is still active and at `row.revision`."""

    async def latest(self, session: str) -> Row | None:
        """The session's row that was inserted last."""

    async def page(self, index: Literal["overview", "active"], after: int) -> dict[int, Row]:
        """The first `PAGE` rows whose serial number is above `after`, by that number."""

    def completed(self, keys: Sequence[str]) -> AsyncIterator[list[list[float | None]]]:
        """For each completed row, the numbers that its details have under `keys`, or None.

        The store picks them out, since decoding whole rows costs several times as much. A row
        comes once, in no set order. One that is completed or pruned meanwhile may be missing.
        """

    async def prune_page(self, age: float) -> int:
        """As `prune`, for at most `PAGE` rows."""

    async def active(self) -> list[Row]:
        """Every active row, oldest first."""
        return [row async for page in self.pages("active") for row in page]

    async def pages(self, index: Literal["overview", "active"]) -> AsyncIterator[list[Row]]:
        """All of a long list, in steps short enough to hold up neither the loop nor the store.

        "overview" has the latest row of each session, and the active rows with no session.
        A session comes again in a later page if it has had a new run meanwhile.
        """
        page = await self.page(index, 0)
        yield list(page.values())
        while len(page) == PAGE:
            page = await self.page(index, max(page))
            yield list(page.values())

    async def prune(self, age: float) -> int:
        """Delete the rows that ended more than `age` seconds ago. Gives how many."""
        total = 0
        while (count := await self.prune_page(age)) == PAGE:
            total += count
        return total + count

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Ticket:
    """A place in a session's line. The first in line holds the session."""

    id: str
    session: str
    if_busy: Literal["queue", "reject", "replace"]
    """With "reject" it joins only an empty line. "replace" sends "superseded" to all ahead."""
    is_lock: bool


@dataclass(frozen=True)
class News:
    """What has happened to a ticket.

    granted:    it is first in line; `token` is higher than any the session has had.
    waiting:    it has joined behind others.
    busy:       it was to be rejected, and has not joined.
    requested:  `cancel` asks for its end. It keeps its place until it leaves.
    superseded: likewise, from a ticket that replaces it.

    A ticket hears each kind at most once. For one `ttl` after the store has lost data nothing is
    granted, and a ticket is "waiting" or "busy" even if its line is empty.
    """

    ticket: str
    kind: Literal["granted", "waiting", "busy", "requested", "superseded"]
    token: int = 0


@dataclass(frozen=True)
class Reply:
    generation: str
    """Differs from the last if all the owner's tickets are gone: it expired, or data was lost."""
    cursor: int
    """Means something only to the store."""
    news: Sequence[News]
    """In order."""


@dataclass(frozen=True)
class Held:
    """The first ticket of a session's line."""

    session: str
    is_lock: bool
    since: float
    """When it was granted, in seconds since the epoch."""


class Leases(Protocol):
    async def exchange(
        self,
        owner: str,
        ttl: float,
        last: Reply | None,
        leave: Sequence[str],
        join: Sequence[Ticket],
    ) -> Reply:
        """Keep all the owner's tickets for `ttl` more seconds, remove some, and then add some.

        Gives all news since the reply `last`. An owner whose time is up is dropped when another
        owner's ticket is in line behind one of its own, or after a day, and not before: one that
        was only suspended, and kept nobody waiting, goes on. Costs what changed, not what is held.

        A ticket that is in line already, or is in `leave` too, does not join. If the reply has a
        new generation, `join` was applied in that generation and is answered in `news`. News may
        name a ticket that has left. An owner makes one call at a time.
        """

    async def renew(self, owner: str, ttl: float, last: Reply) -> bool:
        """Keep the owner's tickets for at least `ttl` more seconds, and do nothing else.

        False, with nothing changed, if the next exchange after `last` would give a new generation.
        It is one short step for the store, and may overlap an exchange.
        """

    def clone(self) -> "Leases":
        """The same leases through connections of their own, for another thread's event loop."""

    async def cancel(self, session: str) -> list[str]:
        """Send "requested" to all tickets in the line whose owner's time is not up. Gives them."""

    async def line(self, session: str) -> list[str]:
        """The tickets in a session's line whose owner's time is not up, the first first."""

    async def held(self, session: str | None = None) -> list[Held]:
        """The sessions, or that one, held by an owner whose time is not up."""

    async def drop(self, owner: str) -> None:
        """Remove an owner that has left or is known to be dead, with its tickets."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Store:
    records: Records
    leases: Leases
    files: Callable[[], set[str]] = set
    """Gives the real paths of the files that it may write on this machine. It may block."""

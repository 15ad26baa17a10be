"""One transaction on the sessions' lines. The Redis script follows the same rules.

One rising counter, never behind the clock, numbers everything: tickets, news (a grant's number is
its token), generations and cursors.

An owner whose time is up is looked at once. If it keeps someone waiting it is dropped; if not it is
dormant. So after a sweep the only such owner in a line is at its end, where a join finds it.

Lost data shows in the cursor that an owner brings: it is ahead of the owner's entry, or there is no
entry though no drop can account for that. Every lease in the lost data was last renewed before
`born`, so no session is granted until one `ttl` after that.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal

from stallwatch._store.base import DORMANT_LIFE, News, Reply, Ticket
from stallwatch._store.codec import to_json
from stallwatch._store.sqlite.connection import Connection, each, fields, items
from stallwatch._system import machine

# A clock that is set absurdly far ahead must leave the counter room below 2**53.
_CLOCK_CAP = 2**52

_FIRST = "(SELECT min(serial) FROM tickets WHERE session = value)"
_LAST = "(SELECT max(serial) FROM tickets WHERE session = value)"
_KEEPS_WAITING = """EXISTS (
    SELECT 1 FROM tickets AS own CROSS JOIN tickets AS next ON next.serial = (
        SELECT min(serial) FROM tickets WHERE session = own.session AND serial > own.serial
    ) WHERE own.owner = owners.owner AND next.owner != own.owner
)"""


@dataclass
class _Meta:
    boot: str
    counter: int
    born: int
    """The counter when the data began, or was last found to have a gap."""
    born_uptime: float
    dropped: int
    """The counter when an owner was last removed."""
    hold_until: float | None


@contextlib.contextmanager
def changing(db: Connection) -> Iterator["Lines"]:
    with db.writing():
        lines = Lines(db)
        yield lines
        lines.save()


class Lines:
    def __init__(self, db: Connection) -> None:
        self._db = db
        self._now = now = machine.now()
        self._news: list[tuple[int, str, str, str]] = []
        self._vacated: list[str] = []
        floor = min(int(now.wall * 1e6), _CLOCK_CAP)
        stored = db.one("SELECT boot, counter, born, born_uptime, dropped, hold_until FROM meta")
        if stored is None:
            db.run("INSERT INTO meta VALUES ('', 0, 0, 0, 0, NULL)")
        self._meta = meta = _Meta(*stored or (now.boot, floor, floor, now.uptime, 0, None))
        meta.counter = max(meta.counter, floor)
        if machine.rebooted(meta.boot, meta.born_uptime, now):
            for table in ("owners", "tickets", "news"):
                db.run(f"DELETE FROM {table}")
            meta.boot, meta.born_uptime, meta.hold_until = now.boot, now.uptime, None
            meta.dropped = self._next()

    def save(self) -> None:
        self._grant()
        self._post()
        self._db.run(
            "UPDATE meta SET boot = :boot, counter = :counter, born = :born,"
            " born_uptime = :born_uptime, dropped = :dropped, hold_until = :hold_until",
            **asdict(self._meta),
        )

    def recognise(self, owner: str, ttl: float, last: Reply | None) -> int:
        """The owner's generation. Forgets the news that it has had, and notices lost data."""
        meta = self._meta
        known = self._db.one("SELECT generation, cursor FROM owners WHERE owner = :o", o=owner)
        if last is None:
            return known[0] if known else self._next()
        meta.counter = max(meta.counter, last.cursor)
        if known and last.cursor <= known[1]:
            self._db.run(
                "DELETE FROM news WHERE owner = :o AND serial <= :c", o=owner, c=last.cursor
            )
            return int(known[0])
        if known or not meta.born < last.cursor < meta.dropped:
            if last.cursor > meta.born:
                meta.born, meta.born_uptime = self._next(), self._now.uptime
            until = meta.born_uptime + ttl
            if until > self._now.uptime:
                meta.hold_until = max(until, meta.hold_until or 0)
            self.drop([owner])
        return self._next()

    def leave(self, owner: str, tickets: list[str]) -> None:
        if tickets:
            self._remove(f"owner = :owner AND ticket IN {items('ids')}", owner=owner, ids=tickets)

    def drop(self, owners: list[str]) -> None:
        theirs = f"owner IN {items('owners')}"
        if owners and self._db.run(f"DELETE FROM owners WHERE {theirs}", owners=owners):
            self._post()
            self._db.run(f"DELETE FROM news WHERE {theirs}", owners=owners)
            self._remove(theirs, owners=owners)
            self._meta.dropped = self._next()

    def sweep(self, caller: str) -> None:
        """Deal with the other owners whose time is up, and pass on the sessions that are free."""
        now = self._now.uptime
        due = self._db.table(
            f"owner, expires <= :long_ago OR {_KEEPS_WAITING}",
            "owners WHERE owner != :caller"
            " AND (dormant = 0 AND expires <= :now OR dormant = 1 AND expires <= :long_ago)",
            caller=caller,
            now=now,
            long_ago=now - DORMANT_LIFE,
        )
        self.drop([owner for owner, goes in due if goes])
        if spared := [owner for owner, goes in due if not goes]:
            self._db.run(f"UPDATE owners SET dormant = 1 WHERE owner IN {items('o')}", o=spared)
        if self._meta.hold_until is not None and self._meta.hold_until <= now:
            self._meta.hold_until = None
            self._vacated += [row[0] for row in self._db.table("session", "tickets")]
        self._grant()

    def join(self, owner: str, tickets: list[Ticket], left: set[str]) -> None:
        wanted = [(ticket, to_json(ticket.session)) for ticket in self._new(owner, tickets, left)]
        if not wanted:
            return
        sessions = list({session for _, session in wanted})
        taken = {name for name, _, dormant in self._ends(_FIRST, sessions, owner) if not dormant}
        holding_back = self._meta.hold_until is not None
        rows, replaced, joined = [], {}, set()
        for ticket, session in wanted:
            must_wait = holding_back or session in taken
            if must_wait and ticket.if_busy == "reject":
                self._tell(owner, ticket.id, "busy")
                continue
            serial = self._tell(owner, ticket.id, "waiting" if must_wait else "granted")
            since = None if must_wait else self._now.wall
            rows.append((serial, owner, ticket.id, session, ticket.is_lock, since))
            taken.add(session)
            joined.add(session)
            if must_wait and ticket.if_busy == "replace":
                replaced[session] = serial
        self.drop(
            [other for _, other, dormant in self._ends(_LAST, list(joined), owner) if dormant]
        )
        self._db.run(
            "INSERT INTO tickets (serial, owner, ticket, session, is_lock, since)"
            f" SELECT {fields(6)} FROM {each('rows')}",
            rows=rows,
        )
        if replaced:
            ahead = self._db.table(
                "serial",
                f"{each('replaced')} CROSS JOIN tickets ON session = json_extract(value, '$[0]')"
                " AND serial < json_extract(value, '$[1]') AND NOT superseded",
                replaced=list(replaced.items()),
            )
            self.ask_to_end("superseded", [serial for (serial,) in ahead])

    def ask_to_end(self, kind: Literal["requested", "superseded"], serials: list[int]) -> None:
        untold = f"serial IN {items('serials')} AND NOT {kind}"
        rows = self._db.table("serial, owner, ticket", f"tickets WHERE {untold}", serials=serials)
        self._db.run(f"UPDATE tickets SET {kind} = 1 WHERE {untold}", serials=serials)
        for _, owner, ticket in rows:
            self._tell(owner, ticket, kind)

    def renew(self, owner: str, generation: int, term: float) -> Reply:
        self._grant()
        self._post()
        cursor = self._next()
        self._db.run(
            "REPLACE INTO owners VALUES (:owner, :generation, :cursor, :expires, 0)",
            owner=owner,
            generation=generation,
            cursor=cursor,
            expires=self._now.uptime + term,
        )
        rows = self._db.table("serial, ticket, kind", "news WHERE owner = :owner", owner=owner)
        news = [News(ticket, kind, n if kind == "granted" else 0) for n, ticket, kind in rows]
        return Reply(str(generation), cursor, news)

    def _new(self, owner: str, tickets: list[Ticket], left: set[str]) -> list[Ticket]:
        """Without those that an earlier try of the same call has dealt with."""
        new = {ticket.id: ticket for ticket in tickets if ticket.id not in left}
        if new:
            for (ticket,) in self._db.table(
                "ticket",
                f"(SELECT ticket FROM tickets WHERE owner = :owner AND ticket IN {items('ids')}"
                " UNION SELECT ticket FROM news WHERE owner = :owner AND kind = 'busy')",
                owner=owner,
                ids=list(new),
            ):
                new.pop(ticket, None)
        return list(new.values())

    def _ends(self, end: str, sessions: list[str], caller: str) -> list[list[str]]:
        """For one end of each line that is not empty: the session, the owner, and if dormant."""
        return self._db.table(
            "session, owner, dormant AND owner != :caller",
            f"{each('sessions')} CROSS JOIN tickets ON serial = {end}"
            " CROSS JOIN owners USING (owner)",
            sessions=sessions,
            caller=caller,
        )

    def _remove(self, condition: str, **values: object) -> None:
        holders = f"tickets WHERE {condition} AND since IS NOT NULL"
        self._vacated += [session for (session,) in self._db.table("session", holders, **values)]
        self._db.run(f"DELETE FROM tickets WHERE {condition}", **values)

    def _grant(self) -> None:
        sessions, self._vacated = list(set(self._vacated)), []
        if not sessions or self._meta.hold_until is not None:
            return
        rows = self._db.table(
            "serial, owner, ticket",
            f"{each('sessions')} CROSS JOIN tickets ON serial = {_FIRST} AND since IS NULL",
            sessions=sessions,
        )
        if rows:
            self._db.run(
                f"UPDATE tickets SET since = :wall WHERE serial IN {items('serials')}",
                wall=self._now.wall,
                serials=[row[0] for row in rows],
            )
        for _, owner, ticket in rows:
            self._tell(owner, ticket, "granted")

    def _tell(self, owner: str, ticket: str, kind: str) -> int:
        serial = self._next()
        self._news.append((serial, owner, ticket, kind))
        return serial

    def _post(self) -> None:
        news, self._news = self._news, []
        if news:
            self._db.run(f"INSERT INTO news SELECT {fields(4)} FROM {each('news')}", news=news)

    def _next(self) -> int:
        self._meta.counter += 1
        return self._meta.counter

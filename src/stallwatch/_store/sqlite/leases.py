"""Leases in SQLite: what can be done in one statement. Transactions are in lines.py."""

import json
from collections.abc import Sequence
from typing import Any

from stallwatch._store.base import DORMANT_LIFE, Held, Reply, Ticket
from stallwatch._store.codec import to_json
from stallwatch._store.sqlite.connection import Connection, items
from stallwatch._store.sqlite.database import Database
from stallwatch._store.sqlite.lines import changing
from stallwatch._store.sqlite.schema import LEASES
from stallwatch._system import machine

_NOTHING_DUE = """
    SELECT boot, born_uptime, expires FROM owners, meta
    WHERE owner = :owner AND cursor = :cursor AND expires <= :latest
        AND (hold_until IS NULL OR hold_until > :now)
        AND NOT EXISTS (SELECT 1 FROM news WHERE owner = :owner)
        AND NOT EXISTS (SELECT 1 FROM owners WHERE dormant = 0 AND expires <= :now)
        AND NOT EXISTS (SELECT 1 FROM owners WHERE dormant = 1 AND expires <= :long_ago)
"""
# One statement holds the write lock only while SQLite works, and never while Python awaits the GIL.
_RENEW = f"""
    UPDATE owners SET expires = max(expires, :until), dormant = 0
    WHERE owner = :owner AND generation = :generation AND cursor >= :cursor
        AND (SELECT user_version FROM pragma_user_version) <= {LEASES.version}
"""
_IN_SESSION = f"session = {items('session')}"


class SqliteLeases(Database):
    async def exchange(
        self,
        owner: str,
        ttl: float,
        last: Reply | None,
        leave: Sequence[str],
        join: Sequence[Ticket],
    ) -> Reply:
        leaving, joining = list(leave), list(join)
        # A process that is frozen while it writes blocks all others. So a renewal is for a little
        # more than was asked, and until that is used up a call that changes nothing only reads.
        term = ttl + min(ttl / 20, 1.0)

        def exchange(db: Connection) -> Reply:
            if last and not leaving and not joining and _only_renew(db, owner, last, ttl, term):
                return Reply(last.generation, last.cursor, [])
            with changing(db) as lines:
                generation = lines.recognise(owner, ttl, last)
                lines.leave(owner, leaving)
                lines.sweep(owner)
                lines.join(owner, joining, set(leaving))
                return lines.renew(owner, generation, term)

        return await self.call(exchange)

    async def renew(self, owner: str, ttl: float, last: Reply) -> bool:
        return await self.call(lambda db: _renew(db, owner, last, machine.now().uptime + ttl))

    def clone(self) -> "SqliteLeases":
        return SqliteLeases(self._path, self._schema)

    async def cancel(self, session: str) -> list[str]:
        def cancel(db: Connection) -> list[str]:
            with changing(db) as lines:
                live = _live(db, "ticket", _IN_SESSION, session)
                lines.ask_to_end("requested", [serial for serial, _ in live])
                return [ticket for _, ticket in live]

        return await self.call(cancel)

    async def line(self, session: str) -> list[str]:
        live = await self.call(lambda db: _live(db, "ticket", _IN_SESSION, session))
        return [ticket for _, ticket in live]

    async def held(self, session: str | None = None) -> list[Held]:
        condition = "since IS NOT NULL" + ("" if session is None else f" AND {_IN_SESSION}")

        def held(db: Connection) -> list[Held]:
            rows = _live(db, "session, is_lock, since", condition, session)
            return [
                Held(json.loads(name), bool(is_lock), since) for _, name, is_lock, since in rows
            ]

        return await self.call(held)

    async def drop(self, owner: str) -> None:
        def drop(db: Connection) -> None:
            with changing(db) as lines:
                lines.drop([owner])

        await self.call(drop)


def _only_renew(db: Connection, owner: str, last: Reply, ttl: float, term: float) -> bool:
    """Do an exchange with no transaction. False if there is news, or anything else is due."""
    now = machine.now()
    found = db.one(
        _NOTHING_DUE,
        owner=owner,
        cursor=last.cursor,
        now=now.uptime,
        latest=now.uptime + term,
        long_ago=now.uptime - DORMANT_LIFE,
    )
    if found is None or machine.rebooted(found[0], found[1], now):
        return False
    return found[2] >= now.uptime + ttl or _renew(db, owner, last, now.uptime + term)


def _renew(db: Connection, owner: str, last: Reply, until: float) -> bool:
    generation = int(last.generation)
    return db.run(_RENEW, owner=owner, generation=generation, cursor=last.cursor, until=until) > 0


def _live(db: Connection, columns: str, condition: str, session: str | None) -> list[list[Any]]:
    """`serial` and `columns` of the tickets whose owner's time is not up, the oldest first."""
    meta = db.one("SELECT boot, born_uptime FROM meta")
    now = machine.now()
    if meta is None or machine.rebooted(meta[0], meta[1], now):
        return []
    return db.table(
        f"serial, {columns}",
        f"tickets CROSS JOIN owners USING (owner) WHERE expires > :now AND {condition}",
        now=now.uptime,
        session=[to_json(session)],
    )

"""Leases in Redis. The work is done by leases.lua."""

import itertools
import json
import uuid
from collections.abc import Sequence
from typing import Any

from stallwatch._store.base import DORMANT_LIFE, Held, News, Reply, Ticket
from stallwatch._store.codec import to_json
from stallwatch._store.redis.script import Script, digest
from stallwatch._store.redis.server import Server


class RedisLeases(Script):
    def __init__(self, server: Server, prefix: str, half: str) -> None:
        super().__init__(server, prefix, half)
        # A call that timed out may reach the server after its repeat, and join a ticket that has
        # since left. Calls are numbered so that the server can tell.
        self._client = uuid.uuid4().hex
        self._calls = itertools.count(1)

    async def exchange(
        self,
        owner: str,
        ttl: float,
        last: Reply | None,
        leave: Sequence[str],
        join: Sequence[Ticket],
    ) -> Reply:
        return await self.call(
            "exchange",
            _read_reply,
            owner=owner,
            ttl=ttl,
            cursor=last and last.cursor,
            leave=list(leave),
            join=[
                (t.id, digest(t.session), to_json(t.session), t.if_busy, t.is_lock) for t in join
            ],
            client=self._client,
            call=next(self._calls),
            dormant_life=DORMANT_LIFE,
        )

    async def renew(self, owner: str, ttl: float, last: Reply) -> bool:
        known = {"generation": last.generation, "cursor": last.cursor}
        return await self.call("renew", bool, owner=owner, ttl=ttl, **known)

    def clone(self) -> "RedisLeases":
        return RedisLeases(self._server, self._prefix, self._half)

    async def cancel(self, session: str) -> list[str]:
        return await self.call("cancel", list, line=digest(session))

    async def line(self, session: str) -> list[str]:
        return await self.call("line", list, line=digest(session))

    async def held(self, session: str | None = None) -> list[Held]:
        line = None if session is None else digest(session)
        return await self.call("held", _read_held, line=line)

    async def drop(self, owner: str) -> None:
        await self.call("drop", bool, owner=owner)


def _read_reply(answer: Any) -> Reply:
    generation, cursor, entries = answer
    news = []
    for entry in entries:
        serial, kind, ticket = entry.split(" ", 2)
        news.append(News(ticket, kind, int(serial) if kind == "granted" else 0))
    return Reply(generation, int(cursor), news)


def _read_held(answer: Any) -> list[Held]:
    rows = sorted(answer, key=lambda row: int(row[0]))
    return [Held(json.loads(name), lock == "1", int(since) / 1e6) for _, name, lock, since in rows]

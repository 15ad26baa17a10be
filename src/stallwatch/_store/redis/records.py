"""Records in Redis. The work is done by records.lua."""

from collections.abc import AsyncIterator, Sequence

from stallwatch._store.base import PAGE, Records, Row
from stallwatch._store.codec import pack_row, unpack_rows
from stallwatch._store.redis.script import Script, digest


class RedisRecords(Script, Records):
    async def write(self, rows: Sequence[Row]) -> list[Row]:
        packed = [
            [*pack_row(row), None if row.session is None else digest(row.session)] for row in rows
        ]
        return list((await self.call("write", unpack_rows, rows=packed)).values())

    async def finish(self, row: Row, state: str, reason: str | None, liveness: str) -> bool:
        run = {"run_id": row.run_id, "revision": row.revision}
        ending = {"state": state, "reason": reason, "liveness": liveness}
        return await self.call("finish", bool, **run, **ending)

    async def latest(self, session: str) -> Row | None:
        rows = await self.call("latest", unpack_rows, digest=digest(session))
        return next(iter(rows.values()), None)

    async def page(self, index: str, after: int) -> dict[int, Row]:
        return await self.call("page", unpack_rows, index=index, after=after, limit=PAGE)

    async def completed(self, keys: Sequence[str]) -> AsyncIterator[list[list[float | None]]]:
        last = None
        while True:
            page = await self.call("completed", dict, keys=keys, after=last, limit=PAGE)
            yield list(page["rows"])
            if (last := page.get("last")) is None:
                return

    async def prune_page(self, age: float) -> int:
        return await self.call("prune", int, age=age, limit=PAGE)

"""Records in Redis. The work is done by records.lua."""

from collections.abc import Sequence
from functools import partial

from stallwatch._store.base import Row
from stallwatch._store.codec import PAGE, latest_only, pack_row, read_pages, unpack_rows
from stallwatch._store.redis.script import Script, digest


class RedisRecords:
    def __init__(self, script: Script) -> None:
        self._script = script

    async def write(self, rows: Sequence[Row]) -> list[Row]:
        packed = [
            [*pack_row(row), None if row.session is None else digest(row.session)] for row in rows
        ]
        return list((await self._script.call("write", unpack_rows, rows=packed)).values())

    async def finish(self, row: Row, state: str, reason: str | None, liveness: str) -> bool:
        run = {"run_id": row.run_id, "revision": row.revision}
        ending = {"state": state, "reason": reason, "liveness": liveness}
        return await self._script.call("finish", bool, **run, **ending)

    async def latest(self, session: str) -> Row | None:
        rows = await self._script.call("latest", unpack_rows, digest=digest(session))
        return next(iter(rows.values()), None)

    async def overview(self) -> list[Row]:
        return latest_only(await read_pages(partial(self._page, "overview")))

    async def active(self) -> list[Row]:
        return await read_pages(partial(self._page, "active"))

    async def _page(self, index: str, after: int) -> dict[int, Row]:
        return await self._script.call("page", unpack_rows, index=index, after=after, limit=PAGE)

    async def prune(self, age: float) -> int:
        total = 0
        while (count := await self._script.call("prune", int, age=age, limit=PAGE)) == PAGE:
            total += count
        return total + count

    async def close(self) -> None:
        await self._script.close()

"""Records in SQLite."""

from collections.abc import AsyncIterator, Sequence

from stallwatch._store.base import ACTIVE, PAGE, Records, Row
from stallwatch._store.codec import pack_row, to_json, unpack_rows
from stallwatch._store.sqlite.connection import Connection, each, fields, items
from stallwatch._store.sqlite.database import Database
from stallwatch._system import machine

_TAKES_ALL = "ended_at IS NULL OR excluded.ended_at IS NOT NULL"
_WRITE = f"""
    INSERT INTO runs (
        run_id, session, owner, state, reason, liveness, revision, details,
        boot, written_uptime, written_at, ended_at
    )
    SELECT {fields(8)}, :boot, :uptime, :wall,
        CASE WHEN json_extract(value, '$[3]') != '{ACTIVE}' THEN :wall END
    FROM {each("rows")} WHERE true
    ON CONFLICT (run_id) DO UPDATE SET
        state = CASE WHEN ended_at IS NULL THEN excluded.state ELSE state END,
        reason = CASE WHEN ended_at IS NULL THEN excluded.reason ELSE reason END,
        liveness = CASE WHEN ended_at IS NULL OR liveness != 'exited'
            THEN excluded.liveness ELSE liveness END,
        owner = CASE WHEN {_TAKES_ALL} THEN excluded.owner ELSE owner END,
        revision = CASE WHEN {_TAKES_ALL} THEN excluded.revision ELSE revision END,
        details = CASE WHEN {_TAKES_ALL} THEN excluded.details ELSE details END,
        boot = :boot, written_uptime = :uptime, written_at = :wall,
        ended_at = coalesce(ended_at, excluded.ended_at)
    WHERE excluded.revision >= revision
"""
_DIFFERING = f"""serial IN (
    SELECT serial FROM {each("endings")} CROSS JOIN runs ON run_id = json_extract(value, '$[0]')
    WHERE ended_at IS NOT NULL
        AND (state != json_extract(value, '$[1]') OR reason IS NOT json_extract(value, '$[2]'))
)"""
_FINISH = """
    UPDATE runs SET state = :state, reason = :reason, liveness = :liveness,
        boot = :boot, written_uptime = :uptime, written_at = :wall, ended_at = :wall
    WHERE run_id = :run_id AND revision = :revision AND ended_at IS NULL
"""
_LATEST = f"serial = (SELECT max(serial) FROM runs WHERE session = {items('session')})"
_IN_OVERVIEW = """CASE WHEN session IS NULL THEN ended_at IS NULL
    ELSE serial = (SELECT max(serial) FROM runs AS other WHERE other.session = runs.session) END"""
_COMPLETED = f"""runs WHERE serial IN (
    SELECT serial FROM runs WHERE serial > :after AND state = 'completed'
    ORDER BY serial LIMIT {PAGE}
)"""
_PRUNE = f"""
    DELETE FROM runs WHERE serial IN (SELECT serial FROM runs WHERE ended_at < :before LIMIT {PAGE})
"""


class SqliteRecords(Database, Records):
    async def write(self, rows: Sequence[Row]) -> list[Row]:
        packed = [pack_row(row) for row in rows]
        endings = list({row.run_id: (row.run_id, row.state, row.reason) for row in rows}.values())

        def write(db: Connection) -> list[Row]:
            with db.writing():
                db.run(_WRITE, rows=packed, **machine.now()._asdict())
                return list(_select(db, _DIFFERING, endings=endings).values())

        return await self.call(write)

    async def finish(self, row: Row, state: str, reason: str | None, liveness: str) -> bool:
        run = {"run_id": row.run_id, "revision": row.revision}
        ending = {"state": state, "reason": reason, "liveness": liveness}

        def finish(db: Connection) -> bool:
            with db.writing():
                return db.run(_FINISH, **run, **ending, **machine.now()._asdict()) == 1

        return await self.call(finish)

    async def latest(self, session: str) -> Row | None:
        rows = await self.call(lambda db: _select(db, _LATEST, session=[to_json(session)]))
        return next(iter(rows.values()), None)

    async def page(self, index: str, after: int) -> dict[int, Row]:
        condition = _IN_OVERVIEW if index == "overview" else "ended_at IS NULL"
        page = f"""serial IN (
            SELECT serial FROM runs WHERE serial > :after AND {condition}
            ORDER BY serial LIMIT {PAGE}
        )"""
        return await self.call(lambda db: _select(db, page, after=after))

    async def completed(self, keys: Sequence[str]) -> AsyncIterator[list[list[float | None]]]:
        paths = {f"key{index}": f"$.{key}" for index, key in enumerate(keys)}
        columns = ", ".join(["serial", *(f"json_extract(details, :{name})" for name in paths)])
        values: dict[str, object] = {"after": 0, **paths}
        while page := await self.call(lambda db: db.table(columns, _COMPLETED, **values)):
            values["after"] = page[-1][0]
            yield [row[1:] for row in page]

    async def prune_page(self, age: float) -> int:
        def prune(db: Connection) -> int:
            with db.writing():
                return db.run(_PRUNE, before=machine.now().wall - age)

        return await self.call(prune)


def _select(db: Connection, condition: str, **values: object) -> dict[int, Row]:
    table = db.table(
        "serial, run_id, session, owner, state, reason, liveness, revision, details,"
        " boot, written_uptime, written_at",
        f"runs WHERE {condition}",
        **values,
    )
    now = machine.now()
    return unpack_rows(
        [*row, now.wall - wall if machine.rebooted(boot, uptime, now) else now.uptime - uptime]
        for *row, boot, uptime, wall in table
    )

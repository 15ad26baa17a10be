"""The two stores behind one face, with a clock that tests can move, and an owner to drive them."""

import shutil
import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

from stallwatch._store import Row, Ticket, open_store
from stallwatch._system import machine

TTL = 1000.0
"""Far longer than any test takes, so that only `advance` makes an owner's time run out."""

AWKWARD_TEXTS = [
    "",
    "a",
    "A",
    "a\0",
    "a\0b",
    "\ud83d",
    "\ud83d\ude00",
    "\U0001f600",
    "\\ud83d",
    "*",
    "a?[b]%_",
    "null",
    "1",
    "1.0",
    "'; DROP TABLE runs; --",
    '"\\/\x7f\r\n{x}:y ',
    "\xe9" * 10_000,
]


def row(run_id="run", session="chat", state="active", reason=None, **fields):
    defaults = {"owner": "owner", "liveness": "live", "revision": 1, "details": {}}
    return Row(run_id=run_id, session=session, state=state, reason=reason, **defaults | fields)


def ticket(id, session="chat", if_busy="queue", is_lock=False):
    return Ticket(id, session, if_busy, is_lock)


def told(reply):
    return [(news.ticket, news.kind) for news in reply.news]


class Owner:
    def __init__(self, store, name, ttl=TTL):
        self.leases, self.name, self.ttl, self.last = store.leases, name, ttl, None

    async def exchange(self, *join, leave=(), lose_reply=False):
        """Gives the news as (ticket, kind)."""
        reply = await self.leases.exchange(self.name, self.ttl, self.last, leave, join)
        if not lose_reply:
            self.last = reply
        return told(reply)

    async def lost_its_tickets(self):
        before = self.last.generation
        await self.exchange()
        return self.last.generation != before

    @property
    def token(self):
        return [news.token for news in self.last.news if news.kind == "granted"][-1]


class Backend:
    def __init__(self, location):
        self.location, self.prefix, self._opened = location, f"test-{uuid.uuid4().hex}", []

    def open(self):
        self._opened.append(open_store(self.location, self.prefix))
        return self._opened[-1]

    async def close(self):
        for store in self._opened:
            await store.records.close()
            await store.leases.close()


class SqliteBackend(Backend):
    def __init__(self, folder, monkeypatch):
        self.path = folder / "runs.db"
        self.leases_path = folder / "runs.db-leases"
        super().__init__(str(self.path))
        self.boot, self.uptime, self.wall = "first boot", 0.0, 0.0
        real = machine.now

        def now():
            moment = real()
            return machine.Moment(self.boot, moment.uptime + self.uptime, moment.wall + self.wall)

        monkeypatch.setattr(machine, "now", now)

    def advance(self, seconds):
        self.uptime += seconds
        self.wall += seconds

    def lose_leases(self):
        self.leases_path.unlink()

    def back_up(self):
        """Gives a function that puts the leases back as they are now."""
        copy = self.path.with_name("backup")
        with closing(sqlite3.connect(self.leases_path)) as db:
            db.execute("VACUUM INTO ?", [str(copy)])

        def restore():
            for suffix in ("", "-wal", "-shm"):
                Path(f"{self.leases_path}{suffix}").unlink()
            shutil.copy(copy, self.leases_path)

        return restore

    def leftovers(self):
        tables = {self.path: ["runs"], self.leases_path: ["owners", "tickets", "news"]}
        return [
            found
            for path, names in tables.items()
            for name in (names if path.exists() else [])
            for found in query(path, f"SELECT * FROM {name}")
        ]


class RedisBackend(Backend):
    def __init__(self, server, monkeypatch):
        from stallwatch._store.redis.script import SOURCES

        super().__init__(server.url)
        self.server = server
        self._offset = f"offset-of-{self.prefix}"
        reading = "local time = call('TIME')\n"
        shifted = f"{reading}time[1] = time[1] + (call('GET', '{self._offset}') or 0)\n"
        for half, source in SOURCES.items():
            assert reading in source
            monkeypatch.setitem(SOURCES, half, source.replace(reading, shifted))

    def advance(self, seconds):
        with self.server.client() as client:
            client.incrbyfloat(self._offset, seconds)

    def own_keys(self):
        with self.server.client() as client:
            return {key.decode() for key in client.keys(f"{self.prefix}:*")}

    def lose_leases(self):
        with self.server.client() as client:
            client.delete(*self.own_keys())

    def back_up(self):
        with self.server.client() as client:
            dumps = {key: client.dump(key) for key in self.own_keys()}

        def restore():
            self.lose_leases()
            with self.server.client() as client:
                for key, dump in dumps.items():
                    client.restore(key, 0, dump)

        return restore

    def leftovers(self):
        return sorted(self.own_keys() - {f"{self.prefix}:records", f"{self.prefix}:leases"})


def query(path, sql):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(sql).fetchall()


async def overview(records):
    return [row async for page in records.pages("overview") for row in page]

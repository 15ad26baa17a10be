"""An open database of ours. All of this blocks, and belongs to one thread at a time.

Python gives up the GIL for every statement and every row, and a busy event loop keeps it for 5 ms
each time. So that no other process waits on that, a transaction is a fixed number of statements,
and lists go in and come out as one JSON value.

A full disk still lets a file be written over. So the leases keep a reserve, of free pages in the
database and of as many bytes in its write-ahead log, and a log that cannot grow is started again.
"""

import contextlib
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from stallwatch._store.codec import from_bytes, to_bytes, to_json
from stallwatch._store.sqlite import files
from stallwatch._store.sqlite.schema import Schema

T = TypeVar("T")

LOCK_WAIT = 2.0
RESERVE = 512 << 10
_LONGEST_LOG = 4 << 20
_RESTARTS = 5


class Refused(Exception):
    """The file is not one that this release may use."""


def result_code(error: Exception) -> int | None:
    code: int | None = getattr(error, "sqlite_errorcode", None)
    return code and code & 0xFF


class Connection:
    def __init__(self, path: str, schema: Schema) -> None:
        self._path = path
        self._schema = schema
        self._may_grow = True
        self._file = files.ensure(path)
        self._db = sqlite3.connect(
            path, timeout=LOCK_WAIT, isolation_level=None, check_same_thread=False
        )
        self._db.text_factory = from_bytes
        try:
            self._prepare()
        except BaseException:
            self._db.close()
            raise

    @classmethod
    def open(cls, path: str, schema: Schema) -> "Connection":
        """Retries the steps of making a file at which SQLite does not wait for other processes."""
        deadline = time.monotonic() + LOCK_WAIT
        while True:
            try:
                return cls(path, schema)
            except (BlockingIOError, sqlite3.OperationalError) as error:
                is_busy = result_code(error) in (None, sqlite3.SQLITE_BUSY)
                if not is_busy or time.monotonic() > deadline:
                    raise
            time.sleep(0.005)

    def _prepare(self) -> None:
        is_blank = self._identify()
        files.make_private(self._path)
        if self.one("PRAGMA journal_mode = WAL")[0] != "wal":
            raise Refused("its file system does not support write-ahead logging")
        self.run("PRAGMA synchronous = NORMAL")
        self.run("PRAGMA wal_autocheckpoint = 0")
        self.run(f"PRAGMA journal_size_limit = {_LONGEST_LOG}")
        self._page_size: int = self.one("PRAGMA page_size")[0]
        if is_blank:
            with self._db:
                self.run("BEGIN IMMEDIATE")
                if self._identify():
                    for statement in self._schema.statements:
                        self.run(statement)
                    self.run(f"PRAGMA application_id = {self._schema.application_id}")
                    self.run(f"PRAGMA user_version = {self._schema.version}")

    def _identify(self) -> bool:
        """True for a blank database, false for one of ours. Writes nothing."""
        application, version, tables = self.one(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        if not (application or version or tables):
            return True
        if application != self._schema.application_id:
            raise Refused(f"it is not a stallwatch {self._schema.kind} database")
        self._check_version(version)
        return False

    def _check_version(self, version: int) -> None:
        if version > self._schema.version:
            raise Refused(
                f"a newer stallwatch wrote it (format {version}; this release reads "
                f"{self._schema.version}), so upgrade stallwatch"
            )

    def is_current(self) -> bool:
        """False once the file has been deleted or replaced, and is shared with no newcomer."""
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(os.stat(self._path), self._file)
        return False

    def perform(self, work: Callable[["Connection"], T]) -> T:
        """Give `work` of this connection, and look after the log if that has written to it."""
        changes = self._db.total_changes
        result = self._with_restarts(work)
        if self._db.total_changes != changes:
            # The change is made, so a fault in what follows is not the caller's.
            with contextlib.suppress(sqlite3.Error, OSError):
                if self._top_up_reserve() or files.log_size(self._path) > _LONGEST_LOG:
                    self._checkpoint()
        return result

    def _with_restarts(self, work: Callable[["Connection"], T]) -> T:
        for attempt in range(_RESTARTS):
            try:
                return work(self)
            except sqlite3.OperationalError as error:
                # A quota that is used up shows as an I/O error.
                if result_code(error) not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                    raise
            time.sleep(0.005 * attempt)  # The log cannot start again while it is being read.
            self._checkpoint()
        return work(self)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        if self._schema.padding:
            self._limit_growth()
        with self._db:
            self.run("BEGIN IMMEDIATE")
            self._check_version(self.one("PRAGMA user_version")[0])
            yield

    def _limit_growth(self) -> None:
        """A page that fits in the log but not in the database would keep the log full for good.

        SQLite takes a limit that is below the database's size to mean that size.
        """
        may_grow = files.has_room(self._path, RESERVE)
        if not (may_grow and self._may_grow):
            self.one(f"PRAGMA max_page_count = {2**30 - 1 if may_grow else 1}")
        self._may_grow = may_grow

    def _top_up_reserve(self) -> bool:
        """True if it has written to the log. A checkpoint then takes up the database's share."""
        if not self._schema.padding:
            return False
        free = self.one("PRAGMA freelist_count")[0] * self._page_size
        is_low = min(free, files.log_size(self._path)) < RESERVE * 3 / 4
        if not (is_low and files.has_room(self._path, 3 * RESERVE)):
            return False
        with self._db:
            self.run("BEGIN IMMEDIATE")
            for statement in self._schema.padding:
                self.run(statement, size=RESERVE)
        return True

    def _checkpoint(self) -> None:
        """Copy the log into the database, so that the next write can start the log again.

        Before SQLite 3.51.3, a checkpoint that races with such a write can corrupt the database
        (https://sqlite.org/wal.html#walresetbug). So there are no automatic checkpoints, and this
        one holds the write lock. A connection cannot do both at once, hence the second.
        """
        address = f"{Path(self._path).as_uri()}?mode=rw"
        with self._db, contextlib.closing(sqlite3.connect(address, uri=True)) as other:
            self.run("BEGIN IMMEDIATE")
            if self.is_current():
                other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def run(self, sql: str, /, **values: object) -> int:
        """Gives the number of rows changed. See `_bind` for what a value may be."""
        return self._db.execute(sql, _bind(values)).rowcount

    def one(self, sql: str, /, **values: object) -> Any:
        """The only row, or None."""
        rows = self._db.execute(sql, _bind(values)).fetchall()
        return rows[0] if rows else None

    def table(self, columns: str, source: str, /, **values: object) -> list[list[Any]]:
        """The rows of `SELECT columns FROM source`, sorted."""
        sql = f"SELECT json_group_array(json_array({columns})) FROM {source}"
        return sorted(json.loads(self.one(sql, **values)[0]))

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._db.close()


def _bind(values: dict[str, object]) -> dict[str, object]:
    """A list becomes JSON in bytes, since sqlite3 refuses text that has a lone surrogate."""
    return {
        name: to_bytes(to_json(value)) if isinstance(value, list) else value
        for name, value in values.items()
    }


def each(name: str) -> str:
    """SQL for a table whose column `value` has the items of the list bound to `name`."""
    return f"json_each(CAST(:{name} AS TEXT))"


def items(name: str) -> str:
    """SQL for what follows IN: the items of the list bound to `name`."""
    return f"(SELECT value FROM {each(name)})"


def fields(count: int) -> str:
    """SQL for the first `count` items of a `value` that is itself a list."""
    return ", ".join(f"json_extract(value, '$[{index}]')" for index in range(count))

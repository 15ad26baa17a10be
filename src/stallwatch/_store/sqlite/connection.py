"""An open database of ours. All of this blocks, and belongs to one thread at a time.

Python gives up the GIL for every statement and every row, and a busy event loop keeps it for 5 ms
each time. So that no other process waits on that, a transaction is a fixed number of statements,
and lists go in and come out as one JSON value.
"""

import contextlib
import json
import os
import sqlite3
import time
from collections.abc import Iterator
from typing import Any

from stallwatch._store.codec import from_bytes, to_bytes, to_json
from stallwatch._store.sqlite import files
from stallwatch._store.sqlite.schema import Schema

LOCK_WAIT = 2.0


class Refused(Exception):
    """The file is not one that this release may use."""


class Connection:
    def __init__(self, path: str, schema: Schema) -> None:
        self._path = path
        self._schema = schema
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
                code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_BUSY)
                if code & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
            time.sleep(0.005)

    def _prepare(self) -> None:
        is_blank = self._identify()
        files.make_private(self._path)
        if self.one("PRAGMA journal_mode = WAL")[0] != "wal":
            raise Refused("its file system does not support write-ahead logging")
        self.run("PRAGMA synchronous = NORMAL")
        self.run(f"PRAGMA journal_size_limit = {8 << 20}")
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

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._db:
            self.run("BEGIN IMMEDIATE")
            self._check_version(self.one("PRAGMA user_version")[0])
            yield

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

"""The store for one machine: records in one SQLite file, and leases in another beside it."""

from functools import partial

from stallwatch._store.base import Store
from stallwatch._store.sqlite.files import real_paths
from stallwatch._store.sqlite.leases import SqliteLeases
from stallwatch._store.sqlite.records import SqliteRecords
from stallwatch._store.sqlite.schema import LEASES, RECORDS


def open_sqlite(path: str) -> Store:
    files = partial(real_paths, path, RECORDS.suffix, LEASES.suffix)
    return Store(SqliteRecords(path, RECORDS), SqliteLeases(path, LEASES), files)

"""A database that works in a thread of its own, so that nothing waits for it but its callers."""

import asyncio
import errno
import os
import queue
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from stallwatch._core.text import one_line
from stallwatch._store.base import StoreError, StoreFull
from stallwatch._store.codec import UNREADABLE
from stallwatch._store.sqlite import files
from stallwatch._store.sqlite.connection import RESERVE, Connection, Refused, result_code
from stallwatch._store.sqlite.forks import ConnectionSlot, connection_slot
from stallwatch._store.sqlite.schema import Schema
from stallwatch._system.patience import patient_timeout
from stallwatch._system.threads import start_thread

T = TypeVar("T")
_Job = tuple[Callable[[Connection], Any], Future[Any]]

TIMEOUT = 5.0


class Database:
    """What both halves of the store are built on."""

    def __init__(self, path: str, schema: Schema) -> None:
        self._path = path
        self._schema = schema
        self._worker: tuple[threading.Thread, queue.SimpleQueue[_Job | None]] | None = None

    async def call(self, work: Callable[[Connection], T]) -> T:
        """Calls are served in order. One that is given up on before its turn is skipped."""
        future: Future[T] = Future()
        self._jobs().put((work, future))
        try:
            async with patient_timeout(TIMEOUT):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            raise self._error(f"no answer in {TIMEOUT:g} s") from None

    async def close(self) -> None:
        if self._worker is None:
            return
        (thread, jobs), self._worker = self._worker, None
        jobs.put(None)
        deadline = time.monotonic() + TIMEOUT
        while thread.is_alive() and time.monotonic() < deadline:
            await asyncio.sleep(0.001)

    def _jobs(self) -> "queue.SimpleQueue[_Job | None]":
        if self._worker is None:
            jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
            try:
                thread = start_thread(self._schema.kind, self._serve, jobs)
            except RuntimeError as error:
                raise self._error(str(error)) from error
            self._worker = thread, jobs
        return self._worker[1]

    def _serve(self, jobs: "queue.SimpleQueue[_Job | None]") -> None:
        with connection_slot() as slot:
            while job := jobs.get():
                work, future = job
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(self._do(work, slot))
                    except Exception as error:
                        future.set_exception(self._explain(error))

    def _do(self, work: Callable[[Connection], T], slot: ConnectionSlot) -> T:
        with slot.lock:
            try:
                if slot.connection and not slot.connection.is_current():
                    slot.close()
                # Links are followed first, so that every name for the records has the same leases.
                slot.connection = slot.connection or Connection.open(
                    os.path.realpath(self._path) + self._schema.suffix, self._schema
                )
                return slot.connection.perform(work)
            except Exception as error:
                # Closing would delete the log and its index, which a full disk would not give back.
                if not self._is_for_lack_of_room(error):
                    slot.close()
                raise

    def _explain(self, error: Exception) -> Exception:
        if self._is_for_lack_of_room(error):
            fault = self._error("its disk is full", StoreFull)
        elif isinstance(error, sqlite3.Error | OSError | Refused):
            fault = self._error(getattr(error, "strerror", None) or str(error))
        elif isinstance(error, UNREADABLE):
            fault = self._error(f"it holds data that cannot be read ({error})")
        else:
            return error
        fault.__cause__ = error
        return fault

    def _is_for_lack_of_room(self, error: Exception) -> bool:
        code = result_code(error)
        if code == sqlite3.SQLITE_IOERR:  # Such as when the log's index cannot be made.
            return not files.has_room(os.path.realpath(self._path), RESERVE)
        number = getattr(error, "errno", None)
        return code == sqlite3.SQLITE_FULL or number in (errno.ENOSPC, errno.EDQUOT)

    def _error(self, why: str, kind: type[StoreError] = StoreError) -> StoreError:
        name = self._path + self._schema.suffix
        return kind(one_line(f"Cannot use the store {name}: {why}", 1000))

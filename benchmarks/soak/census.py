"""Counts what the soak's process holds, without asking stallwatch."""

import asyncio
import gc
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

import psutil

MARK = "SOAK_OF"
PATIENCE = 20

Counts = dict[str, int]


class Census:
    def __init__(self, sqlite_path: str, redis_url: str) -> None:
        self._sqlite_folder = str(Path(sqlite_path).resolve().parent)
        self._redis_port = urlsplit(redis_url).port
        self._process = psutil.Process()
        # A process that has left its session and lost its parent is nobody's child, but has this.
        os.environ[MARK] = str(os.getpid())

    def take(self) -> Counts:
        gc.collect()
        marked = {
            each
            for each in psutil.process_iter(["environ"])
            if (each.info["environ"] or {}).get(MARK) == os.environ[MARK]
        }
        of_stores = self._descriptors_of_stores()
        return {
            "tasks": len(asyncio.all_tasks()),
            "threads": threading.active_count(),
            "descriptors": self._process.num_fds() - of_stores,
            "descriptors of stores": of_stores,
            "processes": len(marked.union(self._process.children(recursive=True))),
        }

    async def once(self, is_at_rest: Callable[[Counts], bool]) -> Counts:
        """The counts as soon as they satisfy `is_at_rest`, or else after a patient wait."""
        deadline = time.monotonic() + PATIENCE
        while not is_at_rest(counts := self.take()) and time.monotonic() < deadline:
            await asyncio.sleep(0.25)
        return counts

    def _descriptors_of_stores(self) -> int:
        files, sockets = self._process.open_files(), self._process.net_connections()
        return sum(each.path.startswith(self._sqlite_folder) for each in files) + sum(
            bool(each.raddr) and each.raddr.port == self._redis_port for each in sockets
        )

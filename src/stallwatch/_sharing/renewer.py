"""The thread that renews this process's tickets when the event loop is too slow to.

An exchange with the store takes several turns of the loop, and each turn may take seconds. So once
an exchange is late, this thread pings the loop, and renews the tickets until one time to live after
the loop's answer. Any one turn thus earns a renewal, and a loop that has stopped earns none.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf

from stallwatch._sharing.term import Term
from stallwatch._store import Leases, StoreError
from stallwatch._system.patience import Patience
from stallwatch._system.threads import post, start_thread

_LOOK_EVERY = 0.02
_RETRY_AFTER = 0.25
_LONGEST_CLOSE = 5.0


class Renewer:
    def __init__(
        self, term: Term, leases: Leases, owner: str, on_renewal: Callable[[], None]
    ) -> None:
        self._term, self._leases, self._owner, self._on_renewal = term, leases, owner, on_renewal
        self._loop = asyncio.get_running_loop()
        self._late_after = min(term.ttl / 5, 1.0)
        self._thread: threading.Thread | None = None
        self._handover = threading.Lock()  # Keeps `start` from relying on a thread that is ending.
        self._wanted = self._serving = self._pinged = False
        self._closed = threading.Event()
        self._turned = -inf

    # On the supervisor's loop.

    def start(self) -> None:
        """With no thread to be had, the exchanges alone renew, and each of them tries again."""
        with self._handover, suppress(RuntimeError):
            self._wanted = True
            if not self._serving and not self._closed.is_set():
                self._thread = start_thread("renewer", self._serve)
                self._serving = True

    def stop(self) -> None:
        """The thread ends when it next wakes, so that a series of short runs shares one."""
        self._wanted = False

    async def close(self) -> None:
        self._closed.set()
        deadline = time.monotonic() + _LONGEST_CLOSE
        while self._thread and self._thread.is_alive() and time.monotonic() < deadline:
            await asyncio.sleep(0.001)

    def _answer_ping(self) -> None:
        self._turned, self._pinged = time.monotonic(), False

    # In the thread.

    def _serve(self) -> None:
        while True:
            self._closed.wait(max(self._time_left(), _LOOK_EVERY))
            with self._handover:
                if not self._is_needed():
                    self._serving = False
                    return
            if self._time_left() <= 0:
                # With no descriptor to spare for a loop, it tries again at the next look.
                with suppress(OSError), asyncio.Runner() as runner:
                    runner.run(self._stand_in())

    def _is_needed(self) -> bool:
        return self._wanted and not self._closed.is_set() and self._loop.is_running()

    def _time_left(self) -> float:
        return self._term.renewed + self._late_after - time.monotonic()

    async def _stand_in(self) -> None:
        """Renew for as long as the exchanges are late. Nothing is opened until one is."""
        leases, renewal = self._leases.clone(), None
        try:
            while self._is_needed() and self._time_left() <= 0:
                if self._turned > self._term.renewed and (renewal is None or renewal.done()):
                    renewal = asyncio.create_task(self._renew(leases))
                if not self._pinged:
                    self._pinged = True
                    post(self._loop, self._answer_ping)
                await asyncio.sleep(_LOOK_EVERY)
        finally:
            if renewal is not None:
                renewal.cancel()
                await asyncio.wait([renewal])
            await leases.close()

    async def _renew(self, leases: Leases) -> None:
        """Try until the tickets have been renewed, by this thread or by an exchange."""
        term, before = self._term, self._term.renewed
        patience = Patience(term.chance, partial(post, self._loop, term.had_chance, before))
        try:
            while term.renewed == before:
                turned, last = self._turned, term.last
                assert last is not None
                with suppress(StoreError):  # The exchanges fail too, and they are logged.
                    if await leases.renew(self._owner, turned + term.ttl - time.monotonic(), last):
                        term.extended = turned
                        post(self._loop, self._on_renewal)
                        return
                await asyncio.sleep(_RETRY_AFTER)
        finally:
            patience.cancel()

"""The child's journal, which passes on to the gateway all that it is told.

The function may take the GIL for a long time right after any report, so a report is written by
the thread that makes it. The exception is progress, or a sign of life, that follows another within
one period: a thread sends the last of those when the period is over. Nothing is sent that the
function has not done, so one that hangs is silent.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from math import inf
from typing import IO

from stallwatch._core.activity import ScopeLimits
from stallwatch._core.text import as_text
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.repeats import StepCounter
from stallwatch._tracking.scope import Scope
from stallwatch._tracking.strands import Said
from stallwatch._tracking.tracker import belongs_to
from stallwatch._workers.isolated.wire import Setup, SpanFacts, encode, write_all

_LONGEST_DESCRIPTION = 1000


class ForwardingJournal(Journal):
    def __init__(self, pipe: IO[bytes], setup: Setup, limits: ScopeLimits) -> None:
        super().__init__(time.monotonic, limits, setup.run_id, belongs_to)
        self._counter = self._counter and _ForwardingCounter(self)
        self._pipe, self._period = pipe, setup.period
        self._unwritten: deque[bytes] = deque()
        self._writing = False
        self._period_began = threading.Lock()  # It is released to wake `send_batches`.
        self._period_began.acquire()
        self._unsent: dict[tuple[str, int], tuple[float, object]] = {}
        """The last sign of each kind in each span."""
        self._due: dict[str, float] = {}
        # The gateway knows each open span by a number. 0 stands for none.
        self._numbers = itertools.count(1)
        self._keys: dict[Scope | None, int] = {}
        self.spans: dict[int, Scope] = {}

    def key_of(self, scope: Scope | None) -> int:
        """That of the nearest open span."""
        while not (key := self._keys.get(scope, 0)) and scope is not None:
            scope = scope.parent
        return key

    def report(
        self,
        description: object,
        scope: Scope | None,
        is_progress: bool,
        now: float | None = None,
        is_measured: bool = False,
    ) -> None:
        now = self.now() if now is None else now
        super().report(description, scope, is_progress, now, is_measured)
        if not is_measured:  # Otherwise it is part of a report or a span that is sent anyway.
            text = description.text if isinstance(description, Said) else description
            self._sign("progress" if is_progress else "alive", scope, now, text)

    def overhear(self, within: Scope | None, at: float, description: str | None = None) -> None:
        super().overhear(within, at, description)
        self._sign("overheard", within, at, description or "")

    def _sign(self, kind: str, scope: Scope | None, at: float, text: object) -> None:
        place = (kind, self.key_of(scope))
        if at >= self._unsent.get(place, (at,))[0]:
            self._unsent[place] = (at, text)
        if self.now() >= self._due.get(kind, -inf):
            self.send()

    def ready(self) -> None:
        self.send("ready")

    def start_clock(self, scope: Scope) -> None:
        """That follows the opening of each span, and comes again if it becomes a block."""
        with self.lock:
            super().start_clock(scope)
            if scope not in self.tree.spans:
                return
            if scope not in self._keys:
                self._keys[scope] = key = next(self._numbers)
                self.spans[key] = scope
            facts = SpanFacts(
                kind=scope.kind.value,
                name=scope.name,
                model=scope.model,
                parent=self.key_of(scope.parent),
                caller=scope.caller,
                shared=id(scope.shared) if scope.shared else 0,
                quiet_for=scope.quiet_for,
                idle_timeout=scope.idle_timeout,
                is_hidden=scope.is_hidden,
                is_block=scope.is_block,
                has_on_cut=scope.on_cut is not None,
                is_cut=scope.cut is not None,
            )
            self.send("span", self._keys[scope], *facts)

    def close(self, scope: Scope, *, failed: bool = False) -> None:
        with self.lock:
            if key := self._keys.pop(scope, 0):
                del self.spans[key]
                self.send("close", key, failed, scope.cut is not None)
            super().close(scope, failed=failed)

    def set_reading(self, scope: Scope, is_reading: bool) -> None:
        if scope in self._keys and any(map(has_limit, scope.lineage())):
            self.send("reading", self.key_of(scope), is_reading)

    def restart_clock(self, scope: Scope) -> None:
        if scope in self._keys and has_limit(scope):
            self.send("in_block", self.key_of(scope))

    def answered(self, caller: int, rate_limit: int | None, retry_after: float | None) -> None:
        self.send("answered", caller, rate_limit, retry_after)

    def requested(self, tools: tuple[str, ...]) -> None:
        super().requested(tools)
        self.send("requested", tools)

    def send_places(self, spans: Iterable[Scope]) -> None:
        """Tell the gateway where each of them is now, and whether a cut has reached it."""
        with self.lock:
            for scope in list(spans):
                if (key := self._keys.get(scope)) and (place := scope.place):
                    is_cut = scope.cut is not None
                    self.send("place", key, is_cut, place.is_at_yield(), place.stack())

    def send(self, *message: object) -> None:
        """Write the signs that are still unsent, and then the message."""
        with self.lock:
            self._queue_signs()
            if message:
                self._unwritten.append(encode(*message))
            if self._writing:  # The collector has closed a span in the middle of a write.
                return
            try:
                self._writing = True
                while self._unwritten:
                    with suppress(OSError):  # The gateway has gone.
                        write_all(self._pipe, self._unwritten.popleft())
            finally:
                self._writing = False

    def send_batches(self) -> None:
        while self._period_began.acquire():
            time.sleep(self._period)
            self.send()

    def _queue_signs(self) -> None:
        now = self.now()
        signs = [(*self._unsent.pop(place), *place) for place in list(self._unsent)]
        for at, description, kind, key in sorted(signs, key=lambda sign: sign[0]):
            self._due[kind] = now + self._period
            # One that the GIL has held up must not pass for new. The usual delay is left out, as
            # it is real time, and the gateway's clock may be a manual one.
            age, text = max(now - at - 2 * self._period, 0.0), as_text(description)
            self._unwritten.append(encode("sign", kind, key, age, text[:_LONGEST_DESCRIPTION]))
        if signs and self._period_began.locked():
            self._period_began.release()


class _ForwardingCounter(StepCounter):
    """Only hashes reach the gateway. The count that is kept here is for the model's notes."""

    def __init__(self, journal: ForwardingJournal) -> None:
        super().__init__(journal.limits.repeat_limit or 0, journal.limits.repeat_exempt)
        self._lock, self._send = journal.lock, journal.send

    def count(self, tool: str, hashed: bytes | None, is_reply: bool = False) -> bool:
        self._send("counted", tool, hashed, is_reply)
        self.go_on()
        return super().count(tool, hashed, is_reply)


def has_limit(scope: Scope) -> bool:
    return scope.clock is not None and scope.clock.shortest < inf

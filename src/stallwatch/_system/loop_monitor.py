"""Notices when the supervisor itself could not run: a suspended process, or a blocked loop.

The loop beats while anything has a limit on silence. A gap between two beats is a pause, and is
credited to the silences that it falls in. A blocked loop can neither say what blocks it nor give a
verdict, so a thread watches the beats, logs the loop's stack, and has the runs judged.
"""

import threading
import time
from asyncio import AbstractEventLoop, Task, current_task
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from stallwatch._core.pauses import Pauses
from stallwatch._system.clock import Clock, Timer
from stallwatch._system.log import log
from stallwatch._system.stacks import format_frames, thread_frames
from stallwatch._system.threads import start_thread

_JITTER = 0.02
_LINGER = 0.002
"""How long the beats go on after the last limit, as another run often follows at once."""
_REPEAT_AFTER = 60.0
_FIRST_LOOK = 0.55
_HELD = 0.3
"""As shares of the thread's patience: when it first looks at a loop that has not beaten, and for
how long it must then find the same task running in order to blame it."""
_WHILE_BLOCKED = 0.1
"""How often the thread looks at a loop whose beat is overdue."""


class Block(NamedTuple):
    """A blocked loop, as the watching thread finds it."""

    began: float
    last_seen: float
    """From then until `now` the process was running, and only the loop stood still."""
    now: float
    stack: str
    holder: "Task[Any] | None"
    """The task that is to blame, if one has kept the loop to itself for long enough."""
    held_since: float
    """The start of the stretch up to `now` for which `holder` has not been blamed yet."""


Judge = Callable[[Block], Mapping[str, object]]


class LoopMonitor:
    def __init__(self, clock: Clock, loop: AbstractEventLoop) -> None:
        self.pauses = Pauses()
        self._clock = clock
        self._holds: dict[float, int] = {}
        self._timer: Timer | None = None
        self._linger: Timer | None = None
        self._watcher = _Watcher(loop)

    def while_blocked(self, judge: Judge) -> None:
        """Call this from the thread, at each look. It gives fields for the log."""
        self._watcher.judge = judge

    def now(self) -> float:
        """The time, with any pause up to it accounted for.

        Each call is a beat. So a verdict never comes before the credit that would prevent it, and
        the supervisor's own work on thousands of runs is not taken for a pause.
        """
        now = self._clock.now()
        watcher = self._watcher
        last, watcher.beat, self.pauses.seen_at = watcher.beat, now, now
        if now - last > 2 * self.pauses.period + _JITTER:
            self.pauses.add(last, now)
            if now - last > 2 * watcher.patience and watcher.explained != last:
                log("warning", "paused", seconds=round(now - last, 3))
        return now

    def ongoing_pause(self) -> tuple[float, float] | None:
        """From any thread: the pause that the next beat will find, as far as it has gone."""
        last, now = self._watcher.beat, self._clock.now()
        return (last, now) if now - last > 2 * self.pauses.period + _JITTER else None

    def hold(self, limit: float | None) -> None:
        """Beat often enough for a silence of `limit`, until the matching `release`."""
        if limit is not None:
            count = self._holds[limit] = self._holds.get(limit, 0) + 1
            if count == 1 and _period_for(limit) < self.pauses.period:
                self._beat()
            elif self._watcher.patience == inf:  # The beats have lingered, unwatched.
                self.now()
                self._watcher.watch(_patience_for(limit))

    def release(self, limit: float | None) -> None:
        if limit is None:
            return
        self.now()
        if (left := self._holds.pop(limit) - 1) > 0:
            self._holds[limit] = left
        elif not self._holds:
            self._watcher.patience = inf
            self._linger = self._linger or self._clock.call_later(_LINGER, self._rest)

    def _rest(self) -> None:
        if self._linger is not None:
            self._linger.cancel()
            self._linger = None
        if not self._holds and self._timer is not None:
            self._timer.cancel()
            self._timer, self.pauses.period = None, inf

    def close(self) -> None:
        self._rest()
        self._watcher.close()

    def _beat(self) -> None:
        if not self._holds:
            self._rest()
            return
        now, limit = self.now(), min(self._holds)
        if self._timer is not None:
            self._timer.cancel()
        self.pauses.beat(now)
        self.pauses.period = _period_for(limit)
        self._timer = self._clock.call_at(now + self.pauses.period, self._beat)
        self._watcher.watch(_patience_for(limit))


def _period_for(limit: float) -> float:
    return 0.5 if limit > 5 else max(limit / 10, 0.005)


def _patience_for(limit: float) -> float:
    return 1.0 if limit > 2 else max(limit / 2, 0.25)


class _Watcher:
    """The thread that looks into a blocked loop. It ends soon after the beats are switched off."""

    def __init__(self, loop: AbstractEventLoop) -> None:
        # The loop writes these two and the thread reads them.
        self.beat = 0.0
        self.patience = inf
        # The thread writes this one: the last beat after which it found the loop blocked.
        self.explained = -inf
        self.judge: Judge = lambda block: {}
        self._loop = loop
        self._loop_thread = threading.get_ident()
        self._thread: threading.Thread | None = None
        self._asleep_for = inf
        self._handover = threading.Lock()  # Keeps `watch` from relying on a thread that is ending.
        self._wake = threading.Event()
        self._closed = False
        self._logged = (("", False), -inf)
        self._holder: _Holder | None = None

    def watch(self, patience: float) -> None:
        with self._handover:
            self.patience = patience
            if self._thread is None:
                self._asleep_for = patience
                with suppress(RuntimeError):  # Out of threads: a blocked loop goes unseen.
                    self._thread = start_thread("monitor", self._run)
            elif patience < self._asleep_for:
                self._asleep_for = patience
                self._wake.set()

    def close(self) -> None:
        with self._handover:
            self._closed = True
            self._wake.set()

    def _run(self) -> None:
        last_seen = -inf
        while True:
            beat, now = self.beat, time.monotonic()
            with self._handover:
                # It stays for a moment after the last run, as the next is often about to begin.
                unneeded = self.patience == inf and now - beat >= self._asleep_for
                if unneeded or self._closed or self._loop.is_closed():
                    self._thread = None
                    return
                wanted = self.patience  # Read once: the loop switches it off without the lock.
                patience = self._asleep_for = self._asleep_for if wanted == inf else wanted
                self._wake.clear()
            due = max(beat + _FIRST_LOOK * patience, now + min(_WHILE_BLOCKED, patience / 5))
            if self._wake.wait(due - now) or self.beat != beat or self.patience == inf:
                self._holder = None
                continue
            now = time.monotonic()
            # If this thread overslept too, the whole process stood still, and nobody is to blame.
            if now - due < patience / 2:
                self._look(beat, max(beat, last_seen), now, patience)
            last_seen = now

    def _look(self, beat: float, last_seen: float, now: float, patience: float) -> None:
        """A loop that is busy with many short steps is late too, but no one task holds it."""
        task, holder = current_task(self._loop), self._holder
        if holder is None or holder.task is not task or holder.beat != beat:
            is_first = holder is None or holder.beat != beat
            holder = self._holder = _Holder(task, beat, now, last_seen if is_first else now)
        if now - beat < patience or self.beat != beat:
            return
        is_first, self.explained = self.explained != beat, beat
        if not self._loop.is_running():
            return
        is_held = now - holder.seen_at >= _HELD * patience and now - holder.since >= patience
        stack = format_frames(thread_frames(self._loop_thread))
        held_since = last_seen if holder.is_blamed else holder.since
        block = Block(beat, last_seen, now, stack, task if is_held else None, held_since)
        blame: Mapping[str, object] = {}
        with suppress(LookupError, RuntimeError):  # The loop has just gone on, and changed things.
            blame = self.judge(block)
        is_news = is_first or (bool(blame) and not holder.is_blamed)
        holder.is_blamed = is_held
        told, since = self._logged
        if is_news and ((stack, bool(blame)) != told or now - since >= _REPEAT_AFTER):
            self._logged = ((stack, bool(blame)), now)
            seconds = round(now - (holder.since if blame else beat), 3)
            log("warning", "loop_blocked", seconds=seconds, **blame, stack=stack)


@dataclass(slots=True)
class _Holder:
    """The task that the watching thread has found running at each of its last looks."""

    task: "Task[Any] | None"
    beat: float
    seen_at: float
    since: float
    """When it may have begun to run."""
    is_blamed: bool = False

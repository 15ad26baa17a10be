"""Reporting a response's body to its run, piece by piece, at little cost for each.

What arrives just after progress cannot move a deadline by much, whatever it is. So it is taken for
progress unread, and put aside. It is read later, in one go with its neighbours, for the failures
and the tools that it may name.
"""

from collections.abc import Callable, Iterable
from math import inf

from stallwatch._formats.model import ReplyReader
from stallwatch._system.hook_faults import log_hook_fault
from stallwatch._tracking.activity_log import ActivityLog
from stallwatch._tracking.steps import Step
from stallwatch.integrations._shared import STREAMING

# For how long after progress a piece is put aside: this share of the run's shortest limit, up to
# the resolution. Pings can make a verdict so much later. Nothing makes one earlier.
_SHARE_OF_LIMIT = 0.01
RESOLUTION = 1.0
_MOST_PUT_ASIDE = 1 << 15

Decoder = Callable[[bytes], bytes | Iterable[bytes]]


class Hearing:
    """Progress counts for the step `within` and those around it, wherever the body is read.

    Any other piece is a sign of life, described as `no_progress`. Each piece goes through `unframe`
    and `decode` to `reader`. With `at_once`, none is put aside.
    """

    def __init__(
        self,
        reader: ReplyReader,
        log: ActivityLog,
        within: Step | None,
        no_progress: str,
        *,
        unframe: Callable[[bytes], bytes] | None,
        decode: Decoder | None,
        at_once: bool,
    ) -> None:
        self._reader, self._unframe, self._decode = reader, unframe, decode
        self._log, self._within, self._no_progress = log, within, no_progress
        self._resolution = (
            -inf if at_once else min(log.shortest_limit * _SHARE_OF_LIMIT, RESOLUTION)
        )
        self._fresh_until = -inf
        self._aside = bytearray()
        self._is_undecodable = False

    def hear(self, data: bytes | memoryview) -> None:
        """Take the next piece. Never raises."""
        log = self._log
        clock = log.now  # This is written out for speed, as `Tracker.touch` is.
        now = clock()
        if now < self._fresh_until and len(self._aside) < _MOST_PUT_ASIDE:
            self._aside += data
            if now - log.progress[0] > log.harmless_gap:
                log.note_progress(STREAMING, now)
            else:
                log.progress = (now, STREAMING)
            if log.steps is not None:
                self._tell_steps(now)
        else:
            self.judge(bytes(data))

    def judge(self, data: bytes) -> bool:
        """Like `hear`, but read the piece now, and say whether it was progress."""
        if self._aside:
            self.catch_up()
        if is_progress := self._read(data):
            self.progress()
        else:
            self._log.note_life(self._no_progress, self._log.now())
        return is_progress

    def catch_up(self) -> None:
        """Read what has been put aside."""
        aside, self._aside = self._aside, bytearray()
        if aside:
            self._read(bytes(aside))

    def progress(self) -> None:
        now = self._log.now()
        self._fresh_until = now + self._resolution
        self._log.note_progress(STREAMING, now)
        self._tell_steps(now)

    def _tell_steps(self, now: float) -> None:
        if (steps := self._log.steps) is not None:
            steps.report(self._within, now)

    def finish(self) -> None:
        """The whole body has been heard."""
        self.catch_up()
        if self._reader.finish():
            self.progress()

    def requested_tools(self) -> tuple[str, ...] | None:
        """The tools that the reply has asked for, or None if it has not succeeded."""
        self.catch_up()
        has_succeeded = self._reader.succeeded and not self._is_undecodable
        return self._reader.requested_tools if has_succeeded else None

    def _read(self, data: bytes) -> bool:
        try:
            if self._unframe is not None and not (data := self._unframe(data)):
                return False
            if self._decode is None:
                return self._reader.feed(data)
            return self._read_encoded(self._decode, data)
        except Exception as error:
            log_hook_fault("http", error)
            return True  # As for any format that we cannot read.

    def _read_encoded(self, decode: Decoder, data: bytes) -> bool:
        found = False
        try:
            decoded = decode(data)
            for piece in (decoded,) if isinstance(decoded, bytes) else decoded:
                found |= self._reader.feed(piece)
        except Exception:  # It is for the client's own decoder to report.
            self._is_undecodable = True
        return found

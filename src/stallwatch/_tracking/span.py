"""The handle on one scope, for the agent or the hook that began it."""

import asyncio
import sys
from asyncio import CancelledError
from collections.abc import Callable, Iterable
from math import inf
from types import FrameType, TracebackType
from typing import NoReturn

from stallwatch._core.errors import Interrupted, Stalled
from stallwatch._core.hedges import Hedge, Winner
from stallwatch._formats.fingerprints import fingerprint
from stallwatch._formats.model.providers.base import Event
from stallwatch._formats.model.runaway import RunawayWatch
from stallwatch._system.threads import in_own_thread, is_thread
from stallwatch._tracking import hedging, unreported
from stallwatch._tracking.awaited import is_awaited
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.place import Place, generator_holding, running_frames
from stallwatch._tracking.scope import INNERMOST, Cut, Kind, Scope

_CUT = "stallwatch cut this request, because its run was interrupted"
_BURST = 0.001
"""Pieces of a reply that come this close together are reported once."""


class Span:
    """A model call, a tool, a request or a wait. Get one from a `Tracker`. Safe from any thread.

    It belongs to the run that began it, whoever calls it. As a `with` block it ends with the block,
    and a cut stops the block's own code too.
    """

    __slots__ = (
        "_burst_ends",
        "_fresh_until",
        "_is_whole",
        "_journal",
        "_place",
        "_request",
        "_runaway",
        "_scope",
    )

    def __init__(self, journal: Journal, scope: Scope, request: object = None, /) -> None:
        """`request` is what a request sends, or the hash of what a model call asks."""
        self._journal, self._scope, self._request = journal, scope, request
        self._runaway: RunawayWatch | None = None
        self._place: Place | None = None
        self._is_whole, self._fresh_until, self._burst_ends = False, -inf, -inf

    def touch(self, description: str = "") -> None:
        """Report progress of this span, and of those that it is in."""
        if (journal := self._journal).owner is None:
            return
        journal.report(description, self._scope, True)
        limits = [each.clock.shortest for each in self._scope.lineage() if each.clock]
        self._fresh_until = journal.now() + min(journal.limits.shortest_silence, 100, *limits) / 100

    def keepalive(self, description: str = "") -> None:
        """Report a sign of life that is not progress."""
        self._journal.report(description, self._scope, False)

    def end(self, error: BaseException | None = None) -> None:
        """End it, as failed if there is an error. A second call does nothing. Never raises.

        If the span has been cut, the error is taken to have come of that.
        """
        scope = self._scope
        if scope.is_open and isinstance(error, Exception):
            self._journal.tree.failed_of(scope, error)
        answer = self._runaway and scope.is_open and error is None and self._runaway.answer
        if answer and isinstance(self._request, bytes):
            self._journal.count_reply(self._request, answer)
        # A consumer that closes a stream early has not made the call fail.
        self._journal.close(scope, failed=error is not None and type(error) is not GeneratorExit)

    def check(self) -> None:
        """Raise if it has been cut: `Stalled` for a step's limit, and `Interrupted` for a stop.

        Code that may be serving other runs gets `ConnectionAbortedError` in place of the second.
        """
        if (cut := self._scope.cut) is not None and not self._is_whole:
            self._raise(cut)

    @property
    def has_limit(self) -> bool:
        """Whether a step limit may cut it. Otherwise `reading` makes no difference."""
        return self._scope.clock is not None

    def reading(self) -> "_Reading":
        """A `with` block around one wait for more of a reply.

        Between two such blocks the span's limit does not run, since a reply that nobody reads is
        not silent. A cut cancels the wait, and the block then fails as `check` does.
        """
        return _Reading(self)

    def touch_again(self, description: str = "") -> bool:
        """Take something for progress unread, if the last `touch` was so recent that no deadline
        could move by much: within a hundredth of the shortest limit, and a second. Else give False.
        """
        if (now := self._journal.now()) >= self._fresh_until:
            return False
        if now > self._burst_ends:
            self._burst_ends = now + _BURST
            self._journal.report(description, self._scope, True, now)
        return True

    @property
    def is_awaited(self) -> bool:
        """Whether the agent is waiting for the task or thread that began it, as of now.

        One that feeds the agent through a queue counts if the agent has taken from it meanwhile.
        """
        return is_awaited(self._journal, self._scope)

    @property
    def is_late(self) -> bool:
        """For a request: whether it began after its caller was cut, and is taken for clean-up."""
        journal, scope = self._journal, self._scope
        if scope.cut is not None or not journal.tree.has_cuts:
            return False
        with journal.lock:
            cut = journal.tree.cut_around(scope, INNERMOST.get())
            return scope.cut is None and cut is not None and cut.reaches(scope)

    # What a model call or a tool can say about itself.

    def answered(self, rate_limit: int | None = None, retry_after: float | None = None) -> None:
        """The reply has begun. If it is a rate limit, give its status and the wait it asks for."""
        self._journal.answered(self._scope.caller, rate_limit, retry_after)

    def asked_for(self, tools: Iterable[str]) -> None:
        """The reply is complete, and has asked for these tools."""
        self._journal.requested(tuple(tools))
        unreported.watch_tools(self._journal)

    def in_block(self) -> None:
        """A ping has come inside a block that has begun. The limit between deltas runs anew."""
        self._journal.restart_clock(self._scope)

    def watch_upload(self, idle_for: Callable[[], float | None]) -> None:
        """`idle_for` gives the seconds since more of the request was taken. It must not block.

        If it cannot tell, it gives None or raises.
        """
        unreported.watch_upload(self._journal, self._scope, idle_for)

    @property
    def has_first_token_limit(self) -> bool:
        """Whether it will be cut if its first content is late."""
        clock = self._scope.clock
        return bool(clock and clock.first) and not self._journal.limits.only_observes

    def hedge(self, send: Callable[[], object]) -> bool:
        """Have `send` called once, if there is no progress by `hedge_after`. False if that is off.

        It is called in any thread, and must neither block nor raise.
        """
        return hedging.offer(self._journal, self._scope, send)

    def hedged(self, winner: Winner) -> None:
        """The call was sent twice, and this request has answered."""
        scope, journal = self._scope, self._journal
        if (owner := journal.owner) is not None:
            owner.hedged(Hedge(scope.model_name, winner, journal.now() - (scope.began or 0.0)))

    def wrote(self, part: str, text: object) -> None:
        """More of one text of the reply. Under `repeat_limit`, one that repeats itself is cut."""
        if (watch := self._watch()) is not None and watch.add(part, text):
            self._journal.ran_away(self._scope)

    def heard(self, event: Event) -> None:
        """Like `wrote`, for a whole event in a provider's own format."""
        self._journal.count_event(event)
        if (watch := self._watch()) is not None:
            watch.hear(event)
            if watch.ran_away:
                self._journal.ran_away(self._scope)

    def tool_result(self, arguments: object, result: object) -> None:
        """Like `Tracker.tool_result`. The call counts once if the tool reports it too."""
        self._journal.count_step(self._scope.name, arguments, result, from_span=True)

    @property
    def is_carried(self) -> bool:
        """For a model call with no `cut`: whether a request is reporting what its bytes hold."""
        return self._scope.is_carried

    # As a `with` block.

    def __enter__(self) -> "Span":
        self._enter(sys._getframe(1))
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        journal, scope = self._journal, self._scope
        cancel_is_ours = self._place is not None and self._place.leave()
        self._place, cut, owner = None, scope.cut, journal.owner
        is_stalled = cut is not None and isinstance(cut.error, Stalled)
        if is_stalled and owner is not None:
            with journal.lock:
                due = journal.tree.cut_again(scope) if scope.is_open else []
            for callback in due:
                owner.call_back(callback)
        self.end(error if error_type is None or error else error_type())
        if cut is None or not is_stalled:
            return
        if scope.caller != Place().caller:  # The context in which it began must stay free.
            scope.is_block = False
        self._is_whole = error is None and not cut.stopped_work
        if _comes_of_cut(error, cancel_is_ours) and not isinstance(error, Stalled):
            raise cut.error from error

    async def __aenter__(self) -> "Span":
        self._enter(sys._getframe(1))
        return self

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.__exit__(error_type, error, traceback)

    def _enter(self, frame: FrameType) -> None:
        journal, scope = self._journal, self._scope
        if journal.owner is None:
            return
        with journal.lock:
            if journal.is_interrupted and _is_refused(journal, scope):
                raise_cut(Interrupted)
            if scope.is_open and self._place is not None:
                return
            if scope.began is not None and not scope.is_open:  # It is being used again.
                scope = self._scope = scope.anew()
            scope.is_block = scope.kind is not Kind.WAIT
            generator = generator_holding(frame)
            self._place = scope.place = Place(may_cancel=scope.is_block, generator=generator)
            if scope.is_open:
                journal.start_clock(scope)
            else:
                open_here(journal, scope)
            if scope.is_open and scope.is_block:
                INNERMOST.set(scope)

    def _watch(self) -> RunawayWatch | None:
        if not self._journal.limits.repeat_limit or self._scope.is_carried:
            return None
        self._runaway = self._runaway or RunawayWatch()
        return None if self._runaway.ran_away else self._runaway

    def _raise(self, cut: Cut) -> NoReturn:
        journal, scope = self._journal, self._scope
        stop = journal.tree.root.cut
        # A request that is no model call may be a library's, which would die of `Interrupted`.
        may_raise = scope.kind is not Kind.REQUEST or _is_agents(journal, scope)
        if stop is not None and scope.shared is None and may_raise and stop.is_for(scope):
            raise_cut(Interrupted)
        if self._request is not None and scope.kind is Kind.REQUEST:
            cut.requests.add(fingerprint(self._request))
        raise cut.error if stop is None else ConnectionAbortedError(_CUT)


class _Reading:
    __slots__ = ("_place", "_span")

    def __init__(self, span: Span) -> None:
        self._span = span

    def __enter__(self) -> None:
        span = self._span
        self._place = span._scope.place = Place(may_cancel=True)
        span.check()
        span._journal.set_reading(span._scope, True)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        span, cancel_is_ours = self._span, self._place.leave()
        span._journal.set_reading(span._scope, False)
        if _comes_of_cut(error, cancel_is_ours):
            span.check()


def _is_agents(journal: Journal, scope: Scope) -> bool:
    """Whether it began in the agent's own task or thread, or in a thread that passes for that."""
    strand, owner = scope.strand, journal.owner
    if strand is None or strand.is_job or owner is None:
        return False
    runner = strand.ref()
    return runner in owner.runners() or (is_thread(runner) and not strand.name)


def _is_refused(journal: Journal, scope: Scope) -> bool:
    """After a stop, a request is clean-up. A thread that the turn waits for starts no new tool."""
    shared = scope.shared
    may_raise = shared is None or (shared.inbox is None and scope.kind is Kind.TOOL)
    is_step = scope.kind not in (Kind.REQUEST, Kind.PROCESS)
    return may_raise and is_step and journal.tree.cut_around(scope, None) is not None


def _comes_of_cut(error: BaseException | None, cancel_is_ours: bool) -> bool:
    return isinstance(error, Exception) or (cancel_is_ours and isinstance(error, CancelledError))


def open_here(journal: Journal, scope: Scope) -> None:
    """Open it for the caller. Inside a block that has been cut, a step begins cut."""
    within, owner = INNERMOST.get(), journal.owner
    scope.caller = scope.place.caller if scope.place else 0
    if scope.kind is not Kind.REQUEST:
        scope.cut = journal.tree.cut_around(scope, within)
        is_elsewhere = owner is not None and not owner.on_loop() and not in_own_thread()
        scope.frames = running_frames() if is_elsewhere else None
    if scope.kind is Kind.MODEL and (scope.is_block or scope.on_cut) and scope.strand:
        scope.strand.called_model()
    journal.open(scope, within)


def raise_cut(error: Stalled | type[Interrupted]) -> NoReturn:
    """A task that an agent has spawned can meet the interrupt after its spawner was cancelled.

    Nobody then takes the `Interrupted` that ends it, so asyncio is kept from logging that.
    """
    if asyncio._get_running_loop() is not None and (task := asyncio.current_task()):
        task.remove_done_callback(_take_interrupted)
        task.add_done_callback(_take_interrupted)
    raise error


def _take_interrupted(task: "asyncio.Task[object]") -> None:
    if isinstance(getattr(task, "_exception", None), Interrupted):  # Any other is still logged.
        task.exception()

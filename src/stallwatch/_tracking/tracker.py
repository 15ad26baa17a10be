"""The agent's handle: where it reports activity, and learns that it should stop."""

import asyncio
import inspect
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from typing import Any, Literal, TypeVar, cast

from stallwatch._core.activity import Activity, ScopeLimits
from stallwatch._core.durations import Duration, seconds_argument
from stallwatch._core.text import as_text
from stallwatch._formats.fingerprints import fingerprint
from stallwatch._system.process_table import pid_of
from stallwatch._tracking.journal import Journal, Owner
from stallwatch._tracking.place import Callback, Place
from stallwatch._tracking.scope import INNERMOST, Cut, Kind, Scope
from stallwatch._tracking.sources import Followable, FollowedAgent
from stallwatch._tracking.span import Span, open_here, raise_cut

_Function = TypeVar("_Function", bound=Callable[..., Any])

_KINDS = {"model": Kind.MODEL, "tool": Kind.TOOL, "request": Kind.REQUEST}
_LONGEST_NAME = 1000


class Tracker:
    """The activity of one run. Get it from `stallwatch.current()`. Safe from any thread."""

    __slots__ = ("__weakref__", "_journal", "_worker")

    def __init__(self, journal: Journal, worker: object = None, /) -> None:
        self._journal, self._worker = journal, worker

    def touch(self, description: str = "") -> None:
        """Report progress: a stream delta, a step. Cheap enough for every token."""
        self._journal.report(description, INNERMOST.get(), True)

    def keepalive(self, description: str = "") -> None:
        """Report a sign of life that is not progress: a ping, a heartbeat."""
        self._journal.report(description, None, False)

    def ready(self) -> None:
        """End the run's `starting` state. Progress and spans do so too."""
        self._journal.ready()

    def api_call(self, name: str = "", *, idle_timeout: Duration = None) -> Span:
        """A `with` block around one call to the model. Each counts as an iteration.

        After `idle_timeout` with no progress it is cut, and raises `Stalled`.
        """
        scope = self._scope(Kind.MODEL, name)
        scope.idle_timeout = seconds_argument("idle_timeout", idle_timeout)
        return Span(self._journal, scope)

    def tool(self, name: str, quiet_for: Duration = None, *, idle_timeout: Duration = None) -> Span:
        """A `with` block around a tool. While it is open, a silence of `quiet_for` is allowed.

        After `idle_timeout` with no progress it is cut, and raises `Stalled`.
        """
        scope = self._scope(Kind.TOOL, name)
        scope.quiet_for = seconds_argument("quiet_for", quiet_for)
        scope.idle_timeout = seconds_argument("idle_timeout", idle_timeout)
        return Span(self._journal, scope)

    def waiting(self, description: str, limit: Duration = None) -> Span:
        """A `with` block around a wait for a person. The clocks pause, for at most `limit`."""
        scope = self._scope(Kind.WAIT, description)
        scope.quiet_for = seconds_argument("limit", limit)
        return Span(self._journal, scope)

    def begin(
        self,
        kind: Literal["model", "tool", "request"],
        name: str = "",
        *,
        cut: Callable[[], object] | None = None,
        threadsafe: bool = False,
        request: object = None,
        hidden: bool = False,
    ) -> Span:
        """Begin a span that lasts until its `end`, for callbacks, where no `with` block fits.

        When a step limit or a stop cuts it, `cut` is called once: on the event loop that is running
        here, or else in a thread. One that is `threadsafe`, and never blocks, is called at once
        from any thread. With no `cut`, the span has no step limit.

        `request` is what is being sent. A `hidden` tool is work that its program shows nothing of.
        """
        if kind not in _KINDS:
            raise ValueError(f"kind must be 'model', 'tool' or 'request', not {kind!r}")
        if cut is not None and not callable(cut):
            raise TypeError(f"cut must be callable, not {type(cut).__name__}")
        journal, scope = self._journal, self._scope(_KINDS[kind], name)
        on_cut = cut and Callback(cut, asyncio._get_running_loop(), is_quick=threadsafe)
        scope.on_cut, scope.is_hidden, scope.place = on_cut, hidden, Place()
        if scope.kind is Kind.MODEL and request is not None:
            journal.count_request(request)
        elif scope.kind is Kind.REQUEST:
            scope.cut = self._cut_that_failed(request)
            self.keepalive(scope.label)
        with journal.lock:
            open_here(journal, scope)
            is_born_cut, owner = scope.cut is not None, journal.owner
        if scope.is_open and scope.kind is not Kind.REQUEST and CURRENT.get() is self:
            INNERMOST.set(scope)
        if is_born_cut and on_cut and owner:
            owner.call_back(on_cut)
        return Span(journal, scope, request if scope.kind is Kind.REQUEST else None)

    def tool_result(self, name: str, arguments: object, result: object) -> None:
        """Report a finished step, for `repeat_limit`. Only a hash is kept. Never raises."""
        self._journal.count_step(name, arguments, result, from_span=False)

    @property
    def counts_repeats(self) -> bool:
        """Whether `repeat_limit` is on. Otherwise results and texts are not worth reporting."""
        return bool(self._journal.limits.repeat_limit)

    @property
    def interrupted(self) -> bool:
        """Whether the run has been timed out or cancelled."""
        return self._journal.is_interrupted

    def checkpoint(self) -> None:
        """Raise `Interrupted` if the run has been interrupted, or `Stalled` in a cut span."""
        if self._worker is None and (cut := self._block().cut):
            raise_cut(cut.error)

    def sleep_blocking(self, seconds: float) -> None:
        """Like `time.sleep`, but raises `Interrupted` as soon as the run is interrupted."""
        journal, woken = self._journal, threading.Event()
        scope = Scope(Kind.CALLBACK, sleeper=woken)
        with journal.lock:
            self.checkpoint()
            if self._worker is None:
                journal.open(scope, INNERMOST.get())
        try:
            woken.wait(min(seconds, threading.TIMEOUT_MAX))
        finally:
            journal.close(scope)
        if scope.cut is not None:
            raise_cut(scope.cut.error)

    def on_interrupt(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Call `callback` once when the run is interrupted. Gives a function that undoes this.

        It is called on the event loop if it was registered there, else in a thread. If it was
        registered inside a span, a cut of that span calls it too.
        """
        if not callable(callback):
            raise TypeError(f"on_interrupt needs a callable, not {type(callback).__name__}")
        journal, owner = self._journal, owner_of(self)
        if owner is None:
            return lambda: None
        loop = asyncio.get_running_loop() if owner.on_loop() else None
        scope = journal.on_cut(Callback(callback, loop), INNERMOST.get(), self._worker)
        if scope.began is None and scope.cut is not None:
            owner.call_back(Callback(callback, is_quick=True))
        return lambda: journal.close(scope)

    def follow(
        self, agent: Followable, *, counts_as: Literal["progress", "keepalive"] = "progress"
    ) -> None:
        """Watch an agent object through its own `get_activity_summary()` and `interrupt(reason)`.

        Pass `counts_as="keepalive"` for one that reports activity even while it hangs.
        """
        followed = FollowedAgent(agent, counts_as)
        if owner := owner_of(self):
            owner.follow(followed)

    def adopt(self, process: object) -> Callable[[], None]:
        """Stop a subprocess, with its descendants, unless the run completes.

        Gives a function that undoes this.
        """
        owner = owner_of(self)
        return owner.adopt(process, self._block()) if owner else lambda: None

    def before_kill(self, process: object) -> None:
        """The caller is about to end a process. If it is being stopped, find its descendants first.

        They cannot be traced once it has ended. This may block.
        """
        if self._block().cut is not None and (owner := owner_of(self)):
            owner.trace(pid_of(process))

    def bind(self, function: _Function, *, shared: bool = False) -> _Function:
        """`function`, made to work for this run and the present span, wherever it is called.

        In a thread, a stopped run is `live` until it returns. One that is `shared` may serve other
        runs too: it never gets `Interrupted`, and is outside any run once this one has ended.
        """
        tracker = Tracker(self._journal, object()) if shared else self
        within = INNERMOST.get()

        def call(*args: Any, **kwargs: Any) -> Any:
            job = Scope(Kind.JOB, place=Place(), frames=[sys._getframe()])
            if tracker._worker is None and asyncio._get_running_loop() is None:
                tracker._journal.open(job, None)
            try:
                with _working_for(tracker, within):
                    return function(*args, **kwargs)
            finally:
                tracker._journal.close(job)
                job.frames = None  # The cycle with this frame would keep the arguments alive.

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with _working_for(tracker, within):
                return await function(*args, **kwargs)

        return cast(_Function, call_async if inspect.iscoroutinefunction(function) else call)

    def snapshot(self) -> Activity:
        """The run's activity now."""
        return self._journal.snapshot()

    def _scope(self, kind: Kind, name: object) -> Scope:
        return Scope(kind, as_text(name)[:_LONGEST_NAME], self._worker)

    def _block(self) -> Scope:
        return self._journal.block_around(INNERMOST.get(), self._worker)

    def _cut_that_failed(self, request: object) -> Cut | None:
        """After a cut, a request is clean-up and is sent, unless it is the retry of one it cut."""
        if request is None or self._block().cut is None:
            return None
        root, sent = self._journal.root, fingerprint(request)
        cuts = (scope.cut for scope in (*(INNERMOST.get() or root).lineage(), root))
        return next((cut for cut in cuts if cut and sent in cut.requests), None)


NO_TRACKER = Tracker(Journal(time.monotonic, ScopeLimits()))
"""The tracker outside any run. Its journal has no owner, so it does nothing."""
CURRENT: ContextVar[Tracker] = ContextVar("stallwatch.tracker", default=NO_TRACKER)
if hasattr(os, "register_at_fork"):
    # A forked child, such as a process pool's worker, has only a dead copy of the run. It must not
    # wait for that run's lock, which another thread may have held at the fork.
    os.register_at_fork(after_in_child=lambda: CURRENT.set(NO_TRACKER))


def current() -> Tracker:
    """The tracker of the run that this is called in, or one that does nothing."""
    tracker = CURRENT.get()
    return NO_TRACKER if is_shared(tracker) and owner_of(tracker) is None else tracker


def is_shared(tracker: Tracker) -> bool:
    """Whether it is that of a worker, such as a plain thread, which may be serving other runs."""
    return tracker._worker is not None


def owner_of(tracker: Tracker) -> Owner | None:
    """The run that a tracker reports to. A shared worker is let go at the interrupt."""
    return None if is_shared(tracker) and tracker.interrupted else tracker._journal.owner


def caller_context() -> Context:
    """A copy of the current context variables, with no current tracker."""
    context = copy_context()
    if CURRENT.get() is not NO_TRACKER:
        context.run(CURRENT.set, NO_TRACKER)
        context.run(INNERMOST.set, None)
    return context


@contextmanager
def _working_for(tracker: Tracker, within: Scope | None) -> Iterator[None]:
    tracker_token, scope_token = CURRENT.set(tracker), INNERMOST.set(within)
    try:
        yield
    finally:
        with suppress(ValueError):  # The collector closes a coroutine in another context.
            CURRENT.reset(tracker_token)
            INNERMOST.reset(scope_token)

"""The agent's handle: where it reports activity, and learns that it should stop."""

import asyncio
import concurrent.futures
import inspect
import operator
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
from stallwatch._formats.model.history import parsed, question_of
from stallwatch._formats.model.request import ModelRequest
from stallwatch._system.process_table import pid_of
from stallwatch._system.threads import is_thread, serves_a_pool
from stallwatch._system.waits import context_of
from stallwatch._tracking import queues, unreported
from stallwatch._tracking.jobs import as_job
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.owner import Owner
from stallwatch._tracking.place import Callback, Place
from stallwatch._tracking.scope import INNERMOST, Cut, Kind, Scope
from stallwatch._tracking.sources import Followable, FollowedAgent
from stallwatch._tracking.span import Span, open_here, raise_cut
from stallwatch._tracking.strands import THIS_THREAD, Said, Shared

_Function = TypeVar("_Function", bound=Callable[..., Any])

_KINDS = {"model": Kind.MODEL, "tool": Kind.TOOL, "request": Kind.REQUEST}
_LONGEST_NAME = 1000
_NOTHING_SAID = Said("", None)
_THREADS_INHERIT = bool(getattr(sys.flags, "thread_inherit_context", 0))


class Tracker:
    """The activity of one run. Get it from `stallwatch.current()`. Safe from any thread."""

    __slots__ = ("__weakref__", "_journal", "_said", "_shared")

    def __init__(self, journal: Journal, shared: Shared | None = None, /) -> None:
        self._journal, self._shared, self._said = journal, shared, _NOTHING_SAID

    def touch(self, description: str = "") -> None:
        """Report progress: a stream delta, a step. Cheap enough for every token."""
        said = self._said
        if description is not said.text:
            said = self._say(description)
        self._journal.report(said, INNERMOST.get(), True)

    def keepalive(self, description: str = "") -> None:
        """Report a sign of life that is not progress: a ping, a heartbeat."""
        self._journal.report(self._say(description), None, False)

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
        passive: bool = False,
    ) -> Span:
        """Begin a span that lasts until its `end`, for callbacks, where no `with` block fits.

        When a step limit or a stop cuts it, `cut` is called once: on the event loop that is running
        here, or else in a thread. One that is `threadsafe`, and never blocks, is called at once
        from any thread. With no `cut`, the span has no step limit.

        `request` is what is being sent. A `hidden` tool is work that its program shows nothing of.
        A `passive` request is a wait on a connection. Beginning it is no sign of life, and a cut
        spares it in a background reader.
        """
        if kind not in _KINDS:
            raise ValueError(f"kind must be 'model', 'tool' or 'request', not {kind!r}")
        if cut is not None and not callable(cut):
            raise TypeError(f"cut must be callable, not {type(cut).__name__}")
        journal, scope = self._journal, self._scope(_KINDS[kind], name)
        if (owner := journal.owner) is None:
            return Span(journal, scope)
        on_cut = cut and Callback(cut, asyncio._get_running_loop(), is_quick=threadsafe)
        scope.on_cut, scope.is_hidden, scope.place = on_cut, hidden, Place()
        if scope.kind is Kind.MODEL and request is not None:
            request = self._note_question(scope, request)
        elif scope.kind is Kind.REQUEST:
            scope.cut, scope.is_passive = self._cut_that_failed(request), passive
            if not passive:
                self.keepalive(scope.label)
        with journal.lock:
            open_here(journal, scope)
            is_born_cut = scope.cut is not None
        if scope.is_open and scope.kind is not Kind.REQUEST and CURRENT.get() is self:
            INNERMOST.set(scope)
        if is_born_cut and on_cut:
            owner.call_back(on_cut)
        return Span(journal, scope, request)

    def tool_result(self, name: str, arguments: object, result: object) -> None:
        """Report a finished step, for `repeat_limit`. Only a hash is kept. Never raises."""
        self._journal.count_step(name, arguments, result, from_span=False)

    def model_notes(self) -> tuple[str, ...]:
        """The notes for the model that have not been taken yet. Add them to a tool's result.

        There is one when it has begun to repeat itself, and one at 80% of `total_timeout`.
        """
        return self._journal.take_notes()

    @property
    def stopped_tool_note(self) -> str:
        """A result for a tool call that an earlier stop has left unanswered."""
        return self._journal.limits.notes.tool_stopped

    @property
    def stopped_turn_note(self) -> str:
        """A reply to a question that an earlier stop has left unanswered."""
        return self._journal.limits.notes.turn_stopped

    def retry_after(self, seconds: float) -> None:
        """The caller will wait this long to try a model call again. It is not idle until then."""
        self._journal.answered(Place().caller, None, seconds)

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
        if self._shared is None and (cut := self._cut()):
            raise_cut(cut.error)

    def sleep_blocking(self, seconds: float) -> None:
        """Like `time.sleep`, but raises `Interrupted` as soon as the run is interrupted."""
        journal, scope = self._journal, self._scope(Kind.CALLBACK)
        woken = scope.sleeper = threading.Event()
        if self._shared or journal.owner is None or journal.await_cut(scope, INNERMOST.get()):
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
        scope = self._scope(Kind.CALLBACK)
        scope.on_cut = Callback(callback, asyncio.get_running_loop() if owner.on_loop() else None)
        scope.is_explicit = self._shared is None  # Whoever asks to hear of a cut does hear of it.
        if not journal.await_cut(scope, INNERMOST.get()):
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
        owner, scope = owner_of(self), Scope(Kind.PROCESS)
        return owner.adopt(process, scope, INNERMOST.get()) if owner else lambda: None

    # The rest is for the hooks of libraries that start work, or hand it on.

    def bind(self, function: _Function, *, shared: bool = False) -> _Function:
        """`function`, made to work for this run and the present span, wherever it is called.

        In a thread it is a job. One that is `shared` may serve other runs too: it never gets
        `Interrupted`.
        """
        journal, within = self._journal, INNERMOST.get()
        tracker = Tracker(journal, Shared()) if shared else self
        mark = tracker._shared
        job = journal.tree.strands.new_job(self._shared) if journal.owner and not shared else None

        def call(*args: Any, **kwargs: Any) -> Any:
            with _working_for(tracker, within), as_job(journal, mark, job, sys._getframe()):
                return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with _working_for(tracker, within):
                return await function(*args, **kwargs)

        vars(call)["job"] = job
        return cast(_Function, call_async if inspect.iscoroutinefunction(function) else call)

    @property
    def is_cleaning_up(self) -> bool:
        """Whether a cut has come for the caller, or for a run or a block that it is still in."""
        scopes = (INNERMOST.get() or self._journal.tree.root).lineage()
        is_in_cut_block = any(each.is_block and each.is_open and each.cut for each in scopes)
        return self.interrupted or is_in_cut_block or self._cut() is not None

    def started(self, work: object, name: str, *, bound: object = None) -> None:
        """The caller has started a task, a thread, a process, or a pool's job with this future.

        `name` is for `left_running`. `bound` is what `bind` gave for the pool to call.
        """
        if self._journal.owner is None:
            return
        strands = self._journal.tree.strands
        if isinstance(work, concurrent.futures.Future):
            job = getattr(bound, "job", None) or strands.new_job(self._shared)
            strands.started(work, name, self._shared, job)
        elif isinstance(work, asyncio.Future) or is_thread(work):
            strands.started(work, name, self._shared)
        else:
            strands.processes[work] = (name, INNERMOST.get())
            unreported.started(self._journal, work)

    def hold(self, process: object) -> Callable[[], None]:
        """The caller is waiting for a process, until it calls the function that this gives.

        A cut of the caller meanwhile stops the process, if this run has `started` it.
        """
        owner = self._journal.owner
        if owner is None or not (started := self._journal.tree.strands.processes.get(process)):
            return lambda: None
        name, within = started
        unreported.held(self._journal, process, scope := self._scope(Kind.PROCESS, name))
        return owner.adopt(process, scope, within)

    def read_from(self, process: object, output: bytes) -> None:
        """The caller has read this. If the turn waits for the process, what is new is progress."""
        if self._journal.owner is not None and output:
            unreported.wrote(self._journal, process, output)

    def loaded_module(self) -> None:
        """The caller is importing, and has come to another module."""
        if self._journal.owner is not None:
            self._journal.overhear(INNERMOST.get(), self._journal.now())

    def before_kill(self, process: object) -> None:
        """The caller is about to end a process. If it is being stopped, find its descendants first.

        They cannot be traced once it has ended. This may block.
        """
        if self._journal.tree.has_cuts and (owner := owner_of(self)):
            owner.trace(pid_of(process))

    def made(self, queue: object) -> None:
        """The caller has made a queue. What it takes from its own queue are replies, not work."""
        queues.made(self._journal, queue)

    def gave(self, queue: object, item: object) -> None:
        """The caller is about to put an item on a queue."""
        queues.gave(self._journal, self._shared, queue, item)

    def took(self, queue: object, item: object, *, by: "asyncio.Task[Any] | None" = None) -> None:
        """The caller has taken an item, for itself or for the task `by`, which is waiting.

        A worker then works for the run that gave it, or for none.
        """
        if (employer := queues.took(self._journal, self._shared, queue, item, by)) is not None:
            journal, shared, within = employer
            run = operator.call if by is None else context_of(by).run
            run(CURRENT.set, NO_TRACKER if journal is None else Tracker(journal, shared))
            run(INNERMOST.set, within)

    def snapshot(self) -> Activity:
        """The run's activity now."""
        return self._journal.snapshot()

    def _scope(self, kind: Kind, name: object = "") -> Scope:
        """One for the caller. Code that was handed this tracker is the run's, whatever it is."""
        strand = self._journal.tree.strands.here() if self._journal.owner else None
        is_explicit = self._shared is None and CURRENT.get() is not self
        return Scope(kind, as_text(name)[:_LONGEST_NAME], strand, self._shared, is_explicit)

    def _note_question(self, scope: Scope, request: object) -> bytes | None:
        """Gives the hash of what a model call asks, if that is of use."""
        if isinstance(request, ModelRequest):
            scope.model, request = request.model, request.body
        if not self.counts_repeats:
            return None
        self._journal.count_request(request := parsed(request))
        return question_of(request)

    def _say(self, description: object) -> Said:
        if self._journal.owner is None:
            return _NOTHING_SAID
        # A thread that was handed this tracker does not become the run's by reporting to it.
        is_handed = self._shared is None and CURRENT.get() is not self
        author = None if is_handed else self._scope(Kind.CALLBACK).author
        said = self._said = Said(description, author)
        return said

    def _cut(self) -> Cut | None:
        """The cut that is meant for the caller, if there is one."""
        if not self._journal.tree.has_cuts:
            return None
        with self._journal.lock:
            return self._journal.tree.cut_around(self._scope(Kind.CALLBACK), INNERMOST.get())

    def _cut_that_failed(self, request: object) -> Cut | None:
        """After a cut, a request is clean-up and is sent, unless it is the retry of one it cut."""
        if request is None or self._cut() is None:
            return None
        root, sent = self._journal.tree.root, fingerprint(request)
        cuts = (scope.cut for scope in (*(INNERMOST.get() or root).lineage(), root))
        return next((cut for cut in cuts if cut and sent in cut.requests), None)


def belongs_to(run_id: str, context: Context) -> bool:
    return context.get(CURRENT, NO_TRACKER)._journal.run_id == run_id


NO_TRACKER = Tracker(Journal(time.monotonic, ScopeLimits(), "", belongs_to))
"""The tracker outside any run. Its journal has no owner, so it does nothing."""
CURRENT: ContextVar[Tracker] = ContextVar("stallwatch.tracker", default=NO_TRACKER)
if hasattr(os, "register_at_fork"):
    # A forked child, such as a process pool's worker, has only a dead copy of the run. It must not
    # wait for that run's lock, which another thread may have held at the fork.
    os.register_at_fork(after_in_child=lambda: CURRENT.set(NO_TRACKER))


def current() -> Tracker:
    """The tracker of the run that this is called in, or one that does nothing."""
    tracker = CURRENT.get()
    if tracker is NO_TRACKER:
        return tracker
    if _THREADS_INHERIT and tracker._shared is None:
        tracker = _without_inheritance(tracker)
    if tracker.interrupted:  # What the turn was not waiting for has been released.
        return tracker if tracker._cut() else NO_TRACKER
    return NO_TRACKER if tracker._shared and tracker._journal.owner is None else tracker


def _without_inheritance(tracker: Tracker) -> Tracker:
    """On free-threaded Python a thread keeps its starter's context for life, even a pool's."""
    thread = threading.current_thread()
    inherited: Context | None = getattr(thread, "_context", None)
    if THIS_THREAD.job or inherited is None or inherited.get(CURRENT) is not tracker:
        return tracker
    instead = NO_TRACKER if serves_a_pool(thread) else Tracker(tracker._journal, Shared())
    token = CURRENT.set(instead)
    if inherited.get(CURRENT) is instead:
        return instead
    CURRENT.reset(token)  # The caller is in a context of its own, as under `to_thread`.
    return tracker


def is_shared(tracker: Tracker) -> bool:
    """Whether it is that of a plain thread or a worker, which may be serving other runs."""
    return tracker._shared is not None


def is_unsure(tracker: Tracker) -> bool:
    """Whether it is shared, and no item of a queue says that it is working for this run."""
    return tracker._shared is not None and tracker._shared.inbox is None


def owner_of(tracker: Tracker) -> Owner | None:
    """The run that a tracker reports to. Shared code is let go at the interrupt."""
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

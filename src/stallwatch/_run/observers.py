"""How the rest of stallwatch learns what happens to a run, without the run knowing of it."""

import asyncio
from collections.abc import Mapping
from contextvars import Context
from typing import Any, NamedTuple, Protocol

from stallwatch._core import messages
from stallwatch._core.activity import Activity
from stallwatch._core.deadlines import Verdict
from stallwatch._core.hedges import Hedge
from stallwatch._core.lifecycle import Liveness, State
from stallwatch._core.limits import Plan
from stallwatch._core.outcome import Event, Outcome
from stallwatch._run.state import Ending
from stallwatch._system.callbacks import Callback
from stallwatch._system.services import Services

_WARNINGS = frozenset({"idle_warning", "repeat_warning"})
_NOTICES = _WARNINGS | {"still_working"}
_OTHERS = "queued started waiting stalled hedged would_time_out finished exited_late"
FOR_NOTIFY = _NOTICES | {"resumed", "stopping"}
FOR_NOTIFY_WHILE_OBSERVING = FOR_NOTIFY - _WARNINGS
FOR_ON_EVENT = FOR_NOTIFY | set(_OTHERS.split())


class Snapshot(NamedTuple):
    """A run at one moment."""

    id: str
    session: str | None
    plan: Plan
    context: Context
    metadata: Mapping[str, Any]
    parent_id: str | None
    state: State
    liveness: Liveness
    activity: Activity
    started: float | None
    ending: Ending | None
    stopped: float | None
    """When its stop was over. Like `started`, it is on the supervisor's clock."""
    outcome: Outcome[Any] | None
    verdict: Verdict | None = None
    """Set for `stalled` and `would_time_out`."""
    hedge: Hedge | None = None

    @property
    def longest_without_progress(self) -> float | None:
        return self.ending and self.ending.longest_without_progress


class Observer(Protocol):
    @property
    def kinds(self) -> frozenset[str]:
        """What it wants to hear of. Besides the kinds of `Event` there are `stopping`, when a final
        state has been claimed, and `went_wrong`, for any outcome but a clean completion.
        """

    def observe(self, kind: str, run: Snapshot, message: str) -> None:
        """Called on the loop in the middle of a change, so it must neither block nor raise."""


class Observers:
    """Several as one. It never changes, so runs share it."""

    __slots__ = ("_each", "kinds")

    def __init__(self, *each: Observer) -> None:
        self._each = each
        self.kinds = frozenset[str]().union(*(observer.kinds for observer in each))

    def plus(self, observer: Observer) -> "Observers":
        return Observers(*self._each, observer)

    def observe(self, kind: str, run: Snapshot, message: str) -> None:
        for observer in self._each:
            if kind in observer.kinds:
                observer.observe(kind, run, message)


NOBODY = Observers()


class EventSender:
    """The observer that sends a run's events to a gateway's `on_event`.

    A notice is taken back if its run ends first, even if the callback has begun on it.
    """

    __slots__ = ("_callback", "_notices", "_services", "kinds")
    _taken_back = _NOTICES

    def __init__(self, services: Services, callback: Callback, kinds: frozenset[str]) -> None:
        self.kinds = kinds
        self._services, self._callback = services, callback
        self._notices: dict[str, list[asyncio.Future[Any]]] = {}

    def observe(self, kind: str, run: Snapshot, message: str) -> None:
        if kind == "stopping":
            for task in self._notices.pop(run.id, ()):
                task.cancel()
            return
        cause = run.verdict or run.outcome
        about = (run.id, run.session, run.activity, message, run.outcome, dict(run.metadata))
        why = (cause.reason, cause.stack) if cause else (None, "")
        event = Event(kind, *about, run.parent_id, *why, run.hedge and run.hedge.winner)
        if kind in self._taken_back:
            self._notices[run.id] = [t for t in self._notices.get(run.id, ()) if not t.done()]
            self._services.post(self._send_notice, run.id, run.context, event)
        else:
            self._services.callbacks.call_soon(run.context, self._callback, event)

    def _send_notice(self, run_id: str, context: Context, event: Event) -> None:
        call = self._services.callbacks.call
        if run_id in self._notices and (task := call(context, self._callback, event)):
            if run_id in self._notices:
                self._notices[run_id].append(task)
            else:  # The callback ended the run.
                task.cancel()


class NoticeSender(EventSender):
    """The same for one run's `notify`, where each event has words for the chat.

    So `resumed` is sent only when the last warning that held is lifted, and is a notice too.
    """

    __slots__ = ("_warned_at",)
    _taken_back = _NOTICES | {"resumed"}

    def __init__(self, services: Services, callback: Callback, kinds: frozenset[str]) -> None:
        super().__init__(services, callback, kinds)
        self._warned_at: list[float] = []

    def observe(self, kind: str, run: Snapshot, message: str) -> None:
        now = self._services.clock.now()
        if kind == "idle_warning":
            self._warned_at.append(now)
        elif kind == "resumed":
            lifted, self._warned_at = self._warned_at, []
            # Of two warnings the first is of no progress, which a mere sign of life does not lift.
            if len(lifted) > 1 and now - run.activity.seconds_since_progress < lifted[0]:
                self._warned_at = lifted[:1]
            if self._warned_at or not lifted:
                return
            elapsed = now - (run.started or 0.0)
            message = messages.still_working(run.plan.words, elapsed, run.activity, silent=False)
        super().observe(kind, run, message)

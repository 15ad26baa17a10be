"""The observer that sends a run's events to a gateway's `on_event` or `notify`."""

import asyncio
from contextvars import Context
from typing import Any

from stallwatch._core.outcome import Event
from stallwatch._run.observers import Snapshot
from stallwatch._system.callbacks import Callback
from stallwatch._system.services import Services

_WARNINGS = frozenset({"idle_warning", "repeat_warning"})
_NOTICES = _WARNINGS | {"still_working"}
_OTHERS = "queued started waiting resumed stalled would_time_out finished exited_late"
FOR_NOTIFY = _NOTICES | {"stopping"}
FOR_NOTIFY_WHILE_OBSERVING = FOR_NOTIFY - _WARNINGS
FOR_ON_EVENT = FOR_NOTIFY | set(_OTHERS.split())


class EventSender:
    """A notice is taken back if its run ends first, even if the callback has begun on it."""

    __slots__ = ("_callback", "_notices", "_services", "kinds")

    def __init__(self, services: Services, callback: Callback, kinds: frozenset[str]) -> None:
        self.kinds = kinds
        self._services, self._callback = services, callback
        self._notices: dict[str, list[asyncio.Future[Any]]] = {}

    def observe(self, kind: str, run: Snapshot, message: str) -> None:
        if kind == "stopping":
            for task in self._notices.pop(run.id, ()):
                task.cancel()
            return
        activity, cause = run.cut.activity if run.cut else run.activity, run.cut or run.outcome
        about = (run.id, run.session, activity, message, run.outcome, dict(run.metadata))
        why = (cause.reason, cause.stack) if cause else (None, "")
        event = Event(kind, *about, run.parent_id, *why)
        if kind in _NOTICES:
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

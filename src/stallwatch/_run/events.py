"""The observer that sends a run's events to a gateway's `on_event` or `notify`."""

import asyncio
from contextvars import Context
from typing import Any

from stallwatch._core.outcome import Event
from stallwatch._run.observers import Snapshot
from stallwatch._system.callbacks import Callback
from stallwatch._system.services import Services

_NOTICES = frozenset({"still_working", "idle_warning", "repeat_warning"})
FOR_NOTIFY = _NOTICES | {"stopping"}
FOR_ON_EVENT = FOR_NOTIFY | {"queued", "started", "stalled", "finished", "exited_late"}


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
        activity = run.activity if run.cut is None else run.cut.activity
        event = Event(kind, run.id, run.session, activity, message, run.outcome)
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

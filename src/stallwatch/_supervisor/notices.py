"""A run's notices, on their way from the loop to the thread that waits for the run."""

import asyncio
import inspect
import queue
from collections.abc import Callable
from functools import partial

from stallwatch._core.outcome import Event
from stallwatch._supervisor.arguments import RunOptions
from stallwatch._supervisor.loop_thread import Inbox
from stallwatch._system.log import log

_Notify = Callable[[Event], object]


class NoticeRelay:
    """Of each kind only the latest waits, so a slow `notify` never works through stale ones."""

    def __init__(self, options: RunOptions) -> None:
        self.inbox: Inbox = queue.SimpleQueue()
        self.options = options.copy()
        """For the supervisor on the loop."""
        self._waiting: dict[str, tuple[Event, asyncio.Future[None]]] = {}
        self._latest: dict[str, asyncio.Future[None]] = {}
        notify = options.get("notify")
        if inspect.iscoroutinefunction(notify):
            raise TypeError("notify is called in the caller's thread, so it cannot be async")
        if callable(notify):
            self.options["notify"] = partial(self._relay, notify)

    def _relay(self, notify: _Notify, event: Event) -> "asyncio.Future[None]":
        """The supervisor takes a notice back at the run's end by cancelling what this gives."""
        if replaced := self._latest.get(event.kind):
            replaced.set_result(None)
        notice = self._latest[event.kind] = asyncio.get_running_loop().create_future()
        self._waiting[event.kind] = (event, notice)
        self.inbox.put(partial(self._deliver, notify, event.kind))
        return notice

    def _deliver(self, notify: _Notify, kind: str) -> None:
        if (waiting := self._waiting.pop(kind, None)) and not waiting[1].cancelled():
            try:
                notify(waiting[0])
            except Exception as error:
                log("error", "callback_failed", run_id=waiting[0].run_id, error=error)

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
    """Of each kind only the latest waits, so a slow `notify` never works through stale ones.

    It waits in its own place in the line, so a warning never overtakes the `resumed` before it.
    """

    def __init__(self, options: RunOptions) -> None:
        self.inbox: Inbox = queue.SimpleQueue()
        self.options = options.copy()
        """For the supervisor on the loop."""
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
        self.inbox.put(partial(self._deliver, notify, event, notice))
        return notice

    def _deliver(self, notify: _Notify, event: Event, notice: "asyncio.Future[None]") -> None:
        if not notice.done():  # Neither replaced nor taken back.
            try:
                notify(event)
            except Exception as error:
                log("error", "callback_failed", run_id=event.run_id, error=error)

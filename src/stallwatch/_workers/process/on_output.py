"""A program's text, on its way to `Command.on_output`: in order, and one call at a time."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from stallwatch._core.errors import Interrupted
from stallwatch._system.log import log
from stallwatch._tracking.tracker import Tracker
from stallwatch._workers.base import Host

MOST_UNSENT = 4 * 1024 * 1024
"""With this many characters waiting, the program's output is not read until they are sent."""


class OutputSender:
    """`hold` is told to stop or resume reading, and `caught_up` of each call that has ended."""

    def __init__(
        self,
        host: Host,
        tracker: Tracker,
        on_output: Callable[[str], object],
        hold: Callable[[bool], None],
        caught_up: Callable[[], None],
    ) -> None:
        self.busy = False
        self._host, self._tracker, self._on_output = host, tracker, on_output
        self._hold, self._caught_up = hold, caught_up
        self._texts: deque[str] = deque()
        self._unsent = 0
        self._task: asyncio.Future[Any] | None = None
        self._holding: ExitStack | None = None
        self._stopping = self._ended_the_run = False

    def send(self, text: str) -> None:
        if self._ended_the_run:
            return
        self._texts.append(text)
        self._unsent += len(text)
        if not self.busy:
            self.busy = self._host.services.post(self._call)
        if self._unsent > MOST_UNSENT and not (self._holding or self._stopping):
            self._holding = ExitStack()
            self._hold(True)
            self._holding.callback(self._hold, False)
            with suppress(Interrupted):  # The silence that follows is not the program's.
                self._holding.enter_context(self._tracker.waiting("on_output"))

    def run_ended(self) -> None:
        """Hold the program back no more, as its answer to an abort is to come."""
        self._stopping = True
        self._release()
        if self._task is not None and self._task is asyncio.current_task():
            # It may go on to await the outcome, which therefore cannot wait for it.
            self._ended_the_run, self.busy, self._task = True, False, None
            self._texts.clear()

    def give_up(self) -> None:
        """The outcome waits no longer, and nothing may reach the chat after it."""
        if self.busy:
            facts = {"run_id": self._host.id, "characters": self._unsent}
            self._host.context.copy().run(log, "warning", "output_dropped", **facts)
        self._texts.clear()
        if self._task is not None:
            self._task.cancel()

    def _release(self) -> None:
        holding, self._holding = self._holding, None
        if holding is not None:
            holding.close()

    def _call(self) -> None:
        host, self._task = self._host, None
        while self._texts and self._task is None:
            text = self._texts.popleft()
            self._unsent -= len(text)
            self._task = host.services.callbacks.call(host.context, self._on_output, text)
        if self._task is not None:
            self._task.add_done_callback(self._call_with_the_rest)
        if not self._texts:
            self._release()
        self.busy = self._task is not None
        self._caught_up()

    def _call_with_the_rest(self, task: object) -> None:
        """What came during a slow call is one text, so that the callback can catch up."""
        if self._texts:
            self._texts = deque(["".join(self._texts)])
        self._call()

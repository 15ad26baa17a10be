"""A program's text, on its way to `Command.on_output`: in order, and one call at a time."""

from collections import deque
from collections.abc import Callable

from stallwatch._workers.base import Host

MOST_UNSENT = 4 * 1024 * 1024
"""With this many characters waiting, the program's output is not read until they are sent."""


class OutputSender:
    def __init__(
        self, host: Host, on_output: Callable[[str], object], caught_up: Callable[[], None]
    ) -> None:
        self.busy = False
        self.unsent = 0
        self._host, self._on_output, self._caught_up = host, on_output, caught_up
        self._texts: deque[str] = deque()

    def send(self, text: str) -> None:
        self._texts.append(text)
        self.unsent += len(text)
        if not self.busy:
            self.busy = self._host.services.post(self._call)

    def give_up(self) -> None:
        """The outcome waits no longer, and no call may follow it."""
        self._texts.clear()

    def _call(self) -> None:
        host, task = self._host, None
        while self._texts and task is None:
            text = self._texts.popleft()
            self.unsent -= len(text)
            task = host.services.callbacks.call(host.context, self._on_output, text)
        if task is not None:
            task.add_done_callback(self._call_with_the_rest)
        self.busy = task is not None
        self._caught_up()

    def _call_with_the_rest(self, task: object) -> None:
        """What came during a slow call is one text, so that the callback can catch up."""
        if self._texts:
            self._texts = deque(["".join(self._texts)])
        self._call()

"""A `Command` whose text goes to a stream's buffer. It is held back by not reading its pipe."""

from contextvars import Context

from stallwatch._workers.base import Host
from stallwatch._workers.buffer import ItemBuffer
from stallwatch._workers.process.command import Command
from stallwatch._workers.process.on_output import MOST_UNSENT
from stallwatch._workers.process.pipes import STDOUT
from stallwatch._workers.process.worker import ProcessWorker


class CommandStreamWorker(ProcessWorker):
    def __init__(self, command: Command, buffer: ItemBuffer) -> None:
        super().__init__(command)
        self._buffer = buffer
        self._overflowed = False

    def start(self, host: Host, context: Context) -> None:
        self._buffer.open(host, self._update_hold)
        super().start(host, context)

    def stop(self) -> None:
        super().stop()
        self._update_hold()

    def text_arrived(self, text: str) -> None:
        super().text_arrived(text)
        # What is in the pipe at the verdict was produced before it, so the stop reads on. Nothing
        # holds the program back then, and a flood is cut off for good so as to leave no gap.
        if self.stopping and self._buffer.text_size > MOST_UNSENT:
            self._overflowed = True
        if text and not self._overflowed and not self.stopped:
            self._buffer.put(text, len(text), self.host.journal.now())
            self._update_hold()

    def _update_hold(self) -> None:
        if readers := self.pipes.readers:
            readers[STDOUT].hold(self._buffer, self._buffer.is_holding and not self.stopping)

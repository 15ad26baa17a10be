"""A `Command` whose output goes to ours.

A slow reader slows the child, as it would with no stallwatch between them: past a backlog, the
child's pipe is not read. The child's silence is then not its own, so it counts as active.

A reader that leaves closes a plain child's pipe too. If the child works on regardless, its failed
writes count as its output, where the system counts them.
"""

import os
import signal
import sys
from asyncio import TimerHandle
from contextlib import suppress
from dataclasses import replace

from stallwatch._cli.console import Console, encode
from stallwatch._cli.text import without_controls
from stallwatch._system import process_table
from stallwatch._workers.process import Command, ProcessWorker, pipes
from stallwatch._workers.process.launch import Launched
from stallwatch._workers.process.worker import STDERR, STDOUT

MOST_BACKLOG = 4 * 1024 * 1024


class Relay(ProcessWorker):
    def __init__(self, command: Command, console: Console) -> None:
        self.is_plain = command.protocol == "plain"
        if not self.is_plain:
            command = replace(command, on_output=self._show_text)
        shares_input = self.is_plain and command.prompt is None and not _in_background()
        super().__init__(command, tap=self._pass_on, inherit_stdin=shares_input)
        self._outlets = {STDOUT: console.out, STDERR: console.err}
        self._pipes: dict[int, tuple[pipes.Reader, int]] = {}
        self._held: set[int] = set()
        self._cut_off = False
        self._writes: int | None = None
        self._timer: TimerHandle | None = None

    def launched(self, process: Launched) -> None:
        super().launched(process)
        ends = {STDOUT: process.popen.stdout, STDERR: process.popen.stderr}
        for (stream, pipe), reader in zip(ends.items(), self._readers, strict=True):
            assert pipe is not None
            self._pipes[stream] = reader, pipe.fileno()
            self._outlets[stream].on_change = self._regulate

    def kill(self) -> None:
        """Cut the graces of a stop short."""
        if sys.platform != "win32" and not self.stopped:
            if self.keeper is not None:
                process_table.send(self.keeper, "SIGUSR2")
            self._signal_group(signal.SIGKILL)

    def suspend(self, number: int) -> None:
        """Ctrl-Z does not reach the child, which would go on unwatched and read the terminal."""
        if sys.platform != "win32":
            self._signal_group(signal.SIGSTOP)
            handler = signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)  # Returns when this process is continued.
            signal.signal(number, handler)
            self._signal_group(signal.SIGCONT)

    def _signal_group(self, number: int) -> None:
        if sys.platform != "win32" and self.agent and not process_table.has_ended(self.agent):
            with suppress(OSError):
                os.killpg(self.agent.pid, number)

    def _pass_on(self, stream: int, data: bytes) -> None:
        if self.is_plain or stream == STDERR:
            self._outlets[stream].write(data)

    def _show_text(self, text: str) -> None:
        outlet = self._outlets[STDOUT]
        outlet.write(encode(without_controls(text) if outlet.is_terminal else text))

    def _regulate(self) -> None:
        for stream, (reader, descriptor) in self._pipes.items():
            outlet = self._outlets[stream]
            if not reader.open:
                self._held.discard(stream)
            elif outlet.error is not None and self.is_plain:
                self._held.discard(stream)
                self._cut_off = True
                reader.close()  # So the child gets its SIGPIPE, and `| head` ends.
            elif stream in self._held and outlet.backlog <= MOST_BACKLOG // 2:
                self._held.remove(stream)
                self._host.loop.add_reader(descriptor, reader.flush, lambda: None)
            elif outlet.backlog > MOST_BACKLOG and stream not in self._held and pipes.SELECTABLE:
                self._held.add(stream)
                self._host.loop.remove_reader(descriptor)
        if (self._held or self._cut_off) and self._timer is None:
            self._vouch()

    def _vouch(self) -> None:
        """Report the activity that our own reader keeps from showing."""
        self._timer = None
        if self._stopping or self.agent is None or not (self._held or self._cut_off):
            return
        tracker, limits = self._host.tracker, self._host.limits
        if self._held:
            tracker.touch("waiting for its output to be read")
        else:
            before, self._writes = self._writes, _count_writes(self.agent.pid)
            if before not in (None, self._writes):
                tracker.touch("writing to a closed output")
        shortest = min(limits.idle_timeout or 4.0, limits.progress_timeout or 4.0, 4.0)
        self._timer = self._host.loop.call_later(shortest / 4, self._vouch)


def _count_writes(pid: int) -> int:
    """The write calls of a process and its descendants, failed or not. macOS keeps no count."""
    import psutil

    count = 0
    with suppress(psutil.Error, OSError):
        root = psutil.Process(pid)
        for process in root, *root.children(recursive=True):
            with suppress(psutil.Error, AttributeError):
                count += process.io_counters().write_count
    return count


def _in_background() -> bool:
    """Job control does not apply to the child, so it would take what is typed for the shell."""
    if sys.platform != "win32":
        with suppress(OSError):
            return os.tcgetpgrp(0) != os.getpgrp()
    return False

"""A `Command` whose output goes to ours.

A slow reader slows the child, as it would with no stallwatch between them: past a backlog, the
child's pipe is not read. The child's silence is then not its own, so it counts as active.

A reader that leaves closes a plain child's pipe too. If the child works on regardless, its failed
writes count as its output, where the system counts them.
"""

import os
import signal
import sys
from contextlib import suppress
from dataclasses import replace

from stallwatch._cli.console import Console, encode
from stallwatch._cli.text import without_controls
from stallwatch._system import process_table
from stallwatch._workers.process.command import Command
from stallwatch._workers.process.pipes import STDERR, STDOUT
from stallwatch._workers.process.worker import ProcessWorker

MOST_BACKLOG = 4 * 1024 * 1024


class Relay:
    def __init__(self, command: Command, console: Console) -> None:
        self.is_plain = command.protocol == "plain"
        if not self.is_plain:
            command = replace(command, on_output=self._show_text)
        shares_input = self.is_plain and command.prompt is None and not _in_background()
        self.worker = ProcessWorker(command, tap=self._pass_on, inherit_stdin=shares_input)
        self._outlets = {STDOUT: console.out, STDERR: console.err}
        console.out.on_change = console.err.on_change = self._regulate
        self._cut_off = self._vouching = False
        self._writes: int | None = None

    def kill(self) -> None:
        """Cut the graces of a stop short."""
        if sys.platform != "win32" and not self.worker.stopped:
            if self.worker.keeper is not None:
                process_table.send(self.worker.keeper, "SIGUSR2")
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
        agent = self.worker.agent
        if sys.platform != "win32" and agent and not process_table.has_ended(agent):
            with suppress(OSError):
                os.killpg(agent.pid, number)

    def _pass_on(self, stream: int, data: bytes) -> None:
        if self.is_plain or stream == STDERR:
            self._outlets[stream].write(data)

    def _show_text(self, text: str) -> None:
        outlet = self._outlets[STDOUT]
        outlet.write(encode(without_controls(text) if outlet.is_terminal else text))

    def _regulate(self) -> None:
        for stream, reader in self.worker.pipes.readers.items():
            outlet = self._outlets[stream]
            if reader.open and outlet.error is not None and self.is_plain:
                self._cut_off = True
                reader.close()  # So the child gets its SIGPIPE, and `| head` ends.
            most = MOST_BACKLOG // 2 if self in reader.holders else MOST_BACKLOG
            reader.hold(self, reader.open and outlet.backlog > most)
        if not self._vouching:
            self._vouch()

    def _vouch(self) -> None:
        """Report the activity that our own reader keeps from showing."""
        worker = self.worker
        held = any(self in reader.holders for reader in worker.pipes.readers.values())
        self._vouching = (held or self._cut_off) and not worker.stopping
        if not self._vouching or worker.agent is None:
            return
        tracker, host = worker.reporter.tracker, worker.host
        if held:
            tracker.touch("waiting for its output to be read")
        else:
            before, self._writes = self._writes, _count_writes(worker.agent.pid)
            if before not in (None, self._writes):
                tracker.touch("writing to a closed output")
        period = min(host.plan.shortest_silence or 4.0, 4.0) / 4
        host.services.clock.call_later(period, self._vouch)


def _count_writes(pid: int) -> int:
    """The write calls of a process and its descendants, failed or not. macOS keeps no count."""
    import psutil

    count = 0
    with suppress(OSError):
        for process in process_table.family_of(pid):
            with suppress(psutil.Error, AttributeError):
                count += process.io_counters().write_count
    return count


def _in_background() -> bool:
    """Job control does not apply to the child, so it would take what is typed for the shell."""
    if sys.platform != "win32":
        with suppress(OSError):
            return os.tcgetpgrp(0) != os.getpgrp()
    return False

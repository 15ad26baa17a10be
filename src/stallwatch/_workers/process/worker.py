"""A `Command` as a worker: its output goes to a parser, and the parser's events to the run."""

import functools
import os
import signal
import subprocess
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Context
from math import inf

from stallwatch._core.lifecycle import Liveness, Reason
from stallwatch._core.limits import CONFIRM_TIME
from stallwatch._core.text import one_line
from stallwatch._formats.protocols import PROTOCOLS
from stallwatch._formats.protocols import base as said
from stallwatch._system.clock import Timer
from stallwatch._system.process_table import Identity
from stallwatch._tracking.tracker import current
from stallwatch._workers.base import Host, ProgramFacts, Worker
from stallwatch._workers.process import pipes
from stallwatch._workers.process.child import Child
from stallwatch._workers.process.command import Command, CommandResult
from stallwatch._workers.process.launch import Launched, Program
from stallwatch._workers.process.on_output import MOST_UNSENT, OutputSender
from stallwatch._workers.process.reporter import Reporter
from stallwatch._workers.process.tail import Tail

MAX_TEXT = 8 * 1024 * 1024
MAX_STDERR = 64 * 1024
STDOUT, STDERR = 1, 2


class ProcessWorker(Worker):
    """Runs a `Command`. If it cannot be started, `error` is the `OSError` with its errno.

    `tap` gets each chunk of output as it is read, undecoded, after `STDOUT` or `STDERR`. With
    `inherit_stdin` the agent reads the gateway's own standard input, and is sent nothing.
    """

    def __init__(
        self,
        command: Command,
        *,
        tap: Callable[[int, bytes], object] | None = None,
        inherit_stdin: bool = False,
    ) -> None:
        super().__init__()
        self.command = command
        self.handshake = PROTOCOLS[command.protocol].handshake
        self.value = CommandResult(agent_session_id=command.resume)
        self.agent_session_id = command.resume
        self.agent: Identity | None = None
        self.keeper: Identity | None = None
        """With `agent`, what `tree.tree_of` needs. Both are set as soon as the agent runs."""
        self._name = one_line(os.path.basename(command.argv[0]))
        self._tap, self._inherit_stdin = tap, inherit_stdin
        self._text, self._stderr = Tail(MAX_TEXT), Tail(MAX_STDERR)
        self._output: OutputSender | None = None
        self._child: Child | None = None
        self._process: Launched | None = None
        self._stdin: pipes.PipeWriter | None = None
        self.readers: dict[int, pipes.PipeReader] = {}
        self._finishing: Timer | None = None
        self._last_lines: Timer | None = None
        self._deadline: Timer | None = None
        self._stop_by = inf
        self._settled = self.stopping = self._aborted = self._awaiting_pipes = False

    def start(self, host: Host, context: Context) -> None:
        self.host, self._clock, command = host, host.services.real_clock, self.command
        self.reporter = Reporter(context.run(current))
        if command.on_output is not None:
            self._output = OutputSender(host, command.on_output, self._output_sent)
        cwd = command.cwd or "."
        with suppress(OSError):  # The gateway's own directory may have been removed.
            cwd = os.path.abspath(cwd)
        self._parser = PROTOCOLS[command.protocol](command.prompt or "", command.resume, cwd)
        env = dict(os.environ if command.env is None else command.env)
        if command.cwd is not None and "PWD" in env and env["PWD"] == os.environ.get("PWD"):
            env["PWD"] = cwd  # opencode believes it, and would work in the gateway's directory.
        stdin = None if self._inherit_stdin else subprocess.PIPE
        program = Program([*command.argv, *self._parser.arguments()], command.cwd, env, stdin)
        self._child = Child(program, host.plan.limits, host.services.loop, self)
        self._child.start()

    def program(self) -> ProgramFacts:
        command, found = self.command, (self.agent_session_id, self.agent, self.keeper)
        return ProgramFacts(command.argv, command.protocol, command.cwd, command.prompt, *found)

    def stack(self) -> str:
        if self.agent is None:
            return f"{self._name} has not started yet"
        lines = [one_line(line) for line in self._stderr.text().splitlines()[-10:]]
        heading = f"{self._name} (pid {self.agent.pid})"
        return "\n".join([f"{heading}, whose standard error ends:", *lines]) if lines else heading

    def stop(self) -> None:
        if self.reporter.tracker.interrupted:  # So whatever it reported as a failure came too late.
            self.error = None
        if self.stopping or self.stopped:
            return
        self.stopping = True
        _cancel(self._finishing)
        _cancel(self._last_lines)
        self._finishing = self._last_lines = None
        if self._output is not None and self.readers:  # The agent's answer to an abort is to come.
            self.readers[STDOUT].hold(self._output, False)
        if self._child is None:
            self._conclude(Liveness.EXITED)
            return
        limits = self.host.plan.limits
        # The threads give their verdict before this, unless a system call has them stuck.
        self._stop_by = self._clock.now() + limits.stop_budget - CONFIRM_TIME / 8
        self._set_deadline(self._stop_by, self.overdue)
        if self._settled:
            self._finish_input()
            self._child.stop(limits.terminate_grace)
        else:
            abort = self._parser.abort()
            self._aborted = bool(abort)
            self._apply(abort)
            self._child.stop(limits.interrupt_grace if abort else 0)

    # What the child's threads report.

    def launch_failed(self, error: Exception) -> None:
        self._fail(Reason.ERROR, error)
        self._conclude(Liveness.EXITED)

    def launched(self, process: Launched) -> None:
        self._process, self.agent, self.keeper = process, process.agent, process.keeper
        loop, popen = self.host.services.loop, process.popen
        if popen.stdin is not None:
            self._stdin = pipes.writer(loop, popen.stdin)
        for stream, pipe in (STDOUT, popen.stdout), (STDERR, popen.stderr):
            if pipe is not None:
                receive = functools.partial(self._receive, stream)
                self.readers[stream] = pipes.reader(loop, pipe, receive)
        if not self.stopping:
            self._apply(self._parser.begin())

    def exited(self) -> None:
        self._flush(self._await_last_lines)

    def overdue(self) -> None:
        if self.liveness is Liveness.LIVE:
            self._conclude(Liveness.UNVERIFIABLE)

    def ended(self, confirmed: bool) -> None:
        self._flush(functools.partial(self._judge_end, confirmed))

    def close(self) -> None:
        for pipe in self._stdin, *self.readers.values():
            if pipe is not None:
                pipe.close()
        if self._child is not None:
            self._child.released.set()
        # These refer back to the worker, whose buffers should not wait for the collector.
        self._child, self.readers = None, {}

    # The agent's output.

    def _receive(self, stream: int, data: bytes) -> None:
        if not data:
            if stream == STDOUT and self._last_lines is not None:
                self._end_last_lines()
            elif self._awaiting_pipes:
                self._judge_end(True)
            return
        if self.liveness is not Liveness.LIVE:
            return
        if self._tap is not None:
            self._tap(stream, data)
        tracker = self.reporter.tracker
        if stream == STDERR:
            self._stderr.add(data)
            if not self.stopping:
                sign = tracker.touch if self._parser.stderr_is_progress else tracker.keepalive
                sign("writing to standard error")
        else:
            if not self.stopping:
                self.reporter.wrote()
            self._apply(self._parser.feed(data))

    def _apply(self, events: Iterable[said.Event]) -> None:
        for event in events:
            _cancel(self._finishing)
            self._finishing = None
            match event:
                case said.Text(text):
                    self.text_arrived(text)
                case said.Send(data, last) if self._stdin is not None:
                    self._stdin.write(data)
                    if last:
                        self._stdin.finish()
                case said.Session(session):
                    self.agent_session_id = session
                case said.Settled(error):
                    self._settle(error)
                case said.Broken(error):
                    self._fail(Reason.ERROR, self._failure(error))
                case said.Finishing() if not self.stopping:
                    self._finishing = self._after_a_moment(self._settle_if_silent)
            if not self.stopping:
                self.reporter.report(event)

    def text_arrived(self, text: str) -> None:
        self._text.add(text.encode())
        if self._output is not None:
            self._output.send(text)
            if self._output.unsent > MOST_UNSENT and not self.stopping:
                self.readers[STDOUT].hold(self._output, True)

    def _output_sent(self) -> None:
        if self.readers and self._output is not None and not self._output.unsent:
            self.readers[STDOUT].hold(self._output, False)
        if self.liveness is not Liveness.LIVE and not (self._output and self._output.busy):
            self._end_stop()

    def _after_a_moment(self, callback: Callable[[], None]) -> Timer:
        """Long enough for a line that is on its way, and well short of any verdict on silence."""
        limits = self.host.plan.limits
        grace = max(limits.terminate_grace, CONFIRM_TIME)
        silences = (grace, limits.idle_timeout, limits.progress_timeout)
        moment = min(seconds for seconds in silences if seconds is not None) / 4
        return self._clock.call_later(moment, callback)

    def _settle_if_silent(self) -> None:
        # After it has been blocked, uvloop runs its timers before it reads what has arrived.
        timer = self._finishing
        self._flush(lambda: self._settle(None) if self._finishing is timer else None)

    def _finish_input(self) -> None:
        if self._stdin is not None:
            self._stdin.finish()

    def _flush(self, then: Callable[[], None]) -> None:
        stdout, stderr = self.readers.values()
        stderr.flush(lambda: stdout.flush(then))

    # The end.

    def _settle(self, error: str | None) -> None:
        if self._settled:
            return
        self._settled = True
        if self.stopping:
            self._finish_input()
            if self._aborted and self._child is not None:
                self._child.allow_exit()
        elif error is None:
            self.host.finished(None)
        else:
            self._fail(Reason.ERROR, self._failure(error))

    def _failure(self, why: str) -> Exception:
        return RuntimeError(f"{self._name} failed: {one_line(why, 1000)}")

    def _fail(self, reason: Reason, error: Exception) -> None:
        if not self.stopping and self.error is None:
            self.error = error
            self.host.finished(reason)

    def _exit_code(self) -> int | None:
        return None if self._process is None else self._process.exit_code

    def _await_last_lines(self) -> None:
        """The line that settles may still be in a filter, such as a wrapper script's `tee`."""
        undecided = not (self._settled or self.stopping or self._finishing)
        by_lines = isinstance(self._parser, said.JsonLines)
        if undecided and by_lines and self._exit_code() == 0 and self.readers[STDOUT].open:
            self._last_lines = self._after_a_moment(self._end_last_lines)
        else:
            self._judge_exit()

    def _end_last_lines(self) -> None:
        _cancel(self._last_lines)
        self._last_lines = None
        self._flush(self._judge_exit)

    def _judge_exit(self) -> None:
        if self.liveness is not Liveness.LIVE:
            return
        code = self._exit_code()
        self._apply(self._parser.end(code))
        if not self._settled:
            self._settled = True
            last_words = one_line(self._stderr.text().rstrip().rpartition("\n")[2])
            what = f"{self._name} {_describe(code)} before finishing its work"
            error = ChildProcessError(f"{what}: {last_words}" if last_words else what)
            self._fail(Reason.EXITED, error)

    def _judge_end(self, confirmed: bool) -> None:
        # With no keeper, a pipe that is still held gives away a descendant that was not traced.
        self._awaiting_pipes = self.keeper is None and any(
            pipe.open for pipe in self.readers.values()
        )
        if self._awaiting_pipes:
            self.overdue()
        else:
            self.close()
            self._conclude(Liveness.EXITED if confirmed else Liveness.UNVERIFIABLE)

    def _conclude(self, liveness: Liveness) -> None:
        before, self.liveness = self.liveness, liveness
        if before is not Liveness.LIVE:
            if liveness is not before:
                self.host.changed()
            return
        self.value = CommandResult(
            self._text.text(), self._exit_code(), self.agent_session_id, self._stderr.text()
        )
        self._text = Tail(MAX_TEXT)
        if self._output is not None and self._output.busy:
            patience = max(self.host.plan.limits.interrupt_grace, CONFIRM_TIME)
            self._set_deadline(min(self._clock.now() + patience, self._stop_by), self._end_stop)
        else:
            self._end_stop()

    def _set_deadline(self, when: float, callback: Callable[[], None]) -> None:
        _cancel(self._deadline)
        self._deadline = self._clock.call_at(when, callback)

    def _end_stop(self) -> None:
        _cancel(self._deadline)
        if self._output is not None:
            self._output.give_up()
        self._output, self.stopped = None, True
        self.host.changed()


def _cancel(timer: Timer | None) -> None:
    if timer is not None:
        timer.cancel()


def _describe(exit_code: int | None) -> str:
    if exit_code is None:
        return "ended with an unknown status"
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    try:
        return f"was ended by {signal.Signals(-exit_code).name}"
    except ValueError:
        return f"was ended by signal {-exit_code}"

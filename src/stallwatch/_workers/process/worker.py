"""A `Command` as a worker: its output goes to a parser, and the parser's events to the run."""

import os
import subprocess
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Context
from itertools import pairwise
from math import inf

from stallwatch._core.lifecycle import Liveness, Reason
from stallwatch._core.limits import CONFIRM_TIME
from stallwatch._formats.protocols import PROTOCOLS
from stallwatch._formats.protocols import events as said
from stallwatch._formats.protocols.base import JsonLines
from stallwatch._formats.protocols.plain import PlainOnTerminal
from stallwatch._hooks.programs import Reporter
from stallwatch._system.clock import Timer
from stallwatch._tracking.tracker import current
from stallwatch._workers.base import Host, ProgramFacts
from stallwatch._workers.process.child import Child
from stallwatch._workers.process.child_worker import ChildWorker
from stallwatch._workers.process.command import Command, CommandResult
from stallwatch._workers.process.launch import Launched, Program
from stallwatch._workers.process.on_output import OutputSender
from stallwatch._workers.process.pipes import STDERR, STDOUT
from stallwatch._workers.process.transcript import Transcript
from stallwatch._workers.process.watch import probes_for


class ProcessWorker(ChildWorker):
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
        self._tap, self._inherit_stdin = tap, inherit_stdin
        self._transcript = Transcript(command.argv[0])
        self._output: OutputSender | None = None
        self._finishing: Timer | None = None
        self._last_lines: Timer | None = None
        self._deadline: Timer | None = None
        self._stop_by = inf
        self._unread_seen = 0
        self._settled = self.stopping = self._aborted = False

    def start(self, host: Host, context: Context) -> None:
        self.host, self._clock, command = host, host.services.real_clock, self.command
        self.reporter = Reporter(context.run(current))
        if command.on_output is not None:
            self._output = OutputSender(
                host, self.reporter.tracker, command.on_output, self._hold_output, self._output_sent
            )
        cwd = command.cwd or "."
        with suppress(OSError):  # The gateway's own directory may have been removed.
            cwd = os.path.abspath(cwd)
        host.journal.add_probes(probes_for(command.watch, cwd, host.services))
        parser = PlainOnTerminal if command.terminal else PROTOCOLS[command.protocol]
        self._parser = parser(command.prompt or "", command.resume, cwd)
        env = dict(os.environ if command.env is None else command.env)
        if command.cwd is not None and "PWD" in env and env["PWD"] == os.environ.get("PWD"):
            env["PWD"] = cwd  # opencode believes it, and would work in the gateway's directory.
        env.update(self._parser.environment)
        # An option names the argument after it, as a variable names its value.
        self._transcript = Transcript(command.argv[0], dict(pairwise(command.argv)) | env)
        stdin = None if self._inherit_stdin else subprocess.PIPE
        program = Program([*command.argv, *self._parser.arguments()], command.cwd, env, stdin)
        program = program._replace(terminal=command.terminal)
        self._child = Child(program, host.plan.limits, host.services.loop, self)
        self._child.start()

    def program(self) -> ProgramFacts:
        command, found = self.command, (self.agent_session_id, self.agent, self.keeper)
        return ProgramFacts(
            command.argv,
            command.protocol,
            command.cwd,
            command.prompt,
            *found,
            command.terminal,
            command.watch,
        )

    def stack(self) -> str:
        return self._transcript.whereabouts(self.agent)

    def is_heard_without_loop(self) -> bool:
        unread, child = self.pipes.unread(), self._child
        if unread is None or child is None or child.exited or self._settled or self._finishing:
            return False
        if unread and isinstance(self._parser, JsonLines):  # It may be waiting for our answer.
            return False
        if unread and self.command.terminal:  # It holds so little that the agent may be blocked.
            return False
        if unread > self._unread_seen:
            self._unread_seen = unread
            self.reporter.tracker.touch("writing output")
        return True

    def stop_without_loop(self) -> None:
        if (child := self._child) is not None:
            child.stop(0)  # A protocol's abort needs the loop.

    def stop(self) -> None:
        if self.reporter.tracker.interrupted:  # So whatever it reported as a failure came too late.
            self.error = None
        if self.stopping or self.stopped:
            return
        self.stopping = True
        _cancel(self._finishing)
        _cancel(self._last_lines)
        self._finishing = self._last_lines = None
        if self._output is not None:
            self._output.run_ended()
        if self._child is None:
            self.conclude(Liveness.EXITED)
            return
        limits = self.host.plan.limits
        # The threads give their verdict before this, unless a system call has them stuck.
        self._stop_by = self._clock.now() + limits.stop_budget - CONFIRM_TIME / 8
        self._set_deadline(self._stop_by, self.overdue)
        if self._settled:
            self.pipes.finish_input()
            self._child.stop(limits.terminate_grace)
        else:
            abort = self._parser.abort()
            self._aborted = bool(abort)
            self._apply(abort)
            self._child.stop(limits.interrupt_grace if abort else 0)

    # What the child's threads report.

    def launch_failed(self, error: Exception) -> None:
        self._fail(Reason.ERROR, error)
        self.conclude(Liveness.EXITED)

    def launched(self, process: Launched) -> None:
        self._process, self.agent, self.keeper = process, process.agent, process.keeper
        self.pipes.attach(self.host.services.loop, process.popen, self._receive)
        if not self.stopping:
            self._apply(self._parser.begin())

    def exited(self) -> None:
        self.pipes.flush(self._await_last_lines)

    # The agent's output.

    def _receive(self, stream: int, data: bytes) -> None:
        self._unread_seen = 0
        if not data:
            if stream == STDOUT and self._last_lines is not None:
                self._end_last_lines()
            else:
                self.pipe_closed()
            return
        if self.liveness is not Liveness.LIVE:
            return
        if self._tap is not None:
            self._tap(stream, data)
        tracker = self.reporter.tracker
        if stream == STDERR:
            self._transcript.stderr.add(data)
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
                case said.Send(data, last):
                    self.pipes.write(data)
                    if last:
                        self.pipes.finish_input()
                case said.Session(session):
                    self.agent_session_id = session
                case said.Settled(error):
                    self._settle(error)
                case said.Broken(error):
                    self._fail(Reason.ERROR, self._transcript.failure(error))
                case said.Finishing() if not self.stopping:
                    self._finishing = self._after_a_moment(self._settle_if_silent)
            if not self.stopping:
                self.reporter.report(self._transcript.without_secrets(event))

    def text_arrived(self, text: str) -> None:
        self._transcript.answer.add(text.encode())
        if self._output is not None:
            self._output.send(text)

    def _hold_output(self, held: bool) -> None:
        if self.pipes.readers:
            self.pipes.readers[STDOUT].hold(self, held)

    def _output_sent(self) -> None:
        if self.liveness is not Liveness.LIVE and self._output and not self._output.busy:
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
        self.pipes.flush(lambda: self._settle(None) if self._finishing is timer else None)

    # The end.

    def _settle(self, error: str | None) -> None:
        if self._settled:
            return
        self._settled = True
        if self.stopping:
            self.pipes.finish_input()
            if self._aborted and self._child is not None:
                self._child.allow_exit()
        elif error is None:
            self.host.finished(None)
        else:
            self._fail(Reason.ERROR, self._transcript.failure(error))

    def _fail(self, reason: Reason, error: Exception) -> None:
        if not self.stopping and self.error is None:
            self.error = error
            self.host.finished(reason)

    def _exit_code(self) -> int | None:
        return None if self._process is None else self._process.exit_code

    def _await_last_lines(self) -> None:
        """The line that settles may still be in a filter, such as a wrapper script's `tee`."""
        undecided = not (self._settled or self.stopping or self._finishing)
        by_lines = isinstance(self._parser, JsonLines)
        if undecided and by_lines and self._exit_code() == 0 and self.pipes.readers[STDOUT].open:
            self._last_lines = self._after_a_moment(self._end_last_lines)
        else:
            self._judge_exit()

    def _end_last_lines(self) -> None:
        _cancel(self._last_lines)
        self._last_lines = None
        self.pipes.flush(self._judge_exit)

    def _judge_exit(self) -> None:
        if self.liveness is not Liveness.LIVE:
            return
        code = self._exit_code()
        self._apply(self._parser.end(code))
        if not self._settled:
            self._settled = True
            self._fail(Reason.EXITED, self._transcript.early_exit(code))

    def conclude(self, liveness: Liveness) -> None:
        before, self.liveness = self.liveness, liveness
        if before is not Liveness.LIVE:
            if liveness is not before:
                self.host.changed()
            return
        answer, stderr = self._transcript.take_answer(), self._transcript.stderr.text()
        self.value = CommandResult(answer, self._exit_code(), self.agent_session_id, stderr)
        if self._output is not None and self._output.busy:
            grace = max(self.host.plan.limits.interrupt_grace, CONFIRM_TIME)
            patience = grace if self.reporter.tracker.interrupted else inf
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

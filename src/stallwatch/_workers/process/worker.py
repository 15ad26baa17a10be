"""A `Command` as a worker: its output goes to a parser, and the parser's events to the run."""

import functools
import os
import signal
import subprocess
from asyncio import TimerHandle
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from contextvars import Context

from stallwatch._core.errors import Interrupted
from stallwatch._core.lifecycle import Liveness, Reason
from stallwatch._core.limits import CONFIRM_TIME
from stallwatch._core.text import one_line
from stallwatch._formats.protocols import PROTOCOLS
from stallwatch._formats.protocols import base as said
from stallwatch._system.process_table import Identity
from stallwatch._workers.base import Host, Worker
from stallwatch._workers.process import pipes
from stallwatch._workers.process.child import Child
from stallwatch._workers.process.command import Command, CommandResult
from stallwatch._workers.process.launch import Launched, Program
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
        self._spans: dict[str | None, AbstractContextManager[object]] = {}
        self._doing = ""
        self._child: Child | None = None
        self._process: Launched | None = None
        self._stdin: pipes.Writer | None = None
        self._readers: list[pipes.Reader] = []
        self._finishing: TimerHandle | None = None
        self._last_lines: TimerHandle | None = None
        self._deadline: TimerHandle | None = None
        self._settled = self._stopping = self._aborted = self._awaiting_pipes = False

    def start(self, host: Host, context: Context) -> None:
        self._host = host
        command = self.command
        cwd = command.cwd or "."
        with suppress(OSError):  # The gateway's own directory may have been removed.
            cwd = os.path.abspath(cwd)
        self._parser = PROTOCOLS[command.protocol](command.prompt or "", command.resume, cwd)
        env = dict(os.environ if command.env is None else command.env)
        if command.cwd is not None and "PWD" in env and env["PWD"] == os.environ.get("PWD"):
            env["PWD"] = cwd  # opencode believes it, and would work in the gateway's directory.
        stdin = None if self._inherit_stdin else subprocess.PIPE
        program = Program([*command.argv, *self._parser.arguments()], command.cwd, env, stdin)
        self._child = Child(program, host.limits, host.loop, self)
        self._child.start()
        host.expect_thread(lambda: self.agent is not None or self._stopping)

    def stack(self) -> str:
        if self.agent is None:
            return f"{self._name} has not started yet"
        lines = [one_line(line) for line in self._stderr.text().splitlines()[-10:]]
        heading = f"{self._name} (pid {self.agent.pid})"
        return "\n".join([f"{heading}, whose standard error ends:", *lines]) if lines else heading

    def stop(self) -> None:
        if self._stopping or self.stopped:
            return
        self._stopping = True
        self._cancel_finishing()
        self._cancel_last_lines()
        if self._child is None:
            self._conclude(Liveness.EXITED)
            return
        limits = self._host.limits
        # The threads give their verdict before this, unless a system call has them stuck.
        self._deadline = self._host.loop.call_later(
            limits.stop_budget - CONFIRM_TIME / 8, self.overdue
        )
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
        loop, popen = self._host.loop, process.popen
        if popen.stdin is not None:
            self._stdin = pipes.writer(loop, popen.stdin)
        for stream, pipe in (STDOUT, popen.stdout), (STDERR, popen.stderr):
            if pipe is not None:
                receive = functools.partial(self._receive, stream)
                self._readers.append(pipes.reader(loop, pipe, receive))
        if not self._stopping:
            self._apply(self._parser.begin())

    def exited(self) -> None:
        self._flush(self._await_last_lines)

    def overdue(self) -> None:
        if not self.stopped:
            self._conclude(Liveness.UNVERIFIABLE)

    def ended(self, confirmed: bool) -> None:
        self._flush(functools.partial(self._judge_end, confirmed))

    def close(self) -> None:
        for pipe in self._stdin, *self._readers:
            if pipe is not None:
                pipe.close()
        if self._child is not None:
            self._child.released.set()
        # These refer back to the worker, whose buffers should not wait for the collector.
        self._child, self._readers = None, []

    # The agent's output.

    def _receive(self, stream: int, data: bytes) -> None:
        if not data:
            if stream == STDOUT and self._last_lines is not None:
                self._end_last_lines()
            elif self._awaiting_pipes:
                self._judge_end(True)
            return
        if self.stopped:
            return
        if self._tap is not None:
            self._tap(stream, data)
        tracker = self._host.tracker
        if stream == STDERR:
            self._stderr.add(data)
            if not self._stopping:
                sign = tracker.touch if self._parser.stderr_is_progress else tracker.keepalive
                sign("writing to standard error")
        else:
            if not self._stopping:
                tracker.keepalive(self._doing)
            self._apply(self._parser.feed(data))

    def _apply(self, events: Iterable[said.Event]) -> None:
        for event in events:
            self._cancel_finishing()
            match event:
                case said.Text(text):
                    self._text.add(text.encode())
                    if self.command.on_output is not None:
                        self._host.call_out(self.command.on_output, text)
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
            if not self._stopping:
                with suppress(Interrupted):
                    self._track(event)

    def _track(self, event: said.Event) -> None:
        tracker = self._host.tracker
        match event:
            case said.Text():
                self._doing = "writing output"
                tracker.touch(self._doing)
            case said.Progress(description):
                self._doing = description
                tracker.touch(description)
            case said.Alive(description):
                self._doing = description
                tracker.keepalive(description)
            case said.Ready():
                tracker.ready()
            case said.Opened(key, name):
                span = tracker.api_call() if key is None else tracker.tool(name)
                span.__enter__()
                self._spans[key], self._doing = span, ""  # The tracker names an open span.
            case said.Closed(key, failed) if key in self._spans:
                error = RuntimeError("the call failed") if failed else None
                self._spans.pop(key).__exit__(type(error) if error else None, error, None)
            case said.Finishing():
                self._finishing = self._after_a_moment(self._settle_if_silent)

    def _after_a_moment(self, callback: Callable[[], None]) -> TimerHandle:
        """Long enough for a line that is on its way, and well short of any verdict on silence."""
        limits = self._host.limits
        grace = max(limits.terminate_grace, CONFIRM_TIME)
        silences = (grace, limits.idle_timeout, limits.progress_timeout)
        moment = min(seconds for seconds in silences if seconds is not None) / 4
        return self._host.loop.call_later(moment, callback)

    def _settle_if_silent(self) -> None:
        # After it has been blocked, uvloop runs its timers before it reads what has arrived.
        timer = self._finishing
        self._flush(lambda: self._settle(None) if self._finishing is timer else None)

    def _cancel_finishing(self) -> None:
        if self._finishing is not None:
            self._finishing.cancel()
            self._finishing = None

    def _finish_input(self) -> None:
        if self._stdin is not None:
            self._stdin.finish()

    def _flush(self, then: Callable[[], None]) -> None:
        stdout, stderr = self._readers
        stderr.flush(lambda: stdout.flush(then))

    # The end.

    def _settle(self, error: str | None) -> None:
        if self._settled:
            return
        self._settled = True
        if self._stopping:
            self._finish_input()
            if self._aborted and self._child is not None:
                self._child.allow_exit()
        elif error is None:
            self._host.settle(None)
        else:
            self._fail(Reason.ERROR, self._failure(error))

    def _failure(self, why: str) -> Exception:
        return RuntimeError(f"{self._name} failed: {one_line(why, 1000)}")

    def _fail(self, reason: Reason, error: Exception) -> None:
        if not self._stopping:
            self.error = error
            if not self._host.settle(reason):
                self.error = None

    def _exit_code(self) -> int | None:
        return None if self._process is None else self._process.exit_code

    def _await_last_lines(self) -> None:
        """The line that settles may still be in a filter, such as a wrapper script's `tee`."""
        undecided = not (self._settled or self._stopping or self._finishing)
        by_lines = isinstance(self._parser, said.JsonLines)
        if undecided and by_lines and self._exit_code() == 0 and self._readers[0].open:
            self._last_lines = self._after_a_moment(self._end_last_lines)
        else:
            self._judge_exit()

    def _end_last_lines(self) -> None:
        self._cancel_last_lines()
        self._flush(self._judge_exit)

    def _cancel_last_lines(self) -> None:
        if self._last_lines is not None:
            self._last_lines.cancel()
            self._last_lines = None

    def _judge_exit(self) -> None:
        if self.stopped:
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
        self._awaiting_pipes = self.keeper is None and any(pipe.open for pipe in self._readers)
        if self._awaiting_pipes:
            self.overdue()
        else:
            self.close()
            self._conclude(Liveness.EXITED if confirmed else Liveness.UNVERIFIABLE)

    def _conclude(self, liveness: Liveness) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        if not self.stopped:
            self.value = CommandResult(
                self._text.text(), self._exit_code(), self.agent_session_id, self._stderr.text()
            )
            self._text = Tail(MAX_TEXT)
        elif liveness is self.liveness:
            return
        self.stopped, self.liveness = True, liveness
        self._host.changed()


def _describe(exit_code: int | None) -> str:
    if exit_code is None:
        return "ended with an unknown status"
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    try:
        return f"was ended by {signal.Signals(-exit_code).name}"
    except ValueError:
        return f"was ended by signal {-exit_code}"

"""An `Isolated` function as a worker: a child under a keeper, and stopped as a command is."""

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from contextvars import Context
from functools import partial
from math import inf
from typing import Any

from stallwatch._core.activity import Clues
from stallwatch._core.lifecycle import Liveness, Reason
from stallwatch._core.limits import CONFIRM_TIME
from stallwatch._core.text import indented
from stallwatch._system import process_table
from stallwatch._system.clock import Timer
from stallwatch._system.threads import post, start_thread
from stallwatch._tracking.sources import Probe
from stallwatch._workers.base import Host, ProgramFacts
from stallwatch._workers.isolated.dumps import dumped_stack, without_dumps
from stallwatch._workers.isolated.function import PREPARATIONS, PROTOCOL, Isolated, name_of
from stallwatch._workers.isolated.question import Question
from stallwatch._workers.isolated.replay import Replay
from stallwatch._workers.isolated.sender import Sender
from stallwatch._workers.isolated.wire import Decoder, Message, Setup
from stallwatch._workers.process.child import Child
from stallwatch._workers.process.child_worker import ChildWorker
from stallwatch._workers.process.launch import Launched, Program, interpreter
from stallwatch._workers.process.pipes import STDERR
from stallwatch._workers.process.transcript import MAX_STDERR, Tail, Transcript

_START = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from stallwatch._workers.isolated.main import main; main()"
)
_LONGEST_PERIOD = 0.05


class RemoteTraceback(Exception):
    """The `__cause__` of an isolated function's exception: its traceback there, as text."""


class IsolatedWorker(ChildWorker):
    def __init__(self, agent: Isolated[Any], args: tuple[Any, ...]) -> None:
        super().__init__()
        self._function, self._args, self._name = agent.function, args, name_of(agent.function)
        self._outputs: list[int] = []
        self._decoder, self._stderr = Decoder(), Tail(MAX_STDERR)
        self._pieces: deque[bytes] = deque()
        self._stack = ""
        self._cut_number: int | None = None
        """Which cut the function's error came of, if any."""
        self._moved_at = -inf
        self._deadline: Timer | None = None
        self.began = self.stopping = self._returned = self._unpacking = self._told = False

    def start(self, host: Host, context: Context) -> None:
        self.host, self._journal, loop = host, host.journal, host.services.loop
        self._journal.carry_by(self)
        self._journal.hold_back()
        self._sender = Sender(loop, self._moved, partial(self._fail, Reason.ERROR))
        self._replay = Replay(self._journal, self._sender.order)
        self._question = Question(partial(self._sender.order, "look"))
        probe = Probe(self._question.search, "the isolated function", self._can_answer)
        self._journal.add_probes((probe,))
        try:
            self._copy_outputs()
            start_thread("orders", self._sender.serve, self._setup(), self._job())
            self._child = Child(self._program(), host.plan.limits, loop, self)
        except Exception as error:
            post(loop, self.launch_failed, error)
        else:
            self._child.start()

    def _copy_outputs(self) -> None:
        """The child prints straight to the gateway's outputs, so no print waits for the loop."""
        for stream in () if sys.platform == "win32" else (sys.__stdout__, sys.__stderr__):
            if stream is None or stream.closed:
                self._outputs.append(os.open(os.devnull, os.O_WRONLY))
            else:
                self._outputs.append(os.dup(stream.fileno()))

    def _setup(self) -> Setup:
        host, argv = self.host, [*map(str, sys.argv)]
        limit = host.plan.shortest_silence or inf
        period = min(limit / 20, _LONGEST_PERIOD)
        limits = pickle.dumps((host.plan.scope_limits, host.services.slow_models))
        outputs, grace = tuple(self._outputs), host.plan.limits.terminate_grace
        return Setup(self._name, host.id, argv, outputs, period, limits, grace, len(self._args))

    def _job(self) -> Iterator[tuple[object, str]]:
        yield list(PREPARATIONS), "the gateway's set-up"
        yield self._function, f"the function {self._name}"
        for number, value in enumerate(self._args, start=1):
            yield value, f"argument {number} of {self._name} ({type(value).__name__})"

    def _program(self) -> Program:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        path = [entry for entry in sys.path if isinstance(entry, str)]
        # Unbuffered, so that what it has printed outlives SIGKILL.
        argv = [interpreter(), *flags, "-u", "-c", _START, *path]
        passed = tuple(self._outputs)
        return Program(argv, None, dict(os.environ), subprocess.PIPE, descriptors=passed)

    def _moved(self) -> None:
        """From any thread. Starting and carrying values are our work, and not its silence."""
        self._moved_at = self._journal.now()

    def excused_until(self) -> tuple[float, float]:
        return self._moved_at, self._moved_at

    def unread_since(self) -> None:
        """Its value is not streamed."""

    def program(self) -> ProgramFacts:
        # A reaper knows a run that has a process by its argv, so this has one, if only to be read.
        return ProgramFacts((self._name,), PROTOCOL, None, None, None, self.agent, self.keeper)

    def stack(self) -> str:
        if self.agent is None:
            return f"{self._name} has not started yet"
        # A stop gets a stack of its own from the child. A verdict that is withheld does not.
        asked = self._question.fresh_stack() if self.host.plan.limits.observe_only else ""
        return f"{self._name} (pid {self.agent.pid})\n{asked}".rstrip()

    def add_clues(self, clues: Clues) -> Clues:
        return self._question.add_clues(clues)

    def _can_answer(self) -> bool:
        """An answer is read by the loop, so none is waited for while that is blocked."""
        return self.began and not self._returned and self.host.services.on_loop()

    def is_heard_without_loop(self) -> bool:
        # A report that has not been read may be a span that allows the silence.
        child, is_running = self._child, self.began and not self._returned
        if not is_running or child is None or child.exited or self.pipes.unread() != 0:
            return False
        # The run's verdict waits for the limits of its steps, and those wait for the loop.
        with self._journal.lock:
            return not self._journal.read(is_ready=True).steps

    def stop_without_loop(self) -> None:
        child, limits = self._child, self.host.plan.limits
        if child is None or self._told:
            return
        self._told = True
        if not self._journal.is_interrupted:
            child.stop(limits.terminate_grace if self._returned else 0)
            return
        if self.began and self.agent is not None:
            with suppress(OSError):
                process_table.send(self.agent, "SIGURG")  # For faulthandler.
        self._sender.order("interrupt", self._replay.reason)
        child.stop(limits.interrupt_grace if self.began else 0)

    def stop(self) -> None:
        if self.stopping or self.stopped:
            return
        self.stopping = True
        # The threads give their verdict before this, unless a system call has them stuck.
        patience = self.host.plan.limits.stop_budget - CONFIRM_TIME / 8
        self._deadline = self.host.services.real_clock.call_later(patience, self._give_up)
        self.stop_without_loop()

    # What the child's threads report.

    def launch_failed(self, error: Exception) -> None:
        self.close()
        self._fail(Reason.ERROR, error)
        self.conclude(Liveness.EXITED)

    def launched(self, process: Launched) -> None:
        self._process, self.agent, self.keeper = process, process.agent, process.keeper
        self._close_outputs()
        stdin, process.popen.stdin = process.popen.stdin, None
        assert stdin is not None
        self._sender.attach(stdin)
        self.pipes.attach(self.host.services.loop, process.popen, self._receive)

    def exited(self) -> None:
        self.pipes.flush(self._judge_exit)

    def close(self) -> None:
        self._close_outputs()
        self._sender.close()
        super().close()

    def _close_outputs(self) -> None:
        while self._outputs:
            os.close(self._outputs.pop())

    # What the child writes.

    def _receive(self, stream: int, data: bytes) -> None:
        if not data:
            self.pipe_closed()
        elif stream == STDERR:
            self._stderr.add(data)
        elif not self.stopped:
            for message in self._decoder.feed(data):
                self._apply(message)

    def _apply(self, message: Message) -> None:
        match message:
            case ("began",):
                self.began = True
                self._journal.let_go()
                self._moved()
            case ("stack", stack):
                self._stack = stack
            case ("answer", *answer):
                self._question.answer(*answer)
            case ("result",):  # It begins again, with an error, if it could not be pickled.
                self._journal.hold_back()
                self._pieces.clear()
                self._moved()
            case ("piece", piece):
                self._pieces.append(piece)
                self._moved()
            case ("done", what, trace, cut_number):
                self._returned = self._unpacking = True
                self._cut_number = cut_number
                if self.stopping and self._child is not None:
                    self._child.allow_exit()
                try:
                    start_thread("result", self._unpack, what, trace)
                except RuntimeError as error:
                    self._unpacked(None, error)
            case (kind, *facts):
                getattr(self._replay, kind)(*facts)

    def _unpack(self, what: str, trace: str | None) -> None:
        from stallwatch._workers.isolated.parcels import Unpacker  # It loads cloudpickle.

        def pieces() -> Iterator[bytes]:
            while self._pieces:
                self._moved()
                yield self._pieces.popleft()

        try:
            value = Unpacker(pieces()).unpack(what)
            value, error = (value, None) if trace is None else (None, value)
        except Exception as failure:
            value, error = None, failure
        if trace is not None:
            cause = RemoteTraceback(f"in the process of {self._name}:\n{indented(trace.rstrip())}")
            BaseException.__setattr__(error, "__cause__", cause)  # It may be a frozen dataclass.
        post(self.host.services.loop, self._unpacked, value, error)

    # The end.

    def _unpacked(self, value: object, error: BaseException | None) -> None:
        if not self._unpacking:
            return
        self._unpacking = False
        self.value, self.error = value, error
        if self._cut_number is not None:
            self._replay.came_of_cut(error, self._cut_number)
        if not self.stopping:
            self.host.finished(None if error is None else Reason.ERROR)
        elif self.liveness is not Liveness.LIVE:
            self._end_stop()

    def _fail(self, reason: Reason, error: Exception) -> None:
        if not self.stopping and self.error is None and not self._journal.is_interrupted:
            self.error = error
            self.host.finished(reason)

    def _judge_exit(self) -> None:
        if self._returned or self._process is None:
            return
        transcript, stderr = Transcript(self._name), self._stderr.text()
        transcript.stderr.add(without_dumps(stderr).encode())
        error = transcript.early_exit(self._process.exit_code)
        if stack := dumped_stack(stderr):
            error.add_note(f"It was at:\n{stack}")
        self._fail(Reason.EXITED, error)

    def conclude(self, liveness: Liveness) -> None:
        self.liveness = liveness
        if not self._unpacking:
            self._end_stop()

    def _give_up(self) -> None:
        self._unpacking = False
        self.conclude(Liveness.UNVERIFIABLE if self.liveness is Liveness.LIVE else self.liveness)

    def _end_stop(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        if self._journal.is_interrupted and (
            stack := self._stack or dumped_stack(self._stderr.text())
        ):
            self.later_stack = f"\n{stack}"
        self._pieces.clear()
        self._function, self._args = None, ()
        self.stopped = True
        self.host.changed()

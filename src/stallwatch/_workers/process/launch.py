"""Starting an agent: under a keeper where that works, else as a direct child. It all blocks."""

import atexit
import contextlib
import functools
import marshal
import math
import os
import signal
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stallwatch._system import keeper, process_table
from stallwatch._system.log import log
from stallwatch._system.process_table import Identity
from stallwatch._workers.process.executable import batch_line, with_shell
from stallwatch._workers.process.terminal import open_terminal
from stallwatch._workers.process.tree import KeptTree, TracedTree, Tree, wait_until

USE_KEEPER = sys.platform == "linux"
_REPORTS_SIZE = 256
"""More bytes than a keeper reports in its whole life."""


class Program(NamedTuple):
    argv: Sequence[str]
    cwd: str | None
    env: Mapping[str, str]
    stdin: int | None
    """`subprocess.PIPE`, or None for the gateway's own."""
    terminal: bool = False
    """Whether both its outputs go to one pseudo-terminal, which is then `popen.stdout`."""
    descriptors: tuple[int, ...] = ()
    """More of the gateway's, which it gets under the same numbers. Not on Windows."""


class Launched(ABC):
    """A running agent. `popen` has its pipes, though it may be the keeper's process."""

    popen: "subprocess.Popen[bytes]"
    agent: Identity
    tree: Tree
    keeper: Identity | None = None
    exit_code: int | None = None

    @abstractmethod
    def wait_exit(self) -> None:
        """Wait for the agent itself to exit."""

    @abstractmethod
    def release(self) -> None:
        """Call when the tree is empty and `wait_exit` has returned."""


def launch(program: Program) -> Launched:
    """Raises OSError, with the errno and the path, if the program cannot be started."""
    if sys.platform != "win32":
        program = program._replace(argv=with_shell(program.argv, program.cwd, program.env))
    if USE_KEEPER:
        try:
            return _Kept(program)
        except _NoKeeper as why:
            _warn_once(str(why))
    return _Direct(program)


def _spawn(argv: Sequence[str], program: Program, **options: Any) -> "subprocess.Popen[bytes]":
    """Start the program or its keeper, with the program's standard streams."""
    options |= {"stdin": program.stdin, "bufsize": 0, "start_new_session": True}
    if not program.terminal:
        return subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
    with open_terminal() as (ours, theirs):
        popen = subprocess.Popen(argv, stdout=theirs, stderr=theirs, **options)
    popen.stdout = ours
    return popen


def close_pipes(popen: "subprocess.Popen[bytes]") -> None:
    for pipe in popen.stdin, popen.stdout, popen.stderr:
        if pipe is not None:
            pipe.close()


class _NoKeeper(Exception):
    """The keeper cannot run here. The agent has not been started."""


@functools.cache
def _warn_once(why: str) -> None:
    log("warning", "no_keeper", why=why)


def interpreter() -> str:
    """A Python to start. In a frozen or embedding program, `sys.executable` is not one."""
    if getattr(sys, "frozen", False):
        raise _NoKeeper("this is a frozen application")
    if os.path.basename(sys.executable or "").lower().startswith(("python", "pypy")):
        return sys.executable
    return os.path.join(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))


class _OwnKeptTree(KeptTree):
    """The keeper's parent needs no spare descriptor to give it an order or to see it end."""

    def __init__(
        self,
        agent: Identity,
        keeper: Identity,
        popen: "subprocess.Popen[bytes]",
        control: socket.socket,
    ) -> None:
        super().__init__(agent, keeper, leader=True)
        self._popen, self._control = popen, control
        self._emptied: bool | None = None

    def order(self, name: str) -> None:
        self._popen.send_signal(signal.Signals[name])

    def keeper_ended(self) -> bool | None:
        # Not by its status, which reads as 0 if the gateway ignores SIGCHLD or reaps every child.
        if self._emptied is None and self._popen.poll() is not None:
            try:
                unread = self._control.recv(_REPORTS_SIZE, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            except OSError:
                unread = b""
            self._emptied = unread.endswith(b"empty\n")
        return self._emptied


class _Kept(Launched):
    def __init__(self, program: Program) -> None:
        # Sent over the socket, because Python would alter an environment that it passed on.
        order = marshal.dumps(
            (
                [os.fsencode(word) for word in program.argv],
                None if program.cwd is None else os.fsencode(program.cwd),
                {os.fsencode(name): os.fsencode(value) for name, value in program.env.items()},
            )
        )
        python = interpreter()
        self._control, theirs = socket.socketpair()
        with contextlib.ExitStack() as undo:
            undo.callback(self.release)
            with theirs:
                self._control.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
                os.set_blocking(theirs.fileno(), True)  # gevent's sockets only pretend to block.
                self.popen = self._start_keeper(python, theirs.fileno(), program)
            undo.callback(close_pipes, self.popen)
            undo.callback(self.popen.wait)
            undo.callback(self.release)  # First, so that the keeper does exit.
            kept_by = process_table.identify(self.popen.pid)
            if self._report() != ["hello"] or kept_by is None:
                raise _NoKeeper(f"{python} could not run it")
            self._control.sendall(order)
            match self._report():
                case ["started", pid, start]:
                    self.agent, self.keeper = Identity(int(pid), int(start)), kept_by
                case ["failed", number, step]:
                    path = program.cwd if step == "cwd" else program.argv[0]
                    raise OSError(int(number), os.strerror(int(number)), path)
                case _:
                    raise ChildProcessError(f"the keeper ended while starting {program.argv[0]}")
            self.tree = _OwnKeptTree(self.agent, kept_by, self.popen, self._control)
            undo.pop_all()

    @staticmethod
    def _start_keeper(python: str, control: int, program: Program) -> "subprocess.Popen[bytes]":
        argv = [python, "-I", "-S", keeper.__file__, str(control), str(os.getpid())]
        env = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
        try:
            return _spawn(argv, program, env=env, pass_fds=[control, *program.descriptors])
        except (FileNotFoundError, PermissionError) as error:
            raise _NoKeeper(error) from None

    def _report(self) -> list[str]:
        """The keeper's next line, which is empty if the keeper has ended."""
        try:
            # Each line is written whole. The one after it must stay for `keeper_ended` to see.
            length = self._control.recv(_REPORTS_SIZE, socket.MSG_PEEK).find(b"\n") + 1
            return self._control.recv(length).decode().split()
        except ConnectionError:
            return []

    def wait_exit(self) -> None:
        match self._report():
            case ["exited", code]:
                self.exit_code = int(code)
            case _:  # The keeper was killed, and the agent's status is lost with it.
                wait_until(lambda: process_table.has_ended(self.agent), math.inf)

    def release(self) -> None:
        self._control.close()


class _Direct(Launched):
    def __init__(self, program: Program) -> None:
        argv, cwd, env, flags = program.argv, program.cwd, program.env, 0
        if sys.platform == "win32":
            flags = subprocess.CREATE_NEW_PROCESS_GROUP  # Ctrl-C is for the gateway to handle.
            argv = batch_line(argv, cwd, env) or argv
        self.popen = _spawn(
            argv, program, cwd=cwd, env=env, creationflags=flags, pass_fds=program.descriptors
        )
        # Some systems say nothing about a child that has exited already.
        self.agent = Identity(self.popen.pid, 0)
        try:
            self.agent = process_table.identify(self.popen.pid) or self.agent
        except OSError:
            with self.popen:
                self.popen.kill()
            raise
        self.tree = TracedTree(self.agent, leader=True)
        self._gateway = os.getpid()
        atexit.register(self._kill_at_exit)

    def _kill_at_exit(self) -> None:
        if os.getpid() == self._gateway:  # A fork of the gateway inherits its exit hooks.
            self.tree.kill()

    def wait_exit(self) -> None:
        self.exit_code = self.popen.wait()

    def release(self) -> None:
        atexit.unregister(self._kill_at_exit)

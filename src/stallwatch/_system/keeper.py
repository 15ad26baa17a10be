"""The keeper: a small Linux process between the gateway and one agent.

It is the subreaper of the agent's tree, so a descendant whose parent dies becomes its child
instead of init's. Nothing can leave the tree, and `wait` failing with ECHILD proves it empty.

It runs as a script, `python -I -S keeper.py SOCKET GATEWAY_PID`, and imports as little as it can
in order to start fast. The socket brings one marshalled (argv, cwd, env), and takes these lines:

    hello                 it can do its job; the agent is never started before this
    failed ERRNO STEP     the agent could not be started; STEP is "cwd" or "exec"
    started PID START
    exited CODE           the agent itself; its descendants may live on
    empty                 nothing is left of the tree

Orders are signals, so that any process can give them: SIGVTALRM has it send SIGTERM and SIGCONT to
the tree, and SIGUSR2 has it kill the tree. So does the gateway's death. SIGUSR1 is no order,
because programs send it to their parent to say that they are ready. It exits with status 0 when,
and only when, the tree is empty.
"""

import marshal
import os
import select
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # `signal` imports `enum`, which would double the start-up time.

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class Stat:
    """One process, as /proc has it. Raises OSError if there is none."""

    __slots__ = ("group", "parent", "pid", "session", "start", "state", "status", "threads")

    def __init__(self, pid: int) -> None:
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            fields = os.read(descriptor, 4096).rpartition(b")")[2].split()  # Past the name.
        finally:
            os.close(descriptor)
        if len(fields) < 20:
            raise ProcessLookupError(pid)
        self.pid = pid
        self.state = fields[0].decode()
        self.parent, self.group, self.session = map(int, fields[1:4])
        self.threads = int(fields[17])
        self.start = int(fields[19])
        self.status = int(fields[49]) if len(fields) > 49 else 0


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def send(pid: int, start: float, *numbers: int) -> None:
    """Signal a process if it is still the one that started at `start`."""
    try:
        handle = os.pidfd_open(pid)  # Taken before the check, it cannot name a successor.
    except (AttributeError, OSError):
        handle = None
    try:
        if Stat(pid).start == start:
            for number in numbers:
                if handle is None:
                    os.kill(pid, number)
                else:
                    signal.pidfd_send_signal(handle, number)
    except OSError:
        pass
    finally:
        if handle is not None:
            os.close(handle)


def _descendants(*, kill: bool) -> list[Stat]:
    """List the tree, parents first. With `kill`, kill the keeper's own children on sight."""
    me, my_session = os.getpid(), os.getsid(0)
    children: dict[int, list[Stat]] = {}
    # Newest first: a chain that forks and exits has moved on by the end of a scan.
    for pid in reversed(pids()):
        try:
            stat = Stat(pid)
            children.setdefault(stat.parent, []).append(stat)
            if kill and stat.parent == me:
                # An unreaped child keeps its pid, and its group's, from being reused. Killing the
                # group also catches a fork in progress.
                os.kill(pid, signal.SIGKILL)
                if stat.session != my_session:
                    os.killpg(stat.group, signal.SIGKILL)
        except OSError:
            pass
    tree = children.pop(me, [])
    for stat in tree:
        tree += children.pop(stat.pid, ())
    return tree


def _report(control: int, *words: object) -> None:
    try:  # noqa: SIM105
        os.write(control, " ".join(map(str, words)).encode() + b"\n")
    except OSError:
        pass  # The gateway has gone, which the main loop is about to see.


def _prepare() -> int:
    """Become a subreaper. Gives a pipe that has a byte for each signal received."""
    import ctypes

    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    wanted = (signal.SIGCHLD, signal.SIGCONT, signal.SIGVTALRM, signal.SIGUSR2)
    # A service manager sends these to every process. The keeper has to outlive the rest.
    survived = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1)
    for number in wanted + survived:
        if number in wanted or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())

    prctl = ctypes.CDLL(None, use_errno=True).prctl
    prctl.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4
    # A fork of the gateway can hold the socket open, so its death needs a signal too. SIGCONT
    # wakes even a stopped keeper.
    for option, value in (_PR_SET_CHILD_SUBREAPER, 1), (_PR_SET_PDEATHSIG, signal.SIGCONT):
        if prctl(option, value, 0, 0, 0):
            raise OSError(ctypes.get_errno(), "prctl failed")
    if Stat(os.getpid()).parent != os.getppid():
        raise OSError("/proc belongs to another PID namespace")
    return signals


def _start(control: int) -> int | None:
    with open(control, "rb", closefd=False) as stream:
        argv, cwd, env = marshal.load(stream)
    failure, write_failure = os.pipe()
    agent = os.fork()
    if agent == 0:
        step = "cwd"
        try:
            os.setsid()
            for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these.
                signal.signal(number, signal.SIG_DFL)
            if cwd is not None:
                os.chdir(cwd)
            step = "exec"
            os.execvpe(argv[0], argv, env)
        except OSError as error:
            os.write(write_failure, f"{error.errno} {step}".encode())
        finally:
            os._exit(127)
    os.close(write_failure)
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(null, descriptor)
    if problem := os.read(failure, 100):
        os.waitpid(agent, 0)
        _report(control, "failed", problem.decode())
        return None
    _report(control, "started", agent, Stat(agent).start)
    return agent


def _keep(control: int, signals: int, gateway: int, agent: int | None) -> None:
    poll = select.poll()
    poll.register(signals, select.POLLIN)
    poll.register(control, select.POLLIN)
    killing = terminated = False
    pause = 1
    while True:
        killing = killing or os.getppid() != gateway
        if killing:
            for stat in _descendants(kill=True):
                send(stat.pid, stat.start, signal.SIGKILL)
            pause = min(pause * 2, 1000)  # What cannot be killed must not cost a core.
        try:
            for _ in range(1000):  # A stream of orphans must not keep orders from being read.
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                pause = 1
                if pid == agent:
                    agent = None
                    _report(control, "exited", os.waitstatus_to_exitcode(status))
        except ChildProcessError:
            return
        for descriptor, _ in poll.poll(0 if pid else pause if killing else None):
            if descriptor == control:
                poll.unregister(control)
                killing = True
                continue
            orders = os.read(signals, 65536)
            killing = killing or signal.SIGUSR2 in orders
            # Only once, whoever asks: a second SIGTERM makes some agents skip their exit hooks.
            if signal.SIGVTALRM in orders and not terminated:
                terminated = True
                for stat in _descendants(kill=False):
                    send(stat.pid, stat.start, signal.SIGTERM, signal.SIGCONT)


def main(control: int, gateway: int) -> None:
    os.set_inheritable(control, False)
    signals = _prepare()
    _report(control, "hello")
    agent = _start(control)
    if agent is not None:
        _keep(control, signals, gateway, agent)
    _report(control, "empty")
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))

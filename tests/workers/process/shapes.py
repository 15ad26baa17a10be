"""Process trees that are hard to stop: `shapes.py SHAPE LOCK_FILE hang|exit`.

Every process of a tree inherits one lock on LOCK_FILE, so the lock is free exactly when none is
left. The root prints "up" once the shape stands. Everything ends by itself within `LIFE` seconds.
"""

import fcntl
import os
import signal
import sys
import time

LIFE = 45
DEADLINE = time.monotonic() + LIFE


def linger():
    time.sleep(max(DEADLINE - time.monotonic(), 0))
    os._exit(0)


def orphan():
    os.setsid()
    if os.fork():
        os._exit(0)


def children(stand):
    os.fork()
    stand()


def setsid(stand):
    os.setsid()
    stand()


def double_fork(stand):
    orphan()
    stand()


def double_fork_with_no_environment(stand):
    orphan()
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(null, descriptor)
    os.execve("/bin/sleep", ["sleep", str(LIFE)], {})  # Which closes the pipe, as `stand` would.


def ignores_sigterm(stand):
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    stand()


def stopped(stand):
    os.setsid()
    child = os.fork()
    if not child:
        stand()
        os.kill(os.getpid(), signal.SIGSTOP)
        return
    os.waitpid(child, os.WUNTRACED)
    stand()
    time.sleep(LIFE)
    os.kill(child, signal.SIGKILL)


def root_gone_with_the_pipe_held(stand):
    """The agent's child is the root that goes; with `exit`, the agent goes too."""
    if os.fork():
        os._exit(0)
    stand()


def forks_during_the_kill(stand):
    def breed(*_):
        for _ in range(40):
            if not os.fork():
                os.setsid()
                linger()
            time.sleep(0.01)

    signal.signal(signal.SIGTERM, breed)
    stand()


def fork_and_exit_chain(stand):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    stand()
    for _ in range(20_000):
        if time.monotonic() > DEADLINE or os.fork():
            os._exit(0)
        os.setsid()


SHAPES = {
    shape.__name__: shape
    for shape in (
        children,
        setsid,
        double_fork,
        double_fork_with_no_environment,
        ignores_sigterm,
        stopped,
        root_gone_with_the_pipe_held,
        forks_during_the_kill,
        fork_and_exit_chain,
    )
}


def main(shape, lock_file, end):
    lock = os.open(lock_file, os.O_RDWR | os.O_CREAT)
    os.set_inheritable(lock, True)
    fcntl.flock(lock, fcntl.LOCK_EX)
    standing, building = os.pipe()
    if not os.fork():
        SHAPES[shape](lambda: os.close(building))
        linger()
    os.close(building)
    os.read(standing, 1)
    print("up", flush=True)
    if end == "hang":
        linger()


if __name__ == "__main__":
    main(*sys.argv[1:])

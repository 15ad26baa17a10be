"""A network with nothing in it but the model server, for real agents to run in.

A helper process holds a new network namespace. It opens a listening socket there and hands it
over, so the server runs in the test's own process and the test can see its requests.
"""

import contextlib
import fcntl
import socket
import struct
import subprocess
import sys

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]


def available():
    try:
        return subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def isolated(server):
    """Serve inside a new namespace. Gives the words that run a program in it."""
    ours, theirs = socket.socketpair()
    with theirs:
        argv = [*_UNSHARE, sys.executable, "-I", __file__, str(server.server_port)]
        holder = subprocess.Popen(argv, stdin=theirs)
    with holder, ours:
        _, [listener], _, _ = socket.recv_fds(ours, 1, 1)
        server.socket.close()
        server.socket = socket.socket(fileno=listener)
        server.socket.set_inheritable(False)
        with server:
            yield ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]


def _hold(port):
    with socket.socket() as probe:
        fcntl.ioctl(probe, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    with socket.create_server(("127.0.0.1", port)) as listener, socket.socket(fileno=0) as test:
        socket.send_fds(test, [b"."], [listener.fileno()])
        test.recv(1)


if __name__ == "__main__":
    _hold(int(sys.argv[1]))

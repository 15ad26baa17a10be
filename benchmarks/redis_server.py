"""A redis-server of our own, on loopback, which keeps nothing on disk."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PATIENCE = 30


@contextmanager
def redis_server(folder: str) -> Iterator[str]:
    """Gives its URL. `folder` takes its log."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = Path(folder, "redis.log")
    log.touch()
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--logfile", str(log)]
    with subprocess.Popen(["redis-server", *options], cwd=folder) as server:
        try:
            # Readiness is read from the log, since whatever answers on the port may be another's.
            deadline = time.monotonic() + PATIENCE
            while "ready to accept connections" not in log.read_text().lower():
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"redis-server did not start:\n{log.read_text()}")
                time.sleep(0.01)
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            server.kill()

"""A real redis-server on loopback, for tests to start, pause and restart.

with RedisServer(tmp_path) as server:
    settings = Settings(store=server.url)
"""

import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path
from typing import TYPE_CHECKING, Self
from urllib.parse import quote

import pytest

if TYPE_CHECKING:
    import redis

_READY = "ready to accept connections"


def require_redis() -> str:
    """The path of redis-server. Without it or redis-py, skips the test, or fails it in CI."""
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    try:
        import redis  # noqa: F401
    except ImportError:
        give_up("the redis package is not installed")
    return shutil.which("redis-server") or give_up("redis-server is not installed")


class RedisServer:
    def __init__(self, folder: Path, *options: str, password: str | None = None) -> None:
        """`folder` takes the server's log and snapshot; `options` go on its command line."""
        self._program = require_redis()
        self._folder = folder / "redis"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._options = [*options, *(["--requirepass", password] if password else [])]
        self._process: subprocess.Popen[bytes] | None = None
        self.password = password
        self.port = 0

    @property
    def url(self) -> str:
        login = f":{quote(self.password, safe='')}@" if self.password else ""
        return f"redis://{login}127.0.0.1:{self.port}/0"

    def client(self) -> "redis.Redis":
        """A blocking client, for a `with` block."""
        import redis

        return redis.Redis.from_url(self.url, socket_timeout=30)

    def start(self) -> None:
        """Returns when it accepts connections. Every start after the first keeps the port."""
        first = not self.port
        for _ in range(20):
            if first:
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", 0))
                    self.port = probe.getsockname()[1]
            log = self._launch()
            if _READY in log.lower():
                return
            self.stop()
            if "already in use" not in log:
                break
            time.sleep(0.1)
        raise RuntimeError(f"redis-server did not start:\n{log}")

    def _launch(self) -> str:
        # Readiness is read from the log, since whatever answers on the port may not be this server.
        log = self._folder / "log"
        argv = [self._program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [*argv, *self._options],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        deadline = time.monotonic() + 30
        while self._process.poll() is None and time.monotonic() < deadline:
            if _READY in log.read_text().lower():
                break
            time.sleep(0.005)
        return log.read_text()

    def save(self) -> None:
        """Take a snapshot, which each later start loads."""
        with self.client() as client:
            client.save()

    def stop(self, *, keep_data: bool = False) -> None:
        """Kill it, paused or not. With `keep_data` the next start has what it has now."""
        if self._process is None:
            return
        if keep_data:
            self.resume()
            with self.client() as client:
                client.shutdown(save=True)
        self._process.kill()
        self._process.wait()
        self._process = None

    def restart(self, *, keep_data: bool = False) -> None:
        """Come back with all the data, or with none."""
        self.stop(keep_data=keep_data)
        if not keep_data:
            (self._folder / "dump.rdb").unlink(missing_ok=True)
        self.start()

    def pause(self) -> None:
        """Freeze it: connections are still accepted, and nothing is answered."""
        assert self._process is not None
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def resume(self) -> None:
        assert self._process is not None
        self._process.send_signal(signal.SIGCONT)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

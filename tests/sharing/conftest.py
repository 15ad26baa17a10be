import asyncio
import os
import subprocess

import pytest

from tests.store.redis_server import RedisServer
from tests.support import hang, script


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path, password="hunter2") as server:
        yield server


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("redis").url
    return str(tmp_path / "store.db")


@pytest.fixture
def gateway(make, store):
    """Makes supervisors that share a store, in real time."""
    return lambda **settings: make(real_time=True, store=store, **settings)


@pytest.fixture
def cut_off(monkeypatch, inside):
    """Leaves one supervisor with no answer from the leases, on any of its connections."""

    def cut_off(supervisor):
        leases = inside.leases(supervisor)

        def clone(real=leases.clone):
            (cloned := real()).renew = lambda *_: hang()
            return cloned

        monkeypatch.setattr(leases, "exchange", lambda *_: hang())
        monkeypatch.setattr(leases, "clone", clone)

    return cut_off


class Owner(subprocess.Popen):
    """A gateway in a process of its own."""

    async def says(self):
        while (line := await asyncio.to_thread(self.stdout.readline)) and line[0] != ">":
            pass
        return line[1:].strip()


@pytest.fixture
def spawn():
    """Starts an owner from the body of its `main`, which has `supervisor` and `say`.

    `package` is a folder to import stallwatch from, such as the one that `released` gives.
    """
    started = []

    def spawn(body, package=None, **settings):
        lines = "".join(f"\n        {line[8:]}" for line in body.splitlines())
        source = (
            "def say(*words): print('>', *words, flush=True)\n"
            "async def main():\n"
            f"    async with Supervisor(Settings(**{settings!r})) as supervisor:{lines}\n"
            "run(main())"
        )
        pipe = subprocess.PIPE
        env = package and os.environ | {"PYTHONPATH": str(package)}
        started.append(Owner(script(source), stdin=pipe, stdout=pipe, text=True, env=env))
        return started[-1]

    yield spawn
    for owner in started:
        with owner:
            owner.kill()

"""SQLite on a real disk that fills up: a small tmpfs, which only the test's own threads can see."""

import asyncio
import contextlib
import ctypes
import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from structlog.testing import capture_logs

from stallwatch import Limits, Settings, Supervisor
from stallwatch._store import StoreFull, open_store
from tests.store.support import Owner, query, ticket
from tests.support import started, until

CLONE_NEWNS = 0x20000


def on_a_small_disk(test):
    """Runs the test in a thread with its own mount namespace, and a tmpfs on `tmp_path`."""

    def run(tmp_path):
        if sys.platform != "linux" or ctypes.CDLL(None).unshare(CLONE_NEWNS) != 0:
            pytest.skip("needs a mount namespace")
        for words in (["--make-rprivate", "/"], ["-t", "tmpfs", "-o", "size=3m", "none", tmp_path]):
            if subprocess.run(["mount", *words], check=False).returncode:
                pytest.skip("cannot mount a tmpfs")
        asyncio.run(asyncio.wait_for(test(tmp_path), 60))

    @functools.wraps(test)
    def in_a_thread(tmp_path):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(run, tmp_path).result()

    return in_a_thread


@contextlib.contextmanager
def full(folder):
    with pytest.raises(OSError, match="No space"):
        (folder / "filler").write_bytes(bytes(4 << 20))
    yield
    (folder / "filler").unlink()


@contextlib.asynccontextmanager
async def two_owners(folder):
    owners = [Owner(open_store(str(folder / "s.db"), "test"), name) for name in ("ann", "bob")]
    try:
        yield owners
    finally:
        for owner in owners:
            await owner.leases.close()


async def hello():
    return "hello"


@on_a_small_disk
async def test_sessions_go_on_changing_hands(tmp_path):
    async with two_owners(tmp_path) as (ann, bob):
        await ann.exchange(ticket("held", "kept"))
        with full(tmp_path):
            for n in range(100):
                assert await ann.exchange(ticket(f"a{n}")) == [(f"a{n}", "granted")]
                assert await bob.exchange(ticket(f"b{n}")) == [(f"b{n}", "waiting")]
                await ann.exchange(leave=[f"a{n}"])
                assert await bob.exchange(leave=[f"b{n}"]) == [(f"b{n}", "granted")]
        assert await bob.exchange(ticket("rival", "kept")) == [("rival", "waiting")]
    assert query(tmp_path / "s.db-leases", "PRAGMA integrity_check") == [("ok",)]


@on_a_small_disk
async def test_a_reserve_that_is_used_up_refuses_only_new_tickets(tmp_path):
    async with two_owners(tmp_path) as (ann, _):
        await ann.exchange()
        with full(tmp_path):
            with pytest.raises(StoreFull, match="its disk is full"):  # noqa: PT012
                for batch in range(1000):
                    names = [f"{batch}-{n}".ljust(36) for n in range(20)]
                    await ann.exchange(*(ticket(name, name) for name in names))
            assert batch * 20 > 1000
            for _ in range(200):
                ann.ttl += 100  # So that each renewal has to write.
                assert not await ann.lost_its_tickets()
        assert len(await ann.exchange(*(ticket(name, name) for name in names))) == 20


@on_a_small_disk
async def test_a_running_agent_goes_on_and_new_runs_complete(tmp_path):
    async with Supervisor(Settings(store=str(tmp_path / "s.db"))) as supervisor:
        run, puppet = await started(supervisor, session="old")
        await until(lambda: puppet.tracker)
        with full(tmp_path):
            for _ in range(40):
                assert (await supervisor.run(hello, session="new")).ok
        assert run.state == "running"
        await supervisor.cancel("old")


@pytest.mark.parametrize("queue_timeout", [None, 600])
def test_with_no_reserve_a_new_run_is_turned_away_at_once(tmp_path, queue_timeout):
    @on_a_small_disk
    async def check(tmp_path):
        limits = Limits(queue_timeout=queue_timeout)
        async with Supervisor(Settings(store=str(tmp_path / "s.db"))) as supervisor:
            with full(tmp_path), capture_logs() as lines:
                outcome = await asyncio.wait_for(
                    supervisor.run(hello, session="a", limits=limits), 8
                )
            assert outcome.reason == "overloaded"
            assert any("its disk is full" in line.get("problem", "") for line in lines)
            assert (await supervisor.run(hello, session="a")).ok

    check(tmp_path)

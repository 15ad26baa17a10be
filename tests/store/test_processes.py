"""Real processes that share a store."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

from tests.store.child import TURNS
from tests.store.support import Owner, overview, query, ticket


@pytest.fixture
def spawn():
    with contextlib.ExitStack() as stack:

        def spawn(*args):
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.store.child", *map(str, args)],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield spawn


async def test_processes_that_start_together_take_turns(backend, spawn, connect, tmp_path):
    children = [spawn("take_turns", backend.location, name, tmp_path) for name in "abc"]
    assert [child.stdout.readline() for child in children] == ["ready\n"] * 3
    for child in children:
        child.stdin.close()
    assert [child.wait(90) for child in children] == [0] * 3
    tokens = [int(line) for line in (tmp_path / "tokens").read_text().split()]
    assert tokens == sorted(set(tokens))
    assert len(tokens) == 3 * TURNS
    assert len(await connect(backend.location).records.active()) == 3


async def test_a_write_that_returned_survives_sigkill(spawn, connect, tmp_path):
    path, returned = tmp_path / "runs.db", set()
    for name, writes in [("a", 5), ("b", 60)]:
        child = spawn("write_forever", path, name)
        returned |= {child.stdout.readline().strip() for _ in range(writes)}
        child.kill()
        returned |= set(child.stdout.read().split("\n")[:-1])
    assert returned <= {row.run_id for row in await overview(connect(path).records)}
    assert query(path, "PRAGMA integrity_check") == [("ok",)]


async def test_a_leases_file_that_is_deleted_while_in_use_is_made_anew(spawn, connect, tmp_path):
    child = spawn("hold", tmp_path / "runs.db", "a")
    assert child.stdout.readline() == "ready\n"
    (tmp_path / "runs.db-leases").unlink()
    bob = Owner(connect(tmp_path / "runs.db"), "bob")
    assert await bob.exchange(ticket("b")) == [("b", "granted")]
    child.stdin.close()
    assert child.wait(60) == 0
    assert await connect(tmp_path / "runs.db").leases.line("chat") == ["b"]


def test_importing_the_stores_loads_no_driver_and_starts_no_thread():
    script = (
        "import sys, threading, stallwatch, stallwatch._store;"
        "print({'sqlite3', 'redis'} & set(sys.modules), threading.active_count())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set() 1\n"

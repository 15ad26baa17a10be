"""What only the SQLite store has: files, threads and the machine's clocks."""

import asyncio
import contextlib
import os
import shutil
import sqlite3
import stat
import threading
import time

import pytest

from stallwatch._store import Held, StoreError
from stallwatch._store.sqlite import connection, database
from stallwatch._system import machine
from tests.store.fixtures import version_1
from tests.store.support import TTL, Owner, overview, query, row, ticket


@pytest.fixture
def kind():
    return "sqlite"


@contextlib.contextmanager
def locked(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


async def use(store):
    await store.records.write([row()])
    assert await Owner(store, "ann").exchange(ticket("a")) == [("a", "granted")]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


async def test_every_file_is_its_owners_alone(backend, store, tmp_path):
    before = os.umask(0)
    try:
        backend.path.touch(0o666)
        await use(store)
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()]
    assert modes == [0o600] * 6


async def test_the_work_is_done_in_daemon_threads_that_close_ends(backend, store):
    before = set(threading.enumerate())
    await use(store)
    started = set(threading.enumerate()) - before
    assert sorted((thread.name, thread.daemon) for thread in started) == [
        ("stallwatch-leases", True),
        ("stallwatch-records", True),
    ]
    await backend.close()
    assert not any(thread.is_alive() for thread in started)


@pytest.mark.parametrize(
    ("sql", "complaint"),
    [
        ("PRAGMA user_version = 2", "a newer stallwatch wrote it"),
        ("PRAGMA application_id = 7", "not a stallwatch"),
    ],
)
async def test_a_file_that_this_release_does_not_know_is_left_untouched(
    backend, store, tmp_path, sql, complaint
):
    await use(store)
    await backend.close()
    for path in (backend.path, backend.leases_path):
        query(path, sql)
    before = contents(tmp_path)
    for call in (store.records.active(), store.leases.drop("ann")):
        with pytest.raises(StoreError, match=complaint):
            await call
    assert contents(tmp_path) == before


async def test_another_programs_database_keeps_its_bytes_and_its_mode(backend, store, tmp_path):
    query(backend.path, "CREATE TABLE runs (theirs)")
    backend.path.chmod(0o644)
    before = contents(tmp_path)
    with pytest.raises(StoreError, match=r"runs\.db: it is not a stallwatch records database"):
        await store.records.write([row()])
    assert contents(tmp_path) == before
    assert stat.S_IMODE(backend.path.stat().st_mode) == 0o644


async def test_a_file_that_is_upgraded_while_open_is_no_longer_written(backend, store):
    await use(store)
    query(backend.path, "PRAGMA user_version = 2")
    with pytest.raises(StoreError, match="newer"):
        await store.records.write([row("another")])


@pytest.mark.parametrize("name", ["folder", "pipe", "file/runs.db", "file/new\nline"])
async def test_a_path_that_cannot_be_a_database_is_one_clear_line(connect, tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(StoreError, match=r"\ACannot use the store /.*: .+\Z"):
        await connect(tmp_path / name).records.active()


@pytest.mark.parametrize("name", ["file/runs.db", "file/deeper/runs.db"])
async def test_a_path_beneath_a_file_is_said_not_to_be_in_a_directory(connect, tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="Not a directory"):
        await connect(tmp_path / name).records.active()


async def test_locked_records_keep_nobody_from_a_session(backend, store, monkeypatch):
    monkeypatch.setattr(connection, "LOCK_WAIT", 0.05)
    await store.records.write([row()])
    with locked(backend.path):
        with pytest.raises(StoreError, match="locked"):
            await store.records.write([row(revision=2)])
        assert await Owner(store, "ann").exchange(ticket("a")) == [("a", "granted")]
    await store.records.write([row(revision=3)])
    assert await store.records.active() == [row(revision=3)]


async def test_corrupt_records_keep_nobody_from_a_session(backend, store):
    backend.path.write_bytes(b"not a database " * 500)
    with pytest.raises(StoreError, match="not a database"):
        await store.records.write([row()])
    assert await Owner(store, "ann").exchange(ticket("a")) == [("a", "granted")]
    backend.path.unlink()
    await store.records.write([row()])
    query(backend.path, "UPDATE runs SET details = '{'")
    with pytest.raises(StoreError, match="cannot be read"):
        await store.records.active()


async def test_a_batch_that_does_not_fit_is_not_written_at_all(store):
    await store.records.write([row()])
    await store.records.call(lambda db: db.one("PRAGMA max_page_count = 10"))
    batch = [row("small"), row("large", details={"text": "x" * 100_000})]
    with pytest.raises(StoreError, match="full"):
        await store.records.write(batch)
    assert await store.records.active() == [row()]


async def test_a_disk_that_hangs_is_an_error_and_the_calls_given_up_are_skipped(store, monkeypatch):
    thaw = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(database, "TIMEOUT", 0.05)
        calls = store.records.call(lambda db: thaw.wait(60)), store.records.write([row()])
        errors = await asyncio.gather(*calls, return_exceptions=True)
    thaw.set()
    assert [type(error) for error in errors] == [StoreError, StoreError]
    assert await store.records.active() == []


async def test_many_that_make_the_files_at_once_all_succeed(backend):
    owners = [Owner(backend.open(), f"owner{number}") for number in range(8)]
    replies = await asyncio.gather(*(owner.exchange(ticket(owner.name)) for owner in owners))
    assert sorted(kind for ((_, kind),) in replies) == ["granted"] + ["waiting"] * 7


async def test_a_link_to_the_records_shares_their_leases(backend, store, connect, tmp_path):
    await use(store)
    (tmp_path / "alias.db").symlink_to(backend.path)
    assert await connect(tmp_path / "alias.db").leases.line("chat") == ["a"]


async def test_an_exchange_with_nothing_to_do_needs_no_write_lock(backend, owners, monkeypatch):
    moment = machine.now()
    monkeypatch.setattr(machine, "now", lambda: moment)
    await owners[0].exchange(ticket("a"))
    await owners[0].exchange()
    with locked(backend.leases_path):
        assert not await owners[0].lost_its_tickets()


async def test_the_number_of_statements_does_not_grow_with_the_batch(backend, store):
    async def count(size):
        owner, seen = Owner(store, f"owner{size}"), []
        await store.leases.call(lambda db: db._db.set_trace_callback(seen.append))
        tickets = [ticket(f"t{n}", f"{size}-{n // 2}", "replace") for n in range(size)]
        await owner.exchange(*tickets)
        await owner.exchange(leave=[each.id for each in tickets[::2]])
        return len(seen)

    await store.leases.drop("nobody")
    assert await count(2) == await count(200)


@pytest.mark.parametrize("step", [1e7, -1e7])
async def test_neither_sleep_nor_a_clock_step_expires_or_ages_anything(backend, store, step):
    await use(store)
    backend.wall += step
    assert await Owner(store, "bob").exchange(ticket("b")) == [("b", "waiting")]
    assert 0 < (await store.records.latest("chat")).age < 100


@pytest.mark.parametrize(
    ("boots", "uptime"), [(("first", "second"), 0), (("", ""), -TTL)], ids=["named", "unnamed"]
)
async def test_a_reboot_expires_everyone_and_age_goes_by_the_wall_clock(
    backend, store, boots, uptime
):
    backend.boot = boots[0]
    await use(store)
    backend.boot, backend.uptime, backend.wall = boots[1], uptime, 300
    assert await store.leases.held() == await store.leases.line("chat") == []
    assert await Owner(store, "bob").exchange(ticket("b")) == [("b", "granted")]
    assert 299 < (await store.records.latest("chat")).age < 400


def test_this_machine_names_its_boot():
    moment = machine.now()
    assert moment.boot
    assert moment.wall == pytest.approx(time.time(), abs=100)


async def test_version_1_files_open_whole(backend, store, monkeypatch):
    shutil.copy(version_1.PATH, backend.path)
    shutil.copy(f"{version_1.PATH}-leases", backend.leases_path)
    monkeypatch.setattr(machine, "now", lambda: version_1.WRITTEN)
    assert await overview(store.records) == version_1.ROWS[1:]
    assert await store.records.write([row("run-1")]) == version_1.ROWS[:1]
    assert await store.leases.held() == [Held("chat", True, version_1.WRITTEN.wall)]
    assert await Owner(store, "owner").exchange(leave=["first"]) == [
        ("first", "granted"),
        ("second", "waiting"),
        ("second", "granted"),
    ]


async def test_the_log_stays_short_and_is_checkpointed_only_under_the_write_lock(
    backend, store, monkeypatch
):
    connect, was_locked = sqlite3.connect, []

    def note(sql):
        if "wal_checkpoint" in sql:
            with contextlib.closing(connect(backend.path, timeout=0)) as rival:
                try:
                    rival.execute("BEGIN IMMEDIATE")
                    was_locked.append(False)
                except sqlite3.OperationalError:
                    was_locked.append(True)

    def traced(*args, **options):
        db = connect(*args, **options)
        db.set_trace_callback(note)
        return db

    monkeypatch.setattr(sqlite3, "connect", traced)
    for number in range(24):
        await store.records.write([row(f"run{number}", details={"text": "x" * 500_000})])
    assert await store.records.call(lambda db: db.one("PRAGMA wal_autocheckpoint")) == (0,)
    assert set(was_locked) == {True}
    assert os.path.getsize(f"{backend.path}-wal") < 6 << 20

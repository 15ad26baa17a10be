import asyncio
import os
import signal
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from stallwatch import Command, Limits, Settings, Supervisor, current
from stallwatch._store import StoreError, open_store
from stallwatch._store.sqlite.records import SqliteRecords
from tests.store.support import overview
from tests.support import Puppet, answer, hang, logged, run_script, until
from tests.trials import trial

one_store = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


async def recorded(supervisor, check, session="a"):
    for _ in range(3000):
        if (record := await supervisor.record(session)) and check(record):
            return record
        await asyncio.sleep(0.01)
    raise AssertionError(record)


async def test_without_a_store_there_are_no_records(supervisor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    await supervisor.run(answer, session="a")
    assert (await supervisor.record("a"), await supervisor.reap()) == (None, [])
    assert list(tmp_path.iterdir()) == []


async def test_another_process_sees_a_run_start_work_and_end(gateway, logs, inside):
    inside.write_records_every(0.02)
    owner, watcher, agent = gateway(), gateway(), Puppet()
    assert await watcher.record("a") is None
    run = owner.start(agent, session="a", metadata={"issue": 14, "path": Path("x")})
    await recorded(watcher, lambda record: agent.tracker)
    agent.tracker.touch("reading the code")
    active = await recorded(watcher, lambda record: record.last_activity_desc)
    assert (active.session, active.state, active.liveness) == ("a", "active", "live")
    assert active.last_activity_desc == "reading the code"
    assert active.metadata == {"issue": 14, "path": "x"}
    assert timedelta(0) < datetime.now(UTC) - active.started_at < timedelta(minutes=2)
    assert active.started_at <= active.last_activity
    agent.finish()
    await run.wait()
    done = await watcher.record("a")
    assert (done.state, done.reason, done.liveness, logs) == ("completed", None, "exited", [])


@pytest.mark.parametrize(
    ("agent", "ending"), [(lambda: 1 / 0, ("failed", "error")), (hang, ("timeout", "idle"))]
)
async def test_an_outcome_is_on_record_when_it_is_returned(gateway, agent, ending):
    limits = Limits(idle_timeout=0.1 if agent is hang else 60)
    await gateway().run(agent, session="a", limits=limits)
    record = await gateway().record("a")
    assert (record.state, record.reason) == ending


@one_store
async def test_a_run_that_never_starts_does_not_hide_the_active_one(gateway):
    owner, other, agent = gateway(), gateway(), Puppet()
    owner.start(agent, session="a")
    await until(lambda: agent.tracker)
    for supervisor in (owner, other):
        await supervisor.run(answer, session="a", if_busy="reject")
    assert (await owner.record("a")).state == "active"


async def test_a_locked_session_with_no_run_going_is_idle(gateway):
    owner, watcher = gateway(), gateway()
    async with owner.lock("a") as lease:
        assert (await watcher.record("a")).state == "idle"
        await owner.run(answer, session=lease)
        assert (await watcher.record("a")).state == "idle"
    assert (await watcher.record("a")).state == "completed"


async def test_a_late_exit_updates_the_liveness_and_not_the_state(gateway):
    owner, agent = gateway(interrupt_grace=0), Puppet(stubborn=True)
    owner.start(agent, session="a")
    await until(lambda: agent.tracker)
    await owner.cancel("a")
    assert (await owner.record("a")).liveness == "live"
    agent.finish()
    record = await recorded(owner, lambda record: record.liveness == "exited")
    assert (record.state, record.reason) == ("cancelled", "requested")


async def test_records_can_be_read_after_a_shutdown_and_on_a_manual_clock(make, store, clock):
    async with make(store=store) as supervisor:
        run = supervisor.start(hang, session="a")
        await clock.advance(1800)
        assert run.state == "timed_out"
    assert (await supervisor.record("a")).state == "timeout"


@one_store
async def test_touching_writes_nothing(gateway, store, inside):
    async def chatter():
        for _ in range(200):
            current().touch("token")
            await asyncio.sleep(0)

    await gateway().run(chatter, session="a")
    assert (await inside.row(gateway(), "a")).revision <= 3


@one_store
async def test_a_silent_command_is_written_several_times_within_its_limit(make, store):
    supervisor = make(store=store, idle_timeout=0.2)  # On the manual clock, it is never reached.
    supervisor.start(Command(["sleep", "100"]), session="a")
    records = open_store(store, "").records
    for _ in range(3000):
        if (row := await records.latest("a")) and row.revision > 8 and row.details["agent"]:
            break
        await asyncio.sleep(0.01)
    await records.close()
    assert (row.revision > 8, row.details["period"]) == (True, 0.05)
    assert row.details["agent"]


@one_store
async def test_a_commands_launch_and_outcome_wait_for_their_records(gateway, monkeypatch, inside):
    async def slowly(records, rows):
        await asyncio.sleep(0.05)
        decided = await write(records, rows)
        seen.extend((row.state, run.state, outcome.done()) for row in rows)
        return decided

    seen, write = [], SqliteRecords.write
    monkeypatch.setattr(SqliteRecords, "write", slowly)
    inside.wait_for_the_store(60)
    run = gateway().start(Command(["true"]))
    await (outcome := asyncio.create_task(run.wait()))
    assert (seen[0], seen[-1]) == (("active", "queued", False), ("completed", "completed", False))


async def test_a_command_is_on_record_before_it_starts_without_its_environment(make, tmp_path):
    path = tmp_path / "store.db"
    argv = ["sh", "-c", "cat store.db store.db-wal | grep -qa mark[e]d && echo $KEY >&2"]
    supervisor = make(real_time=True, store=path)
    command = Command(argv, cwd=tmp_path, env={**os.environ, "KEY": "s3cret"})
    outcome = await supervisor.run(command, session="a", metadata={"marked": True})
    assert outcome.value.stderr_tail == "s3cret\n"
    record = await supervisor.record("a")
    assert (record.argv, record.protocol, record.cwd) == (argv, "plain", str(tmp_path))
    assert not any(b"s3cret" in file.read_bytes() for file in tmp_path.iterdir())


async def test_old_records_are_pruned(gateway):
    await gateway().run(answer, session="a")
    await gateway().reap()
    assert await gateway().record("a")
    await asyncio.sleep(0.05)
    supervisor = gateway(record_retention=0.01)
    await supervisor.run(answer, session="b")
    for _ in range(1000):
        if await supervisor.record("a") is None:
            break
    assert await supervisor.record("a") is None


@one_store
async def test_the_reaper_prunes_too(gateway):
    await gateway().run(answer, session="a")
    await asyncio.sleep(0.05)
    await gateway(record_retention=0.01).reap()
    assert await gateway().record("a") is None


@one_store
async def test_metadata_that_is_not_json_is_kept_as_text(gateway):
    class Odd(dict):
        def items(self):
            raise LookupError

    metadata = {1: float("nan"), "keys": {(1, 2): 3}, "odd": Odd(a=1), "fine": [None]}
    run = gateway().start(answer, session="a", metadata=metadata)
    await until(lambda: run.state == "completed")
    await run.wait()
    record = await gateway().record("a")
    assert record.metadata == {"1": "nan", "keys": "{(1, 2): 3}", "odd": "{'a': 1}", "fine": [None]}


@one_store
async def test_the_last_activity_on_record_does_not_move_with_a_late_exit(make, store, clock):
    supervisor, agent = make(store=store), Puppet(stubborn=True)
    supervisor.start(agent, session="a")
    await clock.advance(7200)
    agent.finish()
    record = await recorded(supervisor, lambda record: record.liveness == "exited")
    assert (datetime.now(UTC) - record.last_activity).total_seconds() == pytest.approx(
        7200, abs=300
    )


@one_store
async def test_failed_writes_are_tried_again_in_order_and_logged_once(
    gateway, logs, monkeypatch, inside
):
    async def failing(records, rows):
        if ended:
            tries.append(rows)
        if len(tries) == 3:  # A newer run ends while an older one's record is on its way.
            await supervisor.run(answer, session="a", metadata={"last": True})
        if len(tries) <= 3:
            raise StoreError("full")
        return await write(records, rows)

    supervisor, tries, ended, write = gateway(), [], False, SqliteRecords.write
    monkeypatch.setattr(SqliteRecords, "write", failing)
    inside.retry_the_store_after(0.01)
    for session in "ab":
        await supervisor.run(answer, session=session)
    ended = True
    await until(lambda: logged(logs, "store_recovered"))
    assert (await supervisor.record("a")).metadata == {"last": True}
    assert (await supervisor.record("b")).state == "completed"
    assert len(logged(logs, "store_failed")) == 1


async def test_a_corrupt_store_stops_no_run_and_is_logged_once(make, tmp_path, logs):
    path = tmp_path / "store.db"
    path.write_bytes(b"not a database" * 500)
    supervisor = make(real_time=True, store=path)
    for agent in (answer, Command(["true"]), answer):
        assert (await supervisor.run(agent, session="a")).ok
    assert (await supervisor.run(hang, limits=Limits(idle_timeout=0.1))).reason == "idle"
    assert len(logged(logs, "store_failed")) == 1
    with pytest.raises(OSError, match=r"store\.db"):
        await supervisor.record("a")


async def test_what_a_locked_store_missed_is_written_when_it_is_free(make, tmp_path, logs):
    path = tmp_path / "store.db"
    supervisor = make(real_time=True, store=path)
    await supervisor.run(answer, session="a")
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert (await supervisor.run(lambda: 1 / 0, session="a")).state == "failed"
        await until(lambda: logged(logs, "store_failed"))
        assert (await supervisor.run(answer, session="a", metadata={"last": True})).ok
    await until(lambda: logged(logs, "store_recovered"))
    assert (await supervisor.record("a")).metadata == {"last": True}
    assert len(logged(logs, "store_failed")) == 1


def test_a_relative_store_is_beside_the_file_that_names_it(tmp_path):
    (tmp_path / "config.yaml").write_text("agent:\n  store: state/runs.db\n")

    async def main():
        async with Supervisor(Settings.load(tmp_path / "config.yaml")) as supervisor:
            await supervisor.run(answer)

    asyncio.run(main())
    assert (tmp_path / "state" / "runs.db").exists()


def test_a_password_is_not_in_the_repr_of_the_settings():
    assert "hunter2" not in repr(Settings(store="redis://:hunter2@127.0.0.1:1"))


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs fork and SIGKILL")
@trial("kills", short=20, long=200)
async def test_after_many_kills_every_outcome_that_was_returned_is_in_the_store(tmp_path, kills):
    source = """
        import contextlib, gc, random, signal, sqlite3
        store, seed, kills = sys.argv[1:]
        settings, dice = Settings(store=store), random.Random(seed)

        async def lane(supervisor, name, pipe):
            for index in range(1000):
                await supervisor.run(asyncio.sleep, 0, session=f"{name}-{index}")
                os.write(pipe, f"{name}-{index}\\n".encode())

        async def write(name, pipe):
            supervisor = Supervisor(settings)
            await asyncio.gather(*(lane(supervisor, f"{name}{each}", pipe) for each in "ab"))

        async def warm_up():
            async with Supervisor(Settings(store=store + ".other")) as supervisor:
                await supervisor.run(asyncio.sleep, 0, session="a")

        # What a first run imports and builds is done once, not in each writer.
        asyncio.run(warm_up())
        while threading.active_count() > 1:
            time.sleep(0.01)
        gc.freeze()
        for kill in range(int(kills)):
            reader, writer = os.pipe()
            if (pid := os.fork()) == 0:
                try:
                    asyncio.run(write(kill, writer))
                finally:
                    os._exit(1)
            os.close(writer)
            with open(reader) as returned:
                first = returned.readline() if kill % 4 else ""  # Some die while opening it.
                time.sleep(dice.uniform(0, 0.008))
                os.kill(pid, signal.SIGKILL)
                assert os.waitpid(pid, 0)[1] == signal.SIGKILL
                print(first + returned.read(), end="", flush=True)
            if kill % 10 == 5:  # Closing empties the log, which each writer has to replay.
                for path in store, store + "-leases":
                    with contextlib.closing(sqlite3.connect(path)) as db:
                        assert db.execute("PRAGMA quick_check").fetchall() == [("ok",)]
    """
    path = tmp_path / "store.db"
    returned = run_script(source, path, 6, kills).split()
    records = open_store(str(path), "").records
    completed = {row.session for row in await overview(records) if row.state == "completed"}
    await records.close()
    assert len(returned) >= kills * 3 / 4
    assert set(returned) <= completed


@one_store
async def test_a_slow_store_lets_no_limit_or_cancel_replace_a_programs_failure(
    make, store, clock, monkeypatch, inside
):
    async def slowly(records, rows, write=SqliteRecords.write):
        if os.path.exists(store + ".exited"):
            await answered.wait()
        return await write(records, rows)

    answered = asyncio.Event()
    monkeypatch.setattr(SqliteRecords, "write", slowly)
    inside.wait_for_the_store(60)
    run = make(store=store).start(Command(["sh", "-c", 'touch "$0.exited"; exit 3', store]))
    await until(lambda: inside.is_in_review(run))
    await clock.advance("1h")
    assert run.cancel() is False
    answered.set()
    outcome = await run.wait()
    assert outcome.reason == "exited"
    assert "status 3" in str(outcome.error)

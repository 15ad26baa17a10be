import asyncio
import dataclasses
import signal
import sqlite3
import subprocess
import time
from contextlib import closing

import psutil
import pytest

from stallwatch import Command, current
from stallwatch._store import open_store
from stallwatch._store.sqlite.records import SqliteRecords
from stallwatch._system import process_table
from tests.support import answer, hang, logged, until

one_store = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

SLEEPER = ["sh", "-c", "echo $$; exec sleep 100"]
STUBBORN = ["sh", "-c", "trap '' TERM; echo $$; exec sleep 100"]
COMMAND = f"""
        shown = asyncio.Queue()
        command = Command({SLEEPER!r}, on_output=shown.put_nowait)
        going = supervisor.start(command, session="a")
        pid = int(await shown.get())
        await supervisor.record("a")
        say(pid)
        outcome = await going.wait()
        say(outcome.state, outcome.reason, outcome.liveness, going.state)
"""
TASK = """
        async def ask():
            await supervisor.record("a")
            say("running")
            await asyncio.sleep(100)
        await supervisor.run(ask, session="a")
"""


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def later(inside):
    """Moves the reaper's clock on, in place of waiting out a limit."""
    return lambda seconds: inside.set_reapers_uptime(lambda real: real + seconds)


@pytest.fixture
def while_it_waits(inside):
    """Does something in place of the reaper's wait for an owner's next write."""
    return inside.instead_of_the_reapers_wait


async def freeze(owner, store=""):
    """At a moment when it holds no lock on a SQLite store."""
    while True:
        owner.send_signal(signal.SIGSTOP)
        await until(lambda: psutil.Process(owner.pid).status() == psutil.STATUS_STOPPED)
        try:
            for suffix in ("", "-leases") if store.endswith(".db") else ():
                with closing(sqlite3.connect(store + suffix, timeout=0)) as db:
                    db.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            owner.send_signal(signal.SIGCONT)
            await asyncio.sleep(0.01)
        else:
            return


@pytest.fixture
async def records(store):
    records = open_store(store, "stallwatch").records
    yield records
    await records.close()


class Double:
    """A real run's record, handed to a frozen process and an agent that cost little to start."""

    def __init__(self, gateway, records, inside):
        self._inside = inside
        self._gateway, self._records, self.processes = gateway, records, []

    async def __call__(self, *, frozen=True, task=False, stopping=None, **settings):
        supervisor, shown = self._gateway(**settings), asyncio.Queue()
        command = Command(STUBBORN if stopping else SLEEPER, on_output=shown.put_nowait)
        run = supervisor.start(hang if task else command, session="a")
        await (until(lambda: run.state == "running") if task else shown.get())
        if stopping:
            stopping(run, self._inside)
        self.row = await self._inside.row(supervisor, "a")
        if stopping:
            process_table.send(process_table.Identity(*self.row.details["agent"]), "SIGKILL")
        await supervisor.shutdown()
        self.row = dataclasses.replace(self.row, run_id="double", owner="double")
        self.owner, self.agent = self._start(SLEEPER), self._start(STUBBORN)
        if frozen:
            await freeze(self.owner)
        limits = {**self.row.details["limits"], "terminate_grace": 0}
        await self.amend(process=self.identity(self.owner), limits=limits)
        if not task:
            await self.amend(agent=self.identity(self.agent), keeper=None)

    async def amend(self, **details):
        details, revision = {**self.row.details, **details}, self.row.revision + 1
        self.row = dataclasses.replace(self.row, details=details, revision=revision)
        await self._records.write([self.row])

    @staticmethod
    def identity(process, *, earlier_by=0):
        pid, start = process_table.identify(process.pid)
        return [pid, start - earlier_by]

    def _start(self, argv):
        self.processes.append(subprocess.Popen(argv, stdout=subprocess.PIPE))
        self.processes[-1].stdout.readline()
        return self.processes[-1]

    def was_signalled(self):
        """With no grace, a stop has ended the agent by the time that `reap` returns."""
        return self.agent.poll() is not None


@pytest.fixture
def double(gateway, records, inside):
    double = Double(gateway, records, inside)
    yield double
    for process in double.processes:
        with process:
            process.kill()


async def test_a_dead_owners_run_is_lost_and_its_session_free(gateway, spawn, store, logs):
    owner, supervisor = spawn(TASK, store=store), gateway()
    await owner.says()
    assert await supervisor.reap() == []
    owner.kill()
    owner.wait()
    (record,) = await supervisor.reap()
    assert (record.session, record.state, record.liveness) == ("a", "lost", "exited")
    assert (await supervisor.record("a"), await supervisor.reap()) == (record, [])
    assert [entry["why"] for entry in logged(logs, "reaped")] == ["its owner is dead"]
    assert (await supervisor.run(answer, session="a", if_busy="reject")).ok


async def test_a_frozen_owners_silent_command_is_stopped_once_and_the_owner_agrees(
    gateway, spawn, store, later, logs
):
    owner, supervisor = spawn(COMMAND, store=store, lease_timeout=1000), gateway()
    pid = int(await owner.says())
    await freeze(owner, store)
    later(1700)
    assert (await supervisor.reap(), is_running(pid)) == ([], True)
    later(1900)
    one, two = await asyncio.gather(supervisor.reap(), gateway().reap())
    (record,) = one + two
    assert (record.state, record.reason, record.liveness) == ("timeout", "idle", "exited")
    assert (is_running(pid), len(logged(logs, "reaped"))) == (False, 1)
    assert await supervisor.record("a") == record
    owner.send_signal(signal.SIGCONT)
    assert await owner.says() == "timed_out idle exited timed_out"
    assert (await supervisor.record("a")).state == "timeout"


@one_store
async def test_what_a_dead_owner_left_running_is_stopped(gateway, double):
    await double()
    double.owner.kill()
    double.owner.wait()
    (record,) = await gateway().reap()
    assert (record.state, record.liveness) == ("lost", "exited")
    assert double.agent.wait(30) == -signal.SIGKILL


@one_store
@pytest.mark.parametrize(
    ("stopping", "seconds", "reason"),
    [
        (lambda run, inside: inside.time_out(run, "total"), 20, "total"),
        (lambda run, inside: run.cancel(), 1900, "idle"),
    ],
    ids=["timed out", "cancelled"],
)
async def test_a_command_whose_owner_froze_while_stopping_it_is_stopped(
    gateway, double, later, stopping, seconds, reason
):
    await double(stopping=stopping, terminate_grace=100)
    later(seconds)
    (record,) = await gateway().reap()
    assert (record.state, record.reason) == ("timeout", reason)
    assert double.agent.wait(30) == -signal.SIGKILL


@one_store
async def test_a_command_whose_owner_froze_as_it_began_is_not_active_for_ever(
    gateway, double, later, monkeypatch
):
    def watched(records, rows):
        written.extend(rows)
        return write(records, rows)

    written, write = [], SqliteRecords.write
    monkeypatch.setattr(SqliteRecords, "write", watched)
    await double()
    await double.amend(**{key: written[0].details[key] for key in ("agent", "due", "due_reason")})
    later(1700)
    assert await gateway().reap() == []
    later(1900)
    (record,) = await gateway().reap()
    assert (record.state, record.reason, record.liveness) == ("timeout", "idle", "unverifiable")


@one_store
@pytest.mark.parametrize(
    "options",
    [{"task": True}, {"idle_timeout": 0}, {"stopping": lambda run, inside: inside.complete(run)}],
    ids=["a task", "no limit", "completed"],
)
async def test_a_frozen_owners_run_that_cannot_be_stuck_is_left_alone(
    gateway, double, later, options
):
    await double(**options)
    later(10**6)
    assert (await gateway().reap(), double.was_signalled()) == ([], False)


@one_store
async def test_activity_that_a_frozen_owner_had_yet_to_write_is_allowed_for(
    gateway, double, inside
):
    await double()
    await double.amend(written=0, period=5, due=100)
    inside.set_reapers_uptime(lambda _: 104)
    assert await gateway().reap() == []
    await double.amend(written=95)
    inside.set_reapers_uptime(lambda _: 109)
    assert await gateway().reap() == []
    inside.set_reapers_uptime(lambda _: 111)
    assert len(await gateway().reap()) == 1


@one_store
async def test_an_owner_whose_loop_is_blocked_counts_as_frozen(
    gateway, double, later, while_it_waits
):
    await double(frozen=False)
    while_it_waits(answer)
    later(1900)
    assert [record.state for record in await gateway().reap()] == ["timeout"]


async def test_an_owner_that_writes_while_it_is_judged_keeps_its_run(
    gateway, double, later, while_it_waits
):
    await double(frozen=False)
    later(10**6)
    while_it_waits(double.amend)
    assert (await gateway().reap(), double.was_signalled()) == ([], False)


@one_store
async def test_an_owner_that_a_locked_store_kept_from_writing_gets_its_chance(
    gateway, double, later, store, while_it_waits, monkeypatch
):
    async def wait_for_the_owner():
        if lock.in_transaction:
            lock.rollback()
        else:
            await double.amend()

    await double(frozen=False)
    later(10**6)
    supervisor, write = gateway(record_retention=0), SqliteRecords.write
    await supervisor.record("a")
    with closing(sqlite3.connect(store, isolation_level=None)) as lock:
        lock.execute("BEGIN IMMEDIATE")  # Held until the reaper has waited, or tries to write.
        monkeypatch.setattr(SqliteRecords, "write", lambda *args: lock.rollback() or write(*args))
        while_it_waits(wait_for_the_owner)
        assert (await supervisor.reap(), double.was_signalled()) == ([], False)


@one_store
async def test_a_cancelled_reaper_still_stops_the_run_whose_record_it_ended(
    gateway, double, later, logs, monkeypatch
):
    async def finish_as_the_caller_leaves(*args):
        finished = await finish(*args)
        reaping.cancel()
        await asyncio.sleep(0.01)
        return finished

    await double()
    later(1900)
    finish = SqliteRecords.finish
    monkeypatch.setattr(SqliteRecords, "finish", finish_as_the_caller_leaves)
    reaping = asyncio.create_task(gateway().reap())
    await until(lambda: logged(logs, "reaped"))
    assert (reaping.cancelled(), double.agent.wait(30)) == (True, -signal.SIGKILL)


@one_store
async def test_a_step_of_the_wall_clock_reaps_nothing(gateway, double, monkeypatch):
    await double()
    wall = time.time
    monkeypatch.setattr(time, "time", lambda: wall() + 86400)
    assert (await gateway().reap(), double.was_signalled()) == ([], False)


@one_store
@pytest.mark.parametrize(("span", "due"), [("tool", 7200), ("waiting", 18000)])
async def test_the_deadline_on_record_honours_waits_and_quiet_tools(gateway, span, due, inside):
    async def agent():
        with current().tool("build", "2h") if span == "tool" else current().waiting("approval"):
            return (await inside.row(supervisor, "a")).details

    supervisor = gateway()
    details = (await supervisor.run(agent, session="a")).value
    assert details["due"] - details["written"] == pytest.approx(due, abs=60)


@one_store
@pytest.mark.parametrize("owner_is", ["frozen", "dead"])
async def test_a_pid_that_is_now_another_processs_gets_no_signal(gateway, double, later, owner_is):
    await double()
    gone = double.identity(double.agent, earlier_by=1)
    await double.amend(agent=gone, keeper=gone, **{"process": gone} if owner_is == "dead" else {})
    later(10**6)
    (record,) = await gateway().reap()
    assert record.state == ("lost" if owner_is == "dead" else "timeout")
    assert (record.liveness, double.was_signalled()) == ("unverifiable", False)


@pytest.mark.parametrize(
    ("differs", "patience"),
    [(0, 5400), (1, 120), (2, 5400)],
    ids=["host", "boot", "namespace"],
)
@one_store
async def test_a_record_from_elsewhere_is_lost_only_in_time_and_gets_no_signal(
    gateway, double, later, monkeypatch, differs, patience
):
    async def aged(records):
        return [dataclasses.replace(row, age=age) for row in await active(records)]

    await double()
    place = list(double.row.details["place"])
    place[differs] = "elsewhere"
    await double.amend(place=place)
    later(10**6)
    active, age = SqliteRecords.active, patience - 60
    monkeypatch.setattr(SqliteRecords, "active", aged)
    assert await gateway().reap() == []
    age = patience + 1
    (record,) = await gateway().reap()
    assert (record.state, record.liveness) == ("lost", "unverifiable")
    assert not double.was_signalled()


@one_store
async def test_a_supervisor_does_not_reap_its_own_runs(gateway):
    supervisor = gateway()
    run = supervisor.start(hang)
    await until(lambda: run.state == "running")
    assert (await supervisor.reap(), run.state) == ([], "running")


WATCHED_COMMAND = """
        shown = asyncio.Queue()
        going = supervisor.start(Command({argv!r}, on_output=shown.put_nowait), session="a")
        pid = int(await shown.get())
        await supervisor.record("a")
        {then}
        say(pid)
        states = [going.state]
        outcome = asyncio.create_task(going.wait())
        while not outcome.done():
            await asyncio.sleep(0)
            states.append(going.state)
        say(*dict.fromkeys(states))
"""


@one_store
@pytest.mark.parametrize(
    ("argv", "then", "states"),
    [(SLEEPER, "pass", "running timed_out"), (STUBBORN, "going.cancel()", "cancelled")],
    ids=["running", "cancelled"],
)
async def test_a_reap_changes_no_final_state(gateway, spawn, store, later, argv, then, states):
    owner = spawn(WATCHED_COMMAND.format(argv=argv, then=then), store=store, terminate_grace=2)
    await owner.says()
    await freeze(owner, store)
    later(1900)
    assert [record.state for record in await gateway().reap()] == ["timeout"]
    owner.send_signal(signal.SIGCONT)
    assert await owner.says() == states


@one_store
async def test_a_program_that_answers_the_reaper_with_status_0_has_still_timed_out(
    gateway, spawn, store
):
    argv = ["sh", "-c", "trap 'exit 0' TERM; echo $$; while sleep 0.1; do echo; done & wait"]
    body = WATCHED_COMMAND.format(argv=argv, then="pass").replace("int(await", "str(await")
    owner, supervisor = spawn(body, store=store, idle_timeout=1), gateway()
    await owner.says()
    await freeze(owner, store)
    while not await supervisor.reap():
        await asyncio.sleep(0.1)
    owner.send_signal(signal.SIGCONT)
    assert await owner.says() == "running timed_out"

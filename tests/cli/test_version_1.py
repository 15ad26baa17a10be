"""What the first format of the store holds can still be shown, reaped and continued."""

import dataclasses
import os
import shutil
from datetime import UTC, datetime

import pytest

from stallwatch import Command, SessionRecord, Supervisor
from stallwatch._cli.commands import continue_
from tests.store.fixtures import version_1
from tests.support import answer

REPO = "repo#14 \0\udc80"
STARTED = datetime(2025, 6, 15, 15, 5, 40, tzinfo=UTC)
SEEN = datetime(2025, 6, 15, 15, 6, 30, 500_000, tzinfo=UTC)
TASK = SessionRecord(None, "active", None, "live", STARTED, SEEN, "tool search")
COMMAND = SessionRecord(
    session=REPO,
    state="active",
    reason=None,
    liveness="live",
    started_at=STARTED,
    last_activity=SEEN,
    last_activity_desc="writing output",
    agent_session_id="0197-a1",
    cwd="/srv/repo",
    metadata={"title": "caf\xe9\0", "issue": 14},
    argv=["pi", "--mode", "rpc"],
    protocol="pi",
)
CHAT = dataclasses.replace(
    COMMAND, session="chat", state="timeout", reason="idle", liveness="unverifiable"
)


@pytest.fixture(autouse=True)
def _the_old_files(_a_home_of_its_own, monkeypatch):
    monkeypatch.setenv("STALLWATCH_RECORD_RETENTION", "off")
    for suffix in "", "-leases":
        shutil.copy(f"{version_1.PATH}{suffix}", os.environ["STALLWATCH_STORE"] + suffix)


async def test_a_supervisor_reads_and_reaps_it():
    async with Supervisor() as supervisor:
        assert [await supervisor.record(name) for name in ("chat", REPO)] == [CHAT, COMMAND]
        lost = [
            dataclasses.replace(record, state="lost", liveness="unverifiable")
            for record in (COMMAND, TASK)
        ]
        assert await supervisor.reap() == lost
        assert await supervisor.record(REPO) == lost[0]


def test_status_shows_all_of_it(cli):
    times = {
        "started_at": "2025-06-15T15:05:40.000000+00:00",
        "last_activity": "2025-06-15T15:06:30.500000+00:00",
    }
    assert cli.records() == [dataclasses.asdict(each) | times for each in (COMMAND, TASK, CHAT)]
    assert cli("status").out.count("active (owner silent)") == 2


def test_continue_finds_the_command_and_its_limits(cli, monkeypatch):
    async def supervise(context, command, session, *, kept, **_):
        asked.append((command, kept))
        return 0

    asked = []
    monkeypatch.setattr(continue_, "supervise", supervise)
    monkeypatch.setattr(
        os.path, "isdir", lambda path, real=os.path.isdir: path == "/srv/repo" or real(path)
    )
    assert cli("continue", "chat").status == 0
    command = Command(
        COMMAND.argv, protocol="pi", prompt="Fix the tests", resume="0197-a1", cwd="/srv/repo"
    )
    assert asked == [(command, version_1.COMMAND["limits"])]


@pytest.mark.parametrize(
    ("agent", "old"),
    [(answer, version_1.TASK), (Command(["true"]), version_1.COMMAND)],
    ids=["task", "command"],
)
async def test_each_of_its_keys_is_still_written(agent, old, inside):
    async with Supervisor() as supervisor:
        await supervisor.run(agent, session="new")
        row = await inside.row(supervisor, "new")
    assert row.details.keys() >= old.keys()

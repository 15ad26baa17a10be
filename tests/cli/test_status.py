import asyncio
import dataclasses
import json
import os
import signal
from datetime import UTC, datetime

from stallwatch import SessionRecord, Settings, Supervisor
from stallwatch._store import open_store
from stallwatch._store.base import PAGE
from tests.store.redis_server import RedisServer
from tests.support import started, until


def test_the_json_is_a_list_of_session_records(cli):
    assert cli.records() == []
    before = datetime.now(UTC)
    cli("run", "--session", "s", "--", "false")
    (record,) = cli.records()
    assert list(record) == [field.name for field in dataclasses.fields(SessionRecord)]
    assert (record["state"], record["reason"], record["argv"]) == ("failed", "exited", ["false"])
    assert before <= datetime.fromisoformat(record["started_at"]) <= datetime.now(UTC)


async def test_escape_codes_in_names_and_activity_do_not_reach_the_terminal(cli):
    nasty = "a\x1b]0;title\x07\x9b2J\r\n\u202e\x7fz"
    async with Supervisor() as supervisor:
        _, puppet = await started(supervisor, session=nasty)
        await until(lambda: puppet.tracker)
        puppet.tracker.touch(nasty)
        await supervisor.record(nasty)
        table = (await asyncio.to_thread(cli, "status")).out
        as_json = (await asyncio.to_thread(cli, "status", "--json")).out
    _, row = table.splitlines()
    assert row.startswith(r"a\x1b]0;title\x07")
    assert row.endswith("2J z")
    assert (table + as_json).replace("\n", "").isprintable()
    assert json.loads(as_json)[0]["session"] == nasty


async def test_sessions_in_use_come_first_and_the_columns_line_up(cli):
    async with Supervisor() as supervisor, supervisor.lock("日本"):
        await asyncio.to_thread(cli, "run", "--session", "later", "--", "echo")
        heading, first, second = (await asyncio.to_thread(cli, "status")).out.splitlines()
    assert heading.split() == ["SESSION", "STATE", "AGE", "IDLE", "LAST", "ACTIVITY"]
    assert first.startswith("日本     idle  ")
    assert second.startswith("later    completed  ")
    assert second[heading.index("IDLE") :] == "-     writing output"


async def test_a_list_of_several_pages_is_one_json_document_with_the_newest_first(cli):
    async with Supervisor() as supervisor:
        await supervisor.run(asyncio.sleep, 0, session="0", metadata={"text": ["\xe9\n\x7f", {}]})
    records = open_store(Settings().store, "").records
    first = await records.latest("0")
    await records.write(
        [
            dataclasses.replace(
                first, run_id=str(n), session=str(n), details={**first.details, "started_at": -n}
            )
            for n in range(2 * PAGE, 0, -1)
        ]
    )
    await records.close()
    text = (await asyncio.to_thread(cli, "status", "--json")).out
    assert [each["session"] for each in json.loads(text)] == [str(n) for n in range(2 * PAGE + 1)]
    assert text == json.dumps(json.loads(text), indent=2) + "\n"


def test_a_redis_that_may_evict_keys_is_warned_of_in_words(cli, tmp_path, monkeypatch):
    with RedisServer(tmp_path, "--maxmemory-policy", "allkeys-lfu") as server:
        monkeypatch.setenv("STALLWATCH_STORE", server.url)
        (line,) = cli("status").err.splitlines()
    assert line.endswith("its maxmemory-policy is allkeys-lfu. Set that to noeviction.")


def test_a_frozen_or_dead_owners_run_does_not_look_healthy(cli):
    owner, _ = cli.hanging("s")
    assert cli("status", "s").out.splitlines()[1].split()[:2] == ["s", "active"]
    owner.send_signal(signal.SIGSTOP)
    os.waitpid(owner.pid, os.WUNTRACED)
    assert "active (owner frozen)" in cli("status").out
    owner.kill()
    owner.wait()
    assert "lost (owner dead)" in cli("status").out
    assert cli.record("s")["state"] == "lost"
    assert "Reaped s" in cli("reap").out  # So `status` had changed nothing.


def test_watch_follows_changes_until_nobody_reads(cli):
    watcher = cli.start("status", "--watch", "--json")
    assert watcher.stdout.readline() == b"[]\n"
    cli("run", "--session", "s", "--", "true")
    assert next(filter(None, map(json.loads, watcher.stdout)))[0]["session"] == "s"
    watcher.stdout.close()
    assert (watcher.wait(30), watcher.stderr.read()) == (0, b"")


def test_watching_the_status_reaps_nothing(cli):
    owner, _ = cli.hanging("s")
    owner.kill()
    owner.wait()
    watcher = cli.start("status", "--watch", "--json")
    for _ in range(3):  # By the third, a gateway would have swept the store.
        watcher.stdout.readline()
    assert cli("reap").out.startswith("Reaped s as lost")

import asyncio
import errno
import os
import signal
import sqlite3
import time
from contextlib import closing

from tests.cli.support import until
from tests.support import started
from tests.support import until as eventually
from tests.workers.process.support import is_running

NO_WAITS = ["--interrupt-grace", "0", "--terminate-grace", "0", "--kill-wait", "0"]


def freeze(owner):
    """At a moment when it holds no lock on the store."""
    while True:
        owner.send_signal(signal.SIGSTOP)
        os.waitpid(owner.pid, os.WUNTRACED)
        try:
            for suffix in "", "-leases":
                path = os.environ["STALLWATCH_STORE"] + suffix
                with closing(sqlite3.connect(path, timeout=0)) as db:
                    db.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            owner.send_signal(signal.SIGCONT)
            time.sleep(0.01)
        else:
            return


def test_cancel_returns_once_the_run_has_stopped(cli):
    owner, pid = cli.hanging("s")
    assert cli("cancel", "s") == (0, "Cancelled s.\n", "")
    assert not is_running(pid)
    assert cli.record("s")["state"] == "cancelled"
    assert owner.wait(30) == 143
    assert cli("cancel", "s").out == "Nothing is running in s; its last run ended as cancelled.\n"


def test_cancel_says_so_if_the_owner_is_frozen_and_reaps_it_if_dead(cli, inside):
    owner, pid = cli.hanging("s", *NO_WAITS)
    freeze(owner)
    line = cli.refusal(1, "cancel", "s")
    assert f"not confirmed: its owner (pid {owner.pid} " in line
    assert line.endswith("is frozen.")
    assert is_running(pid)
    owner.kill()
    owner.wait()
    until(lambda: not is_running(pid))
    # The tree of a dead owner has usually gone before anyone could see how it went.
    inside.around_the_reapers_stop(lambda stop: False)
    assert "Reaped s as lost" in cli("cancel", "s").err
    said = "Nothing is known to be running in s; its last run ended as lost.\n"
    assert until(lambda: cli("cancel", "s") == (0, said, ""))


async def test_cancel_does_not_call_an_abandoned_agent_stopped(cli, make):
    _, puppet = await started(make(real_time=True, interrupt_grace=0), stubborn=True, session="s")
    await eventually(lambda: puppet.tracker)
    line = await asyncio.to_thread(cli.refusal, 1, "cancel", "s")
    puppet.finish()
    assert "may still be running" in line


def test_ctrl_c_does_not_cut_short_the_reaping_that_comes_first(cli, inside):
    def interrupted(stop):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)  # For a command that does not wait to show it.
        return stop()

    owner, pid = cli.hanging("s")
    freeze(owner)
    inside.set_reapers_uptime(lambda _: 1e12)
    inside.around_the_reapers_stop(interrupted)
    result = cli("cancel", "s")
    assert (result.status, is_running(pid)) == (130, False)
    assert "Reaped s as timeout" in result.err


def test_reap_stops_a_frozen_owners_silent_command_and_the_owner_agrees(cli, inside):
    owner, pid = cli.hanging("s")
    freeze(owner)
    inside.set_reapers_uptime(lambda _: 1e12)
    assert cli("reap").out.startswith("Reaped s as timeout: its owner is frozen")
    assert not is_running(pid)
    owner.send_signal(signal.SIGCONT)
    assert owner.wait(30) == 124
    assert cli("reap") == (0, "", "")


def test_the_reaper_daemon_outlasts_an_outage_of_redis(cli, redis_server, monkeypatch):
    monkeypatch.setenv("AGENT_CHECK_INTERVAL_MINUTES", "0.002")
    owner, _ = cli.hanging("s")
    redis_server.stop(keep_data=True)
    owner.kill()
    daemon = cli.start("reap", "--watch")
    assert b"Cannot use the store redis://***@" in daemon.stderr.readline()
    redis_server.start()
    assert daemon.stdout.readline().startswith(b"Reaped s as lost")
    assert daemon.stderr.readline() == b"stallwatch: The store works again.\n"
    daemon.terminate()
    assert daemon.wait(30) == 0


def test_a_run_on_redis_can_be_seen_cancelled_and_continued(cli, redis_server):
    _, pid = cli.hanging("s")
    assert cli.record("s")["state"] == "active"
    assert cli("cancel", "s").status == 0
    assert not is_running(pid)
    assert cli("continue", "s", "--idle-timeout", "0.1").status == 124
    assert "timeout (idle)" in cli("status").out


def test_a_fault_of_the_system_is_one_line_and_does_not_end_the_daemon(cli, monkeypatch, inside):
    def here():
        if len(scans) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        scans.append(None)
        raise OSError(errno.EMFILE, "Too many open files")

    scans = []
    cli.hanging("s")
    inside.instead_of_the_reapers_look_at_an_owner(here)
    monkeypatch.setenv("AGENT_CHECK_INTERVAL_MINUTES", "0.0002")
    assert "Too many open files" in cli.refusal(1, "reap")
    assert "Too many open files (trying again)" in cli.refusal(0, "reap", "--watch")

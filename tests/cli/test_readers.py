"""Whatever reads the output of `run` may be slow, gone or broken."""

import hashlib
import os
import subprocess
import sys
from datetime import datetime

import pytest

from tests.cli.support import sh, until
from tests.workers.process.support import is_running, linux_only


def test_a_slow_reader_holds_the_child_back_and_loses_nothing(cli):
    last = 2_000_000
    process = cli.start("run", "--session", "s", "--idle-timeout", "2", "--", "seq", last)
    process.stdout.peek(1)

    def has_waited_past_its_limit():
        record = cli.record("s")
        assert record["state"] == "active"
        begun, seen = map(datetime.fromisoformat, (record["started_at"], record["last_activity"]))
        return (seen - begun).total_seconds() > 3

    until(has_waited_past_its_limit)
    assert cli.record("s")["last_activity_desc"] == "waiting for its output to be read"
    out = process.stdout.read()
    assert (process.wait(), process.stderr.read()) == (0, b"")
    expected = subprocess.check_output(["seq", str(last)])
    assert hashlib.sha256(out).digest() == hashlib.sha256(expected).digest()


def test_a_hung_child_is_stopped_while_nobody_reads(cli):
    script = "echo $$ >&2; head -c 1000000 /dev/zero; exec sleep 60"
    process = cli.start("run", "--idle-timeout", "1.5", *sh(script))
    pid = int(process.stderr.readline())
    assert process.stderr.readline().startswith(b"stallwatch: Timed out")
    assert not is_running(pid)
    assert (len(process.stdout.read()), process.wait()) == (1_000_000, 124)


def test_sigterm_ends_a_run_whose_reader_never_reads(cli):
    process = cli.start("run", "--session", "s", "--", "yes")
    process.stdout.peek(1)
    process.terminate()
    assert process.wait(30) == 143


def test_a_closed_reader_gives_the_child_its_sigpipe(cli):
    process = cli.start("run", "--", "yes")
    process.stdout.readline()
    process.stdout.close()
    assert (process.wait(30), process.stderr.read()) == (141, b"")


@linux_only
def test_a_child_that_outlives_its_reader_is_idle_only_once_it_stops_writing(cli):
    work = "for i in $(seq 30); do echo; sleep 0.1; done"
    script = f"trap '' PIPE; exec 2>/dev/null; {work}; touch worked; exec sleep 60"
    process = cli.start("run", "--idle-timeout", "2", *sh(script))
    process.stdout.close()
    assert (process.wait(40), os.listdir()) == (124, ["worked"])


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_output_that_cannot_be_written_is_a_failure(cli):
    with open("/dev/full", "wb") as full:
        process = cli.start("run", "--", "echo", "hi", stdout=full)
    assert process.stderr.read() == b"stallwatch: Output was lost: No space left on device.\n"
    assert process.wait() == 125

"""Commands whose progress shows in their files."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import shutil
import threading
import time

import pytest

from stallwatch import Command, Limits
from tests.support import ending, logged, until
from tests.workers.process.support import Output

LIMITS = Limits(idle_timeout=100, idle_warning=0, notify_interval=0, poll_interval=10)
WRITER = "echo; for n in $(seq 30); do sleep 0.1; echo > file; done"


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "tree/deep").mkdir(parents=True)
    (tmp_path / "tree/deep/file").touch()
    return tmp_path / "tree"


@pytest.fixture
def silent(supervisor, clock, tree):
    async def start(watch=".", limits=LIMITS, on=supervisor):
        run = on.start(Command(["sleep", "60"], cwd=tree, watch=watch), limits=limits)
        await clock.advance(1)
        return run

    return start


@pytest.fixture
def reading(monkeypatch, tree):
    """Replaces the reading of the directory `deep`."""
    real = os.scandir

    def replace(instead):
        def scandir(path):
            return instead(lambda: real(path)) if path == str(tree / "deep") else real(path)

        monkeypatch.setattr(os, "scandir", scandir)

    yield replace
    monkeypatch.setattr(os, "scandir", real)


CHANGES = {
    "written": lambda file: file.write_text("more"),
    "created": lambda file: file.with_name("new").touch(),
    "renamed": lambda file: file.rename(file.with_name("other")),
    "deleted": lambda file: file.unlink(),
    "given an old date": lambda file: (file.write_text("more"), os.utime(file, (0, 0))),
    "given a future date": lambda file: os.utime(file, (4e9, 4e9)),
    "removed with its folder": lambda file: shutil.rmtree(file.parent),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_a_change_is_progress_once(silent, clock, tree, change):
    run = await silent("deep")
    CHANGES[change](tree / "deep/file")
    await clock.advance(150)
    assert run.state == "running"
    await clock.advance(60)
    outcome = await run.wait()
    assert ending(outcome) == ("timed_out", "idle")
    assert outcome.activity.last_activity_desc == "changing files"


async def test_a_change_counts_from_when_it_was_made(make, tree):
    command = Command(["sh", "-c", "sleep 0.3; : > file; sleep 60"], cwd=tree, watch="file")
    outcome = await make(real_time=True).run(command, limits=Limits(idle_timeout=2))
    assert 2.25 < outcome.elapsed < 3.8


async def test_a_stamp_from_a_clock_that_is_fast_counts_once(silent, clock, tree, monkeypatch):
    monkeypatch.setattr(time, "time", lambda real=time.time: real() - 3600)
    run = await silent()
    await clock.advance(210)
    assert run.state == "timed_out"


async def test_files_are_read_off_the_loop_and_only_when_a_limit_is_due(silent, clock, reading):
    threads = []
    reading(lambda real: threads.append(threading.current_thread()) or real())
    await silent()
    await clock.advance(98)
    assert threads == []
    await clock.advance(2)
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()


async def test_a_change_puts_off_the_warning(silent, clock, tree, events):
    await silent(limits=Limits(idle_timeout=100, idle_warning=40))
    (tree / "new").touch()
    await clock.advance(70)
    assert "idle_warning" not in [event.kind for event in events]
    await clock.advance(20)
    assert "idle_warning" in [event.kind for event in events]


async def test_no_link_is_followed_out_of_the_tree(silent, clock, tree, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").touch()
    (tree / "folder").symlink_to(tmp_path / "outside")
    (tree / "link").symlink_to(tmp_path / "outside/file")
    run = await silent()
    (tmp_path / "outside/file").write_text("more")
    await clock.advance(100)
    assert run.state == "timed_out"


async def test_the_store_is_not_the_agents_work(make, tree):
    supervisor = make(real_time=True, store=str(tree / "store.db"))
    command = Command(["sleep", "60"], watch=tree)
    limits = Limits(idle_timeout=0.5, total_timeout=10)
    assert (await supervisor.run(command, session="a", limits=limits)).reason == "idle"


async def test_a_slow_scan_is_waited_for(silent, clock, tree, reading):
    free = threading.Event()
    reading(lambda real: free.wait(30) and real())
    run = await silent()
    (tree / "deep/file").write_text("more")
    await clock.advance(102)
    free.set()
    await until(lambda: run.activity.last_activity_desc == "changing files")
    await clock.advance(50)
    assert run.state == "running"


async def test_a_path_that_hangs_hides_neither_a_stall_nor_another_path(
    silent, clock, tree, reading, logs
):
    free = threading.Event()
    reading(lambda real: free.wait(30) and real())
    run = await silent(["deep", "file"])
    (tree / "file").touch()
    await clock.advance(150)
    assert run.state == "running"
    await clock.advance(60)
    free.set()
    assert run.state == "timed_out"
    assert logged(logs, "search_unfinished")


async def test_an_endless_scan_is_given_up_after_four_limits(silent, clock, reading):
    def endless(real):
        with real() as entries:
            slowly = (time.sleep(0.001) or each for each in itertools.cycle(list(entries)))
        return contextlib.nullcontext(slowly)

    reading(endless)
    run = await silent(limits=Limits(idle_timeout=4, idle_warning=0))
    for _ in range(17):
        await clock.advance(1)
        await asyncio.sleep(0.02)
    assert run.state == "running"
    await clock.advance(4)
    assert run.state == "timed_out"


async def test_while_the_loop_is_blocked_only_the_stuck_command_is_stopped(make, tree):
    supervisor, runs = make(real_time=True), []
    for script, folder in (WRITER, tree), ("echo; exec sleep 60", tree / "deep"):
        output = Output()
        command = Command(["sh", "-c", script], cwd=folder, watch=".", on_output=output)
        runs.append(supervisor.start(command, limits=Limits(idle_timeout=1)))
        await output.line()
    time.sleep(3)
    assert runs[1].state == "timed_out"
    assert (await runs[0].wait()).ok


def test_one_path_or_several_are_kept_by_replace(tree):
    assert dataclasses.replace(Command(["make"], watch=tree), prompt="").watch == (str(tree),)


@pytest.mark.parametrize("watch", [7, b".", [None], "", "a\0"])
def test_what_is_no_path_is_refused(watch):
    with pytest.raises((TypeError, ValueError), match="a path to watch"):
        Command(["make"], watch=watch)


async def test_under_observe_only_a_change_lets_the_next_verdict_be_told(
    make, silent, clock, tree, events
):
    def told():
        return [event.reason for event in events if event.kind == "would_time_out"]

    run = await silent(on=make(observe_only=True))
    await clock.advance(500)
    assert told() == ["idle"]
    (tree / "deep/file").write_text("more")
    await clock.advance(500)
    assert told() == ["idle", "idle"]
    assert run.state == "running"

"""A process that the turn reads or waits for is stopped. One that is kept for later goes on."""

import asyncio
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from subprocess import PIPE, Popen

import pytest

from tests.ownership.support import stop
from tests.support import a_thread_is_in, hang, until
from tests.workers.process.support import is_running, linux_only

pytestmark = [
    pytest.mark.usefixtures("instrumented"),
    pytest.mark.skipif(sys.platform == "win32", reason="it uses sh"),
]


@pytest.fixture
def shell(closing):
    async def end(process):
        process.stdin.close()
        await process.communicate()

    async def shell(line):
        process = await asyncio.create_subprocess_shell(line, stdin=PIPE, stdout=PIPE)
        closing.push_async_callback(end, process)
        return process

    return shell


@pytest.mark.parametrize("reader", ["the agent", "a task that feeds it"])
async def test_one_whose_output_is_being_read_is_stopped(bench, shell, tasks, reader):
    pids = []

    async def pump(stream, lines):
        async for line in stream:
            lines.put_nowait(line)

    async def agent():
        process, lines = await shell("echo $$; exec cat"), asyncio.Queue()
        if reader != "the agent":
            tasks.start(pump(process.stdout, lines))
        while True:
            pids.append(int(await (lines.get() if tasks else process.stdout.readline())))

    assert (await stop(bench, bench.start(agent), lambda: pids)).liveness == "exited"
    assert not is_running(pids[0])


async def test_one_that_a_sync_agent_is_reading_is_stopped(bench, closing):
    processes = []

    def agent():
        processes.append(process := Popen(["cat"], stdin=PIPE, stdout=PIPE, text=True))
        closing.push(process)
        return list(process.stdout)

    outcome = await stop(bench, bench.start(agent), lambda: a_thread_is_in("readinto"))
    assert outcome.liveness == "exited"
    assert not is_running(processes[0].pid)


@linux_only
async def test_a_shells_background_child_that_holds_the_pipe_is_stopped(bench, shell):
    pids = []

    async def agent():
        process = await shell("sleep 45 & echo $$ $!")
        pids.extend(map(int, (await process.stdout.readline()).split()))
        await process.stdout.read()

    outcome = await stop(bench, bench.start(agent), lambda: pids and not is_running(pids[0]))
    if has_survived := is_running(pids[1]):
        os.kill(pids[1], signal.SIGKILL)
    # uvloop gives a process sockets in place of pipes, and who holds those cannot be found.
    expected = ("unverifiable", True) if os.environ["TESTS_UVLOOP"] else ("exited", False)
    assert (outcome.liveness, has_survived) == expected


@pytest.mark.parametrize("beside", ["nothing", "a watcher"])
async def test_one_that_is_kept_serves_the_next_chat(bench, shell, tasks, beside):
    kept, replies = [], []

    async def ask():
        if not kept:
            kept.append(await shell("exec cat"))
            beside == "nothing" or tasks.start(kept[0].wait())
        kept[0].stdin.write(b"hello\n")
        replies.append(await kept[0].stdout.readline())

    async def agent():
        await ask()
        await hang()

    outcome = await stop(bench, bench.start(agent), lambda: replies)
    await bench.run(ask)
    assert replies == [b"hello\n"] * 2
    assert any(name.startswith("process ") for name in outcome.left_running)


async def test_so_does_one_whose_reader_hands_out_replies_on_queues(bench, shell, tasks):
    class Client:
        process, replies = None, None

        async def read(self):
            async for line in self.process.stdout:
                self.replies.put_nowait(line)

        async def ask(self, line):
            if self.process is None:
                self.process = await shell("exec cat")
                tasks.start(self.read())
            replies = self.replies = asyncio.Queue()
            self.process.stdin.write(line)
            return await replies.get()

    client = Client()
    await stop(bench, bench.start(client.ask, b""), lambda: tasks)
    assert (await bench.run(client.ask, b"hello\n")).value == b"hello\n"


async def test_so_does_one_that_is_kept_in_an_exit_stack(bench, closing):
    kept = []

    async def agent():
        kept.append(closing.enter_context(Popen(["cat"], stdin=PIPE, stdout=PIPE, bufsize=0)))
        await hang()

    await stop(bench, bench.start(agent), lambda: kept)
    kept[0].stdin.write(b"hello\n")
    assert kept[0].stdout.readline() == b"hello\n"


async def test_a_job_in_a_process_pool_keeps_the_run_live_until_it_ends(bench, closing, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    pool = closing.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
    jobs = []

    async def agent():
        jobs.append(pool.submit(os.open, fifo, os.O_RDONLY))
        await asyncio.wrap_future(jobs[0])

    run = bench.start(agent)
    await bench.reach(run, lambda: jobs and jobs[0].running())
    run.cancel()
    await bench.clock.advance("1h")
    liveness = (await bench.outcome(run)).liveness
    closing.callback(os.close, os.open(fifo, os.O_RDWR))
    assert liveness == "live"
    await until(lambda: run.liveness == "exited")

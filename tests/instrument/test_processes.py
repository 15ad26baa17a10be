"""The subprocesses that a run waits for or holds, and those that it only starts."""

import asyncio
import contextlib
import copy
import inspect
import pickle
import subprocess
import sys
import threading
import time
import weakref
from subprocess import PIPE, Popen

import psutil
import pytest

from stallwatch import Command, Stalled, current
from stallwatch._workers.process.adopted import AdoptedProcess
from tests.instrument.clients import in_sdk_group
from tests.instrument.threads import in_thread
from tests.support import a_thread_is_in, hang, until

pytestmark = [
    pytest.mark.usefixtures("instrumented"),
    pytest.mark.skipif(sys.platform == "win32", reason="it uses sh"),
]


class Family:
    """A shell that waits for a child of its own."""

    def __init__(self, directory, first=""):
        self._file = directory / "pids"
        self.argv = ["sh", "-c", f'{first}sleep 60 & echo $$ $! > "$0"; wait', str(self._file)]
        self._members = []

    def is_ready(self):
        if not self._members and self._file.exists():
            self._members = [psutil.Process(int(pid)) for pid in self._file.read_text().split()]
        return bool(self._members)

    def alive(self):
        found = []
        for member in self._members:
            with contextlib.suppress(psutil.NoSuchProcess):
                if member.is_running() and member.status() != psutil.STATUS_ZOMBIE:
                    found.append(member)
        return found


@pytest.fixture
def family(tmp_path, request):
    family = Family(tmp_path, getattr(request, "param", ""))
    yield family
    for member in family.alive():
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()


@pytest.fixture
async def popen():
    """Starts processes that the test ends and reaps."""
    started = []
    yield lambda *args, **kwargs: started.append(Popen(*args, **kwargs)) or started[-1]
    for process in started:
        with process:
            process.kill()


def in_run(argv):
    subprocess.run(argv, capture_output=True)


def in_wait(argv):
    Popen(argv).wait()


def in_communicate(argv):
    Popen(argv, stdout=PIPE).communicate()


def in_a_block(argv):
    with Popen(argv):
        current().sleep_blocking(60)


def in_a_block_that_kills(argv):
    with Popen(argv) as process:
        try:
            current().sleep_blocking(60)
        finally:
            process.kill()


def in_wait_after_the_interrupt(argv):
    process = Popen(argv)
    try:
        current().sleep_blocking(60)
    finally:
        process.wait()


async def in_a_job(argv):
    await asyncio.to_thread(in_run, argv)


async def in_async_communicate_that_kills(argv):
    process = await asyncio.create_subprocess_exec(*argv, stdout=PIPE)
    try:
        await process.communicate()
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def stop_when_ready(bench, agent, family):
    run = bench.start(agent, family.argv)
    await bench.reach(run, family.is_ready)
    await asyncio.sleep(0.05)  # The shell can be ready before its parent has begun to wait.
    return await bench.time_out(run, family.is_ready)


@pytest.mark.parametrize(
    "agent",
    [
        in_run,
        in_wait,
        in_communicate,
        in_a_block,
        in_wait_after_the_interrupt,
        in_a_job,
    ],
)
async def test_a_process_that_the_run_waits_for_is_stopped_with_its_child(bench, family, agent):
    assert (await stop_when_ready(bench, agent, family)).liveness == "exited"
    assert not family.alive()


async def test_an_asyncio_process_that_the_run_waits_for_is_stopped_with_its_child(bench, family):
    processes = []

    async def agent(argv):
        processes.append(await asyncio.create_subprocess_exec(*argv))
        await processes[0].wait()

    assert (await stop_when_ready(bench, agent, family)).liveness == "exited"
    assert not family.alive()
    assert await processes[0].wait() < 0  # Nor may the loop close before asyncio has heard of it.


@pytest.mark.parametrize("agent", [in_a_block_that_kills, in_async_communicate_that_kills])
async def test_an_agent_that_kills_its_process_first_leaves_no_orphan(
    bench, family, agent, monkeypatch
):
    def slow_stop(self, begun, stop=AdoptedProcess._stop):
        time.sleep(0.1)
        stop(self, begun)

    monkeypatch.setattr(AdoptedProcess, "_stop", slow_stop)
    assert (await stop_when_ready(bench, agent, family)).liveness == "exited"
    assert not family.alive()


@pytest.mark.parametrize("family", ["trap '' TERM; "], indirect=True)
async def test_a_thread_that_is_freed_only_by_sigkill_is_exited(make, family):
    supervisor = make(real_time=True, interrupt_grace=0.05, terminate_grace=0.2)
    run = supervisor.start(in_run, family.argv)
    await until(family.is_ready)
    run.cancel()
    assert (await run.wait()).liveness == "exited"


async def test_a_process_that_is_adopted_in_several_ways_is_stopped_once(
    bench, family, monkeypatch
):
    stops = []

    def counted(self, begun, stop=AdoptedProcess._stop):
        stops.append(self.pid)
        stop(self, begun)

    def agent(argv):
        with Popen(argv) as process:
            current().adopt(process)
            process.communicate()

    monkeypatch.setattr(AdoptedProcess, "_stop", counted)
    await stop_when_ready(bench, agent, family)
    assert len(stops) == 1


async def test_an_explicit_adoption_outlasts_a_wait(bench, family, popen):
    async def agent(argv):
        current().adopt(process := popen(argv))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0)
        await hang()

    await stop_when_ready(bench, agent, family)
    assert not family.alive()


@pytest.mark.parametrize("how", ["only started", "waited for earlier", "watched by a thread"])
async def test_a_process_that_may_be_shared_survives_the_run(bench, family, popen, how):
    async def agent(argv):
        process = popen(argv)
        if how == "waited for earlier":
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0)
        elif how == "watched by a thread":
            in_thread(process.wait)
        await hang()

    assert (await stop_when_ready(bench, agent, family)).liveness == "exited"
    assert len(family.alive()) == 2


async def test_a_server_on_stdio_goes_on_serving_other_runs(bench):
    servers, answers = [], []

    async def ask(line):
        if not servers:
            servers.append(await asyncio.create_subprocess_exec("cat", stdin=PIPE, stdout=PIPE))
        servers[0].stdin.write(line)
        return await servers[0].stdout.readline()

    async def ask_and_hang():
        answers.append(await ask(b"first\n"))
        await hang()

    outcome = await bench.time_out(bench.start(ask_and_hang), lambda: answers)
    assert outcome.left_running == ("process cat",)
    assert (await bench.run(ask, b"second\n")).value == b"second\n"
    await servers[0].communicate(b"")


@in_sdk_group
async def test_an_mcp_server_that_a_run_connected_to_survives_it(bench, family):
    from mcp import StdioServerParameters, stdio_client

    server = StdioServerParameters(command=family.argv[0], args=family.argv[1:])
    tasks, close = [], asyncio.Event()

    async def keep_connected():
        async with stdio_client(server, subprocess.DEVNULL):
            await close.wait()

    async def agent(argv):
        tasks.append(asyncio.create_task(keep_connected()))
        await hang()

    await stop_when_ready(bench, agent, family)
    assert len(family.alive()) == 2
    for member in family.alive():
        member.kill()
    close.set()
    await tasks[0]


async def test_clean_up_commands_work_after_the_interrupt(bench):
    argv, said = ["sh", "-c", "sleep 0.1; echo clean"], []

    async def agent():
        try:
            said.append(b"")
            await hang()
        finally:
            said.append(await asyncio.to_thread(subprocess.check_output, argv))
            process = await asyncio.create_subprocess_exec(*argv, stdout=PIPE)
            said.append((await process.communicate())[0])

    await bench.time_out(bench.start(agent), lambda: said)
    assert said == [b"", b"clean\n", b"clean\n"]


async def test_one_that_is_being_started_as_the_stop_comes_is_stopped(bench, family):
    class SlowToStart(Popen):
        def _execute_child(self, *args):
            super()._execute_child(*args)
            while not current().interrupted:
                time.sleep(0.002)

    run = bench.start(lambda: SlowToStart(family.argv).wait())
    await until(family.is_ready)
    run.cancel()
    await until(lambda: not family.alive(), patience=10)
    assert (await bench.outcome(run)).liveness == "exited"


async def test_one_that_is_being_started_as_its_tool_is_cut_is_stopped(bench, family):
    class SlowToStart(Popen):
        def _execute_child(self, *args):
            super()._execute_child(*args)
            with contextlib.suppress(Stalled):
                current().sleep_blocking(60)

    def agent():
        with contextlib.suppress(Stalled), current().tool("build", idle_timeout=1):
            SlowToStart(family.argv).wait()

    run = bench.start(agent)
    await until(family.is_ready)
    await bench.clock.advance(1)
    await until(lambda: not family.alive(), patience=10)
    assert (await bench.outcome(run)).state == "completed"


async def test_a_clean_up_command_works_after_its_tool_is_cut(bench):
    def agent():
        with contextlib.suppress(Stalled), current().tool("build", idle_timeout=1):
            try:
                said.append(b"")
                current().sleep_blocking(60)
            finally:
                said.append(subprocess.check_output(["sh", "-c", "sleep 0.1; echo clean"]))

    said = []
    run = bench.start(agent)
    await until(lambda: said)
    await bench.clock.advance(1)
    await bench.outcome(run)
    assert said == [b"", b"clean\n"]


@pytest.mark.parametrize("by", ["a stop", "a step limit"])
async def test_so_does_one_that_is_waited_for_only_once_it_has_begun(bench, by):
    class SlowToStart(Popen):
        def _execute_child(self, *args):
            begun.set()
            while not a_thread_is_in("join"):
                time.sleep(0.002)
            super()._execute_child(*args)

    def clean_up():
        codes.append(SlowToStart(["sleep", "0.1"]).wait())

    async def agent():
        with contextlib.suppress(Stalled), current().tool("build", idle_timeout=1):
            try:
                await hang()
            finally:
                (thread := threading.Thread(target=clean_up)).start()
                begun.wait()
                await asyncio.to_thread(thread.join)

    codes, begun = [], threading.Event()
    run = bench.start(agent)
    await bench.reach(run, lambda: run.activity.current_tool)
    run.cancel() if by == "a stop" else await bench.clock.advance(1)
    await bench.outcome(run)
    assert codes == [0]


async def test_work_that_a_cut_has_spared_still_starts_processes_for_the_run(bench, family):
    async def agent():
        with contextlib.suppress(Stalled), current().tool("build", idle_timeout=1):
            await asyncio.shield(task := asyncio.create_task(build()))
        resumed.set()
        await task

    async def build():
        await resumed.wait()
        await in_a_job(family.argv)

    resumed = asyncio.Event()
    run = bench.start(agent)
    await bench.reach(run, lambda: run.activity.current_tool)
    await bench.clock.advance(1)
    await bench.reach(run, family.is_ready)
    run.cancel()
    await until(lambda: not family.alive(), patience=10)
    await bench.outcome(run)


async def test_another_runs_process_goes_on(bench, family, popen):
    other = popen(["sleep", "60"])
    bench.start(other.wait)
    await until(lambda: a_thread_is_in("_try_wait"))
    run = bench.start(in_run, family.argv)
    await until(family.is_ready)
    run.cancel()
    await bench.outcome(run)
    assert psutil.Process(other.pid).status() != psutil.STATUS_ZOMBIE


async def test_a_command_that_a_run_starts_is_not_adopted(bench, family):
    commands = []

    async def agent():
        commands.append(bench.start(Command(family.argv)))
        await hang()

    run = bench.start(agent)
    await bench.reach(run, family.is_ready)
    run.cancel()
    assert (await bench.outcome(run)).liveness == "exited"
    assert len(family.alive()) == 2
    commands[0].cancel()
    await bench.outcome(commands[0])


async def test_a_process_that_the_gateway_started_survives_a_run_that_waits_for_it(bench):
    async def agent():
        waiting.set()
        await server.wait()

    waiting, server = asyncio.Event(), await asyncio.create_subprocess_exec("cat", stdin=PIPE)
    assert (await bench.time_out(bench.start(agent), waiting.is_set)).liveness == "exited"
    server.stdin.close()
    assert await server.wait() == 0


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_a_hooked_method_can_be_copied_and_pickled_as_before(duplicate):
    with Popen(["true"]) as process:
        assert duplicate(Popen.wait)(process) == 0
        assert copy.copy(process.wait)() == 0


def test_a_hooked_method_can_be_weakly_referred_to():
    with Popen(["true"]) as process:
        assert weakref.WeakMethod(process.wait)()() == 0


def test_a_hooked_coroutine_function_still_looks_like_one():
    assert inspect.iscoroutinefunction(asyncio.subprocess.Process.wait)

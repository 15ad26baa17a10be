"""Limits hold while the event loop is blocked. These take real time, and block their own loop."""

import asyncio
import os
import subprocess
import sys
import threading
import time

import psutil
import pytest

import stallwatch
from examples.model_server import ModelServer
from stallwatch import Command, Limits, current
from tests.support import ending, hang, logged

SHORT = Limits(idle_timeout=1, interrupt_grace=0.3, terminate_grace=0.3)


@pytest.fixture
def supervisor(make):
    return make(real_time=True)


@pytest.fixture
def instrumented():
    undo = stallwatch.instrument()
    yield
    undo()


def block_until(condition, patience=30):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "it never happened while the loop was blocked"
        time.sleep(0.01)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.xdist_group("sdks")
@pytest.mark.usefixtures("instrumented")
async def test_a_sync_call_that_hangs_in_an_async_agent_is_cut_and_200_others_complete(supervisor):
    import openai

    async def mistaken():
        messages = [{"role": "user", "content": "model:silent"}]
        client.chat.completions.create(model="any", messages=messages)  # The blocking line.

    async def healthy():
        while not done.is_set():
            await asyncio.sleep(0.1)
            current().touch()

    done = asyncio.Event()
    with ModelServer() as server, openai.OpenAI(base_url=server.base_url, api_key="-") as client:
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": "hi"}])
        others = [supervisor.start(healthy, limits=Limits(idle_timeout=1)) for _ in range(200)]
        outcome = await supervisor.run(mistaken, limits=Limits(idle_timeout=2))
    done.set()
    assert ending(outcome) == ("timed_out", "idle")
    assert outcome.liveness == "exited"
    assert "# The blocking line." in outcome.stack
    assert outcome.error is None
    assert outcome.activity.api_call_count == 1
    assert {(await run.wait()).state for run in others} == {"completed"}


@pytest.mark.usefixtures("instrumented")
async def test_a_subprocess_that_blocks_the_loop_is_stopped(supervisor):
    async def mistaken():
        return subprocess.run(["sh", "-c", "trap '' TERM; sleep 20"]).returncode

    outcome = await supervisor.run(mistaken, limits=SHORT)
    assert ending(outcome) == ("timed_out", "idle")
    assert outcome.liveness == "exited"
    assert outcome.partial == -9


async def test_a_task_that_the_agent_started_blocks_in_its_name(supervisor):
    async def tool():
        current().sleep_blocking(20)
        return "never freed"

    outcome = await supervisor.run(lambda: asyncio.wait_for(tool(), 60), limits=SHORT)
    assert ending(outcome) == ("timed_out", "idle")
    assert "in tool" in outcome.stack
    assert outcome.partial is None


async def test_a_child_run_is_no_excuse_for_blocking_the_loop(supervisor):
    async def mistaken():
        supervisor.start(hang, parent=current())
        current().sleep_blocking(20)
        return "never freed"

    outcome = await supervisor.run(mistaken, limits=SHORT)
    assert ending(outcome) == ("timed_out", "idle")
    assert outcome.partial is None


async def test_the_total_limit_holds_with_no_limit_on_silence(supervisor):
    async def mistaken():
        current().sleep_blocking(20)
        return "never freed"

    outcome = await supervisor.run(mistaken, limits=Limits(idle_timeout=0, total_timeout=0.5))
    assert ending(outcome) == ("timed_out", "total")
    assert outcome.partial is None


@pytest.mark.parametrize("how", ["touch", "summary", "quiet_for"])
async def test_an_agent_that_blocks_the_loop_but_is_working_completes(supervisor, how):
    class Busy:
        def get_activity_summary(self):
            return {"seconds_since_activity": 0}

        def interrupt(self, reason):
            pass

    async def mistaken():
        if how == "summary":
            current().follow(Busy())
        with current().tool("build", quiet_for="1h" if how == "quiet_for" else None):
            for _ in range(50):
                time.sleep(0.05)
                current().touch() if how == "touch" else None

    assert (await supervisor.run(mistaken, limits=SHORT)).ok


async def test_a_cancel_from_another_thread_frees_the_loop(supervisor):
    async def mistaken():
        await asyncio.to_thread(tracker_of_thread, current())
        threading.Timer(0.1, run.cancel).start()
        assert freed.wait(30)
        return "freed"

    def tracker_of_thread(tracker):
        tracker.on_interrupt(freed.set)

    freed = threading.Event()
    run = supervisor.start(mistaken, limits=Limits(idle_timeout=100, total_timeout=2))
    outcome = await run.wait()
    assert outcome.state == "cancelled"
    assert outcome.partial == "freed"


async def test_what_cannot_be_freed_is_logged_once_with_the_run_to_blame(supervisor, logs):
    async def mistaken():
        block_until(lambda: logged(logs, "loop_stuck"))
        time.sleep(0.5)

    outcome = await supervisor.run(mistaken, session="a", limits=SHORT)
    (entry,) = logged(logs, "loop_stuck")
    assert entry["run_id"] == outcome.run_id
    assert entry["session"] == "a"
    assert "in mistaken" in entry["stack"]
    assert outcome.state == "timed_out"


async def test_a_gateway_that_blocks_its_own_loop_costs_no_run_anything(supervisor, logs):
    run = supervisor.start(hang, limits=SHORT)
    await asyncio.sleep(0)
    time.sleep(2)
    assert run.state == "running"
    assert all("run_id" not in entry for entry in logged(logs, "loop_blocked"))


async def launched(supervisor, script, **options):
    shown = asyncio.Queue()
    command = Command(["sh", "-c", f"echo $$; {script}"], on_output=shown.put_nowait, **options)
    run = supervisor.start(command, limits=SHORT)
    return run, int((await shown.get()).split()[0])


@pytest.mark.parametrize("script", ["exec sleep 100", "sleep 0.5; echo more; exec sleep 100"])
async def test_a_hung_command_is_stopped_while_the_loop_is_blocked(supervisor, script):
    run, pid = await launched(supervisor, script)
    block_until(lambda: has_ended(pid))
    outcome = await run.wait()
    assert ending(outcome) == ("timed_out", "idle")
    assert outcome.liveness == "exited"


async def test_commands_that_work_finish_or_wait_for_the_loop_outlast_a_block(supervisor):
    scripts = [
        "for n in $(seq 30); do sleep 0.1; echo $n; done",
        "sleep 0.3",
        "sleep 0.3; head -c 1000000 /dev/zero",
    ]
    runs = [run for run, _ in await asyncio.gather(*(launched(supervisor, s) for s in scripts))]
    reader = Command(["sh", "-c", "sleep 0.3; wc -c"], prompt="x" * 1_000_000)
    runs.append(supervisor.start(reader, limits=SHORT))
    await asyncio.sleep(0.1)
    time.sleep(2.5)
    assert [(await run.wait()).state for run in runs] == ["completed"] * 4


async def test_a_program_that_waits_for_our_answer_outlasts_a_block(supervisor, tmp_path):
    program = """
import json, os, sys, time
def send(**message): print(json.dumps(message), flush=True)
input(); send(type="response", id="s", success=True); input()
open("asking", "w").close(); time.sleep(0.3)
send(type="extension_ui_request", id="q", method="confirm"); input()
send(type="agent_settled")
"""
    command = Command([sys.executable, "-c", program], protocol="pi", cwd=tmp_path)
    run = supervisor.start(command, limits=Limits(idle_timeout=2))
    while not os.path.exists(tmp_path / "asking"):
        await asyncio.sleep(0.01)
    time.sleep(3)
    assert (await run.wait()).ok


async def test_an_item_that_its_own_block_keeps_from_being_read_does_not_excuse_a_stream(
    supervisor,
):
    async def mistaken():
        yield "first"
        current().sleep_blocking(20)
        yield "never freed"

    async with supervisor.stream(mistaken, limits=SHORT) as stream:
        assert [item async for item in stream] == ["first"]
    assert ending(stream.outcome) == ("timed_out", "idle")

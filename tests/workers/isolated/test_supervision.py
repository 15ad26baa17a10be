"""Hearing an isolated function, and stopping it."""

import asyncio
import re
import signal
import subprocess
import threading
import time

import pytest

from stallwatch import Interrupted, Isolated, Limits, current
from tests.support import ending, until
from tests.workers.process.support import PATIENT, QUICK, is_running


async def says(run, words):
    await until(lambda: run.activity.last_activity_desc.startswith(words))
    return run.activity.last_activity_desc


async def timed_out(supervisor, clock, function, *args, limits=PATIENT):
    """The outcome of a function that says "stuck" and then is."""
    run = supervisor.start(Isolated(function), *args, limits=limits)
    await says(run, "stuck")
    await asyncio.sleep(0.2)  # It gets from there to the line on which it hangs.
    await clock.advance("1h")
    return await run.wait()


def _hangs():
    def sleeps():
        current().touch("stuck")
        time.sleep(100)

    def matches():
        current().touch("stuck")
        re.match(r"(a+)+$", "a" * 64 + "b")

    def matches_and_ignores_sigterm():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        current().touch("stuck")
        re.match(r"(b+)+$", "b" * 64 + "a")

    def matches_in_a_thread():
        def match():
            current_run.touch("stuck")
            re.match(r"(c+)+$", "c" * 64 + "a")

        current_run = current()
        (thread := threading.Thread(target=match)).start()
        thread.join()

    def deadlocks():
        with (lock := threading.Lock()):
            current().touch("stuck")
            lock.acquire()

    async def awaits():
        current().touch("stuck")
        await asyncio.Event().wait()

    async def blocks_its_loop():
        current().touch("stuck")
        time.sleep(99)

    return {
        "time.sleep(100)": sleeps,
        're.match(r"(a+)+$"': matches,
        're.match(r"(b+)+$"': matches_and_ignores_sigterm,
        're.match(r"(c+)+$"': matches_in_a_thread,
        "lock.acquire()": deadlocks,
        "await asyncio.Event().wait()": awaits,
        "time.sleep(99)": blocks_its_loop,
    }


@pytest.mark.parametrize("line", _hangs())
async def test_a_hung_function_is_ended_and_its_line_is_shown(supervisor, clock, line):
    limits = Limits(interrupt_grace=0.5, terminate_grace=0.5, kill_wait=20)
    outcome = await timed_out(supervisor, clock, _hangs()[line], limits=limits)
    assert ending(outcome) == ("timed_out", "idle")
    assert outcome.liveness == "exited"
    assert line in outcome.stack
    assert "local_run.py" not in outcome.stack
    assert outcome.error is None


async def test_a_grandchild_in_its_own_session_ends_with_it(supervisor, clock):
    def agent():
        shell = ["sh", "-c", "trap '' TERM; exec sleep 100"]
        grandchild = subprocess.Popen(shell, start_new_session=True)
        current().touch(f"stuck {grandchild.pid}")
        grandchild.wait()

    outcome = await timed_out(supervisor, clock, agent, limits=QUICK)
    assert ending(outcome) == ("timed_out", "idle")
    assert outcome.liveness == "exited"
    assert "grandchild.wait()" in outcome.stack
    assert not is_running(int(outcome.activity.last_activity_desc.split()[1]))


async def test_one_that_works_for_ten_limits_completes(make, clock, tmp_path):
    def works():
        while not (tmp_path / "enough").exists():
            current().touch("working")
            time.sleep(0.001)
        return "done"

    run = make(idle_timeout=60).start(Isolated(works))
    for _ in range(20):
        await clock.advance(30)
        await until(lambda: run.activity.seconds_since_activity < 10)
    (tmp_path / "enough").touch()
    assert (await run.wait()).value == "done"


async def test_a_flood_of_reports_goes_in_batches_and_the_last_one_arrives(supervisor):
    def floods():
        def writes():
            with open("/proc/self/io") as file:
                return int(re.search(r"syscw: (\d+)", file.read())[1])

        before = writes()
        for _ in range(100_000):
            current().touch("token")
        current().touch(f"wrote {writes() - before}")
        current().sleep_blocking(100)

    run = supervisor.start(Isolated(floods))
    assert int((await says(run, "wrote")).split()[1]) < 1000


async def test_the_interrupt_comes_first_and_what_it_returns_is_partial(supervisor, clock):
    def agent():
        hooked = threading.Event()
        current().on_interrupt(hooked.set)
        try:
            current().touch("stuck")
            current().sleep_blocking(100)
        except Interrupted:
            return hooked.wait(30)

    outcome = await timed_out(supervisor, clock, agent)
    assert outcome.partial is True
    assert "current().sleep_blocking(100)" in outcome.stack


async def test_an_async_function_is_cancelled_and_its_async_hook_is_awaited(supervisor, tmp_path):
    async def agent():
        async def hook():
            await asyncio.sleep(0.05)
            (tmp_path / "hooked").touch()

        current().on_interrupt(hook)
        try:
            current().touch("stuck")
            await asyncio.sleep(100)
        except asyncio.CancelledError:
            return "so far"

    run = supervisor.start(Isolated(agent), session="a", limits=PATIENT)
    await says(run, "stuck")
    await supervisor.cancel("a")
    assert (await run.wait()).partial == "so far"
    assert (tmp_path / "hooked").exists()


async def test_a_cancel_before_it_has_started_leaves_nothing(supervisor):
    run = supervisor.start(Isolated(time.sleep), 100, session="a", limits=PATIENT)
    await supervisor.cancel("a")
    outcome = await run.wait()
    assert ending(outcome) == ("cancelled", "requested")
    assert outcome.liveness == "exited"
    assert outcome.error is None


async def test_an_adopted_process_is_stopped_with_the_interrupt(supervisor, clock):
    def agent():
        current().adopt(process := subprocess.Popen(["sleep", "100"]))
        current().touch("stuck")
        return process.wait()

    assert (await timed_out(supervisor, clock, agent)).partial == -signal.SIGTERM


async def test_a_followed_agent_is_read_and_interrupted(supervisor, clock):
    class Agent:
        def get_activity_summary(self):
            age = time.monotonic() - self.began
            return {
                "seconds_since_activity": age,
                "last_activity_desc": "stuck",
                "current_tool": "web",
            }

        def interrupt(self, reason):
            self.reasons.put(reason)

        def __call__(self):
            self.began, self.reasons = time.monotonic(), __import__("queue").Queue()
            current().follow(self)
            return self.reasons.get()

    outcome = await timed_out(supervisor, clock, Agent())
    assert outcome.activity.current_tool == "web"
    assert outcome.partial == "Execution timed out (inactivity)"


def _allowances():
    def hold_the_gil():
        current().keepalive("stuck")
        re.match(r"(a+)+$", "a" * 64 + "b")

    def quiet_for():
        with current().tool("other", quiet_for=600):
            re.match(r"(a+)+$", "a" * 64 + "b")

    def quiet_tools():
        with current().tool("build"):
            time.sleep(100)

    def waiting():
        with current().waiting("approval", limit=600):
            time.sleep(100)

    def requested_tool():
        (call := current().begin("model")).end()
        call.asked_for(["build"])
        hold_the_gil()

    def rate_limit():
        (call := current().begin("model")).answered(429, retry_after=540.0)
        call.end(OSError())
        (another_caller := threading.Thread(target=current().begin, args=["model"])).start()
        another_caller.join()
        hold_the_gil()

    return [quiet_for, quiet_tools, waiting, requested_tool, rate_limit]


@pytest.mark.parametrize("function", _allowances())
async def test_a_silence_is_allowed_as_in_the_gateway(make, clock, function):
    supervisor = make(idle_timeout=60, progress_timeout=0, quiet_tools={"build": 600})
    run = supervisor.start(Isolated(function), limits=QUICK)
    await says(run, ("stuck", "tool", "wait"))
    await asyncio.sleep(0.1)
    await clock.advance(590)
    assert run.state == "running"
    await clock.advance(20)
    assert run.state == "timed_out"


async def test_spans_are_counted_and_named(supervisor, clock):
    def agent():
        with current().api_call():
            current().touch()
        with current().tool("terminal"):
            current().keepalive("stuck")
            current().sleep_blocking(100)

    activity = (await timed_out(supervisor, clock, agent)).activity
    assert activity.api_call_count == 1
    assert activity.current_tool == "terminal"
    assert activity.trail[0].startswith("API call: done")


async def test_it_is_stopped_while_the_gateways_loop_is_blocked(make):
    def agent():
        with current().tool("start", quiet_for=3):
            current().touch(f"stuck {__import__('os').getpid()}")
            time.sleep(100)

    run = make(real_time=True, idle_timeout=3).start(Isolated(agent), limits=QUICK)
    pid, give_up = int((await says(run, "stuck")).split()[1]), time.monotonic() + 30
    while is_running(pid) and time.monotonic() < give_up:
        time.sleep(0.05)
    assert not is_running(pid)
    outcome = await run.wait()
    assert ending(outcome) == ("timed_out", "idle")
    assert "time.sleep(100)" in outcome.stack

"""The limits on steps and repeats, and what else needs the function's own process.

Most trials are run twice, in the gateway and isolated, and must be told of in the same way.
"""

import asyncio
import contextlib
import ctypes
import subprocess
import sys
import threading

import pytest

from stallwatch import Isolated, Limits, Stalled, current
from tests.support import ending, kinds, until

LOGGED = ("event", "reason", "limit", "setting", "current_tool", "api_call_count", "diagnosis")


@pytest.fixture
def both_ways(make, clock, events, logs):
    async def one_way(agent, args, script, limits):
        """`script` has what the agent will say, each with the seconds that then pass."""
        del events[:], logs[:]
        run = make(idle_timeout=60, idle_warning=None).start(agent, *args, limits=Limits(**limits))
        for words, seconds in script:
            await until(lambda words=words: run.activity.last_activity_desc == words)
            await asyncio.sleep(0.05)  # It gets from there to the line on which it hangs.
            await clock.advance(seconds)
        if limits.get("observe_only"):
            await until(lambda: "would_time_out" in kinds(events))
            run.cancel()
        outcome = await run.wait()
        await until(lambda: "finished" in kinds(events))
        sure = [e for e in events if e.kind != "repeat_warning"]  # A quick loop can outrun that.
        told = [(e.kind, e.reason, e.message, e.activity.current_tool) for e in sure]
        lines = [[line.get(field) for field in LOGGED] for line in logs]
        return outcome, (ending(outcome), outcome.ok and outcome.value, told, lines)

    async def both_ways(agent, *args, script=(), **limits):
        _, here = await one_way(agent, args, script, limits)
        outcome, there = await one_way(Isolated(agent), args, script, limits)
        assert there == here
        return outcome

    return both_ways


def the(events, kind):
    (event,) = (each for each in events if each.kind == kind)
    return event


async def test_a_tool_is_cut_and_the_function_goes_on(both_ways, events):
    def agent():
        try:
            with current().tool("search"):
                current().keepalive("stuck")
                current().sleep_blocking(100)
        except Stalled as error:
            return str(error)

    outcome = await both_ways(agent, script=[("stuck", 10)], tool_idle_timeout=10)
    assert "search" in outcome.value
    assert "sleep_blocking(100)" in the(events, "stalled").stack


async def test_an_error_that_comes_of_a_cut_times_the_run_out(both_ways):
    async def agent():
        try:
            with current().api_call(idle_timeout=100):  # The run's own limit waits for it.
                current().keepalive("stuck")
                await asyncio.Event().wait()
        except Stalled as error:
            raise KeyError from error

    outcome = await both_ways(agent, script=[("stuck", 100)])
    assert ending(outcome) == ("timed_out", "stalled")
    assert "asyncio.Event().wait()" in outcome.stack


async def test_each_call_has_the_limit_of_its_own_phase_and_model(both_ways):
    def agent():
        def call(name, has_begun):
            span = current().begin("model", name, cut=(cut := threading.Event()).set)
            if has_begun:
                span.touch()
            return span, cut

        calls = {"begun": call("m", True), "silent": call("m", False), "slow": call("slow", False)}
        for name, (span, cut) in calls.items():
            span.keepalive(f"waiting for {name}")
            cut.wait()
            span.end(OSError())
        return "all were cut"

    script = [("waiting for begun", 5), ("waiting for silent", 15), ("waiting for slow", 20)]
    limits = {"call_idle_timeout": 5, "first_token_timeout": 20, "quiet_models": {"slow": 40}}
    assert (await both_ways(agent, script=script, **limits)).ok


async def test_a_step_that_waits_for_its_reader_is_not_cut(both_ways, events):
    def agent():
        def items():
            with current().tool("list"):
                yield

        next(held := items())
        unread = current().begin("model", cut=held.close)
        with unread.reading():
            pass
        with contextlib.suppress(Stalled), current().tool("other", idle_timeout=30):
            current().keepalive("stuck")
            current().sleep_blocking(100)

    limits = {"tool_idle_timeout": 10, "first_token_timeout": 10}
    await both_ways(agent, script=[("stuck", 30)], **limits)
    assert the(events, "stalled").activity.current_tool == "other"


async def test_a_step_that_a_cut_has_spared_keeps_its_own_limit(both_ways, events):
    async def agent():
        async def in_background():
            span = current().begin("model", cut=(cut := asyncio.Event()).set)
            span.keepalive("stuck")
            await cut.wait()

        with contextlib.suppress(Stalled), current().tool("outer", idle_timeout=10):
            task = asyncio.create_task(in_background())
            await asyncio.shield(task)
        current().keepalive("went on")
        await task

    await both_ways(agent, script=[("stuck", 10), ("went on", 10)], first_token_timeout=20)
    assert kinds(events).count("stalled") == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")
async def test_a_cut_ends_the_process_of_its_tool_even_if_that_ignores_sigterm(both_ways):
    def agent():
        shell = ["sh", "-c", "trap '' TERM; echo; exec sleep 100"]
        with current().tool("shell"), subprocess.Popen(shell, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            current().adopt(process)
            current().keepalive("stuck")
        return process.returncode

    limits = {"tool_idle_timeout": 10, "terminate_grace": 0.05}
    assert (await both_ways(agent, script=[("stuck", 10)], **limits)).value == -9


async def test_observe_only_tells_of_a_step_and_cuts_nothing(both_ways, events):
    def agent():
        with current().tool("search"):
            current().keepalive("stuck")
            current().sleep_blocking(100)

    await both_ways(agent, script=[("stuck", 100)], tool_idle_timeout=10, observe_only=True)
    assert "sleep_blocking(100)" in the(events, "would_time_out").stack


async def test_observe_only_names_the_function_that_is_silent(both_ways, events):
    def fetch_page():
        current().keepalive("stuck")
        current().sleep_blocking(100)

    await both_ways(lambda: fetch_page(), script=[("stuck", 100)], observe_only=True)
    assert "in fetch_page" in the(events, "would_time_out").stack


@pytest.mark.parametrize("observe_only", [False, True])
async def test_a_function_that_repeats_itself_is_found_out(both_ways, events, observe_only):
    def agent():
        for _ in range(5):
            current().tool_result("search", "same", "nothing")
        current().sleep_blocking(100)

    await both_ways(agent, repeat_limit=4, observe_only=observe_only)
    assert the(events, "would_time_out" if observe_only else "finished").reason == "repetition"


async def test_a_reply_that_repeats_itself_is_cut_before_it_is_read_further(both_ways):
    def agent():
        span = current().begin("model")
        for count in range(10_000):
            span.wrote("text", "I will try that once more. ")
            try:
                span.check()
            except Stalled:
                return count
        return None

    assert (await both_ways(agent, repeat_limit=10)).value


async def test_the_model_gets_its_note(make):
    def agent():
        for _ in range(8):
            current().tool_result("search", "same", "nothing")
        return current().model_notes(), current().model_notes()

    notes, later = (await make(repeat_limit=10).run(Isolated(agent))).value
    assert (len(notes), later) == (1, ())


async def test_a_call_is_hedged(make, events):
    def agent():
        span = current().begin("model", "m")
        span.hedge((sent := threading.Event()).set)
        was_sent = sent.wait(30)
        span.hedged("first")
        return was_sent

    assert (await make(hedge_after=0.01).run(Isolated(agent))).value is True
    assert the(events, "hedged").winner == "first"


async def test_a_timeout_names_the_host_that_it_was_waiting_for(both_ways):
    def agent():
        current().begin("request", "files.example")
        current().keepalive("stuck")
        current().sleep_blocking(100)

    outcome = await both_ways(agent, script=[("stuck", 60)])
    assert "files.example" in outcome.message


async def test_an_extension_holds_off_a_cut(make, clock, events):
    def agent():
        with current().tool("search", idle_timeout=10):
            current().sleep_blocking(100)

    run = make().start(Isolated(agent))
    await until(lambda: run.activity.current_tool)
    run.extend(50)
    await clock.advance(49)
    assert "stalled" not in kinds(events)
    await clock.advance(1)
    assert ending(await run.wait()) == ("timed_out", "stalled")


@pytest.mark.skipif(sys.platform == "win32", reason="needs the C library")
async def test_a_step_that_holds_the_gil_has_its_own_limit_and_then_the_run_ends(
    make, clock, events
):
    def agent():
        with current().tool("crunch", idle_timeout=100):
            ctypes.PyDLL(None).sleep(100)

    run = make(idle_timeout=60, idle_warning=None, interrupt_grace=0).start(Isolated(agent))
    await until(lambda: run.activity.current_tool)
    await asyncio.sleep(0.1)
    await clock.advance(99)
    assert run.state == "running"
    await clock.advance(1)
    await until(lambda: "stalled" in kinds(events))
    await clock.advance(60)
    assert (await run.wait()).state == "timed_out"


async def test_a_function_whose_module_has_gevent_patch_the_process(
    supervisor, tmp_path, monkeypatch
):
    (tmp_path / "patched.py").write_text("from gevent import monkey; monkey.patch_all()")
    monkeypatch.syspath_prepend(tmp_path)

    class ImportsIt:
        def __reduce__(self):
            return exec, ("import patched",)

    assert (await supervisor.run(Isolated(str), ImportsIt())).value == "None"

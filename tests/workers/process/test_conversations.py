"""The protocols under a supervisor, against scripted agents."""

import asyncio
import json
import os
import signal
import time

import pytest

from stallwatch import Limits, Supervisor
from stallwatch._formats.protocols.base import MAX_LINE
from stallwatch._workers.process.tree import wait_until
from stallwatch.testing import ManualClock
from tests.support import until
from tests.workers.process.support import PATIENT, QUICK, Output, fake, python

every_protocol = pytest.mark.parametrize("protocol", ["pi", "acp", "opencode", "claude", "codex"])
two_way = pytest.mark.parametrize("protocol", ["pi", "acp", "claude", "codex"])
ABORT = {"pi": "abort", "acp": "session/cancel", "claude": "interrupt", "codex": "turn/interrupt"}
LAST_STEP = """print('{"type": "step_finish", "part": {"reason": "stop"}}')"""


async def run(command, limits=PATIENT):
    async with Supervisor() as supervisor:
        return await supervisor.run(command, limits=limits)


def heard(result):
    return result.stderr_tail.splitlines()


@every_protocol
async def test_settling_completes_the_run_and_the_agent_exits_unsignalled(protocol):
    output = Output()
    outcome = await run(fake(protocol, "answer", on_output=output))
    assert output.text == outcome.value.text == "You said hello.\n\nDone."
    assert (outcome.value.exit_code, outcome.value.agent_session_id) == (0, "new-session")
    assert heard(outcome.value)[-1] == "end of input"
    assert any("bash" in span for span in outcome.activity.trail)


@every_protocol
async def test_resume_continues_a_session_without_repeating_it(protocol):
    value = (await run(fake(protocol, "answer", resume="earlier"))).value
    assert (value.agent_session_id, value.text) == ("earlier", "You said hello.\n\nDone.")


@every_protocol
async def test_an_agent_that_stays_after_settling_is_stopped_and_the_run_completes(protocol):
    outcome = await run(fake(protocol, "linger"), Limits(terminate_grace=1))
    assert (outcome.state, outcome.liveness) == ("completed", "exited")
    assert heard(outcome.value)[-2:] == ["end of input", "SIGTERM"]
    assert 1 <= outcome.elapsed < 20


async def test_clean_up_keeps_to_the_budget_though_it_has_two_graces_to_give():
    limits = Limits(interrupt_grace=0, terminate_grace=3, kill_wait=0)
    code = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print('{"type": "response", "id": "s"}\\n{"type": "agent_settled"}'); signal.pause()
    """
    outcome = await run(python(code, protocol="pi"), limits)
    assert (outcome.value.exit_code, outcome.liveness) == (-signal.SIGKILL, "exited")
    assert outcome.elapsed < limits.stop_budget + 0.9  # Its start is counted too.


@every_protocol
async def test_an_exit_before_settling_fails_with_the_code_and_standard_error(protocol):
    outcome = await run(fake(protocol, "crash"))
    assert (outcome.state, outcome.reason) == ("failed", "exited")
    assert (outcome.partial.exit_code, outcome.partial.text) == (3, "You said hello.")
    assert heard(outcome.partial)[-1] == "out of memory"


@every_protocol
async def test_even_status_zero_is_no_completion_before_settling(protocol):
    outcome = await run(python("pass", protocol=protocol))
    assert (outcome.reason, outcome.partial.exit_code) == ("exited", 0)


@every_protocol
async def test_an_error_that_the_agent_reports_fails_the_run_but_stays_out_of_the_chat(protocol):
    outcome = await run(fake(protocol, "fail"))
    assert (outcome.state, outcome.reason) == ("failed", "error")
    assert "no credit" in str(outcome.error)
    assert "no credit" not in outcome.message


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        ("pi", {"id": "q", "cancelled": True}),
        ("acp", {"result": {"outcome": {"outcome": "selected", "optionId": "reject_once"}}}),
        ("claude", {"behavior": "deny"}),
        ("codex", {"id": 0, "result": {"decision": "decline"}}),
    ],
)
async def test_a_question_is_declined(protocol, expected):
    reply = json.loads((await run(fake(protocol, "ask"))).value.text)
    assert reply | expected == reply


@two_way
async def test_a_timeout_names_the_tool_and_keeps_the_session(protocol):
    clock = ManualClock()
    async with Supervisor(clock=clock) as supervisor:
        started = supervisor.start(fake(protocol, "hang"), limits=PATIENT)
        await until(lambda: started.activity.current_tool)
        await clock.advance("31m")
        outcome = await started.wait()
    assert (outcome.reason, outcome.partial.agent_session_id) == ("idle", "new-session")
    assert "bash" in outcome.message
    assert "secret" not in outcome.message


@two_way
async def test_the_abort_is_sent_once_and_no_signal_follows_if_it_works(protocol):
    async with Supervisor() as supervisor:
        started = supervisor.start(fake(protocol, "hang"), session="chat", limits=PATIENT)
        await until(lambda: started.activity.current_tool)
        assert [started.cancel() for _ in range(3)] == [True, False, False]
        await supervisor.cancel("chat")
        await supervisor.shutdown()
        outcome = await started.wait()
    assert heard(outcome.partial).count(ABORT[protocol]) == 1
    assert heard(outcome.partial)[-1] == "end of input"
    assert (outcome.partial.exit_code, outcome.liveness) == (0, "exited")
    assert outcome.partial.text.endswith("Stopped.")
    assert (outcome.state, outcome.error) == ("cancelled", None)


@two_way
async def test_an_abort_that_is_ignored_is_followed_by_sigterm_after_its_grace(protocol):
    async with Supervisor() as supervisor:
        started = supervisor.start(fake(protocol, "deaf"), limits=Limits(interrupt_grace=1))
        await until(lambda: started.activity.current_tool)
        started.cancel()
        outcome = await started.wait()
    assert heard(outcome.partial)[-2:] == [ABORT[protocol], "SIGTERM"]
    assert outcome.elapsed >= 1


@two_way
async def test_only_the_handshake_ends_starting(protocol):
    clock = ManualClock()
    async with Supervisor(clock=clock) as supervisor:
        started = supervisor.start(fake(protocol, "mute"), limits=PATIENT)
        await until(lambda: "standard error" in started.activity.last_activity_desc)
        assert started.state == "starting"
        await clock.advance(61)
        outcome = await started.wait()
    assert (outcome.reason, heard(outcome.partial)[-1]) == ("startup", "SIGTERM")
    assert "loading" in outcome.stack


async def test_lines_that_mean_nothing_are_signs_of_life_but_not_progress():
    code = "while True: print('noise'); print('log', file=sys.stderr); time.sleep(0.02)"
    limits = Limits(idle_timeout=30, progress_timeout=1)
    outcome = await run(python(code, protocol="opencode"), limits)
    assert outcome.reason == "progress"


@pytest.mark.parametrize(("size", "state"), [(MAX_LINE, "completed"), (MAX_LINE + 1, "failed")])
async def test_a_line_may_be_64_megabytes_and_no_more(size, state):
    code = f"""
        print('{{"type": "response", "id": "s"}}')
        print('{{"type": "agent_settled", "padding": "'.ljust({size} - 2, "x") + '"}}')
        sys.stdin.read()
    """
    outcome = await run(python(code, protocol="pi"), QUICK)
    assert (outcome.state, outcome.liveness) == (state, "exited")
    assert outcome.ok or "longer than 64 MB" in str(outcome.error)


async def test_a_last_line_that_a_filter_passes_on_after_the_exit_still_settles():
    """As with a wrapper script that begins `exec > >(tee log)`."""
    code = f"""
        agent = os.getpid()
        if not os.fork():
            signal.alarm(45)
            while os.getppid() == agent: time.sleep(0.01)
            time.sleep(0.2); {LAST_STEP}
    """
    assert (await run(python(code, protocol="opencode"))).state == "completed"


async def test_a_descendant_that_holds_the_output_does_not_hide_an_exit_before_settling():
    code = "if not os.fork(): time.sleep(45)"
    outcome = await run(python(code, protocol="opencode"), QUICK)
    assert (outcome.reason, outcome.liveness, outcome.partial.exit_code) == ("exited", "exited", 0)


async def test_a_reply_in_the_handshake_is_a_sign_of_life(tmp_path):
    code = """
        while not os.path.exists("go"): time.sleep(0.01)
        print('{"id": 1, "result": {}}'); signal.pause()
    """
    clock = ManualClock()
    async with Supervisor(clock=clock) as supervisor:
        started = supervisor.start(python(code, protocol="acp", cwd=tmp_path))
        await clock.advance(10)
        (tmp_path / "go").touch()
        await until(lambda: started.activity.seconds_since_activity == 0, 10)
        assert (started.state, started.activity.seconds_since_progress) == ("starting", 10)


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_opencode_that_goes_on_while_the_loop_is_blocked_has_not_settled(library, tmp_path):
    summary = [
        {"type": "text", "part": {"text": "summary"}},
        {"type": "step_finish", "part": {"reason": "stop"}},
    ]
    code = """
        os.write(1, sys.argv[1].encode())
        while not os.path.exists("blocked"): time.sleep(0.01)
        print('{"type": "step_start"}'); open("went on", "w"); signal.pause()
    """

    def block():
        (tmp_path / "blocked").touch()
        assert wait_until((tmp_path / "went on").exists, 30)
        time.sleep(0.6)  # Past the silence that would settle the run.

    async def main():
        lines = "".join(json.dumps(line) + "\n" for line in summary)
        loop = asyncio.get_running_loop()
        summarised, tell = os.pipe()  # The loop is blocked as it reads, with its timers due next.
        loop.add_reader(summarised, lambda: (loop.remove_reader(summarised), block()))
        command = python(
            code, lines, protocol="opencode", cwd=tmp_path, on_output=lambda _: os.close(tell)
        )
        async with Supervisor() as supervisor:
            started = supervisor.start(command, limits=Limits(terminate_grace=0))
            await until(lambda: started.activity.api_call_count or started.state != "running")
            os.close(summarised)
            return started.state

    with asyncio.Runner(loop_factory=pytest.importorskip(library).new_event_loop) as runner:
        assert runner.run(main()) == "running"


async def test_with_no_grace_opencode_still_has_a_moment_to_go_on_after_compacting():
    code = f"""
        {LAST_STEP}; time.sleep(0.02)
        print('{{"type": "text", "part": {{"text": "answer"}}}}'); {LAST_STEP}
    """
    outcome = await run(python(code, protocol="opencode"), Limits(terminate_grace=0))
    assert outcome.value.text == "answer"

"""Plain programs under a supervisor, with a keeper and in the ways that other systems use."""

import asyncio
import errno
import os
import signal
import sys

import pytest

from stallwatch import Command, CommandResult, Limits, Supervisor
from stallwatch.testing import ManualClock
from tests.support import until
from tests.workers.process.support import QUICK, Output, python


@pytest.fixture(autouse=True, params=["keeper", "fallback"])
def system(request, inside):
    if request.param == "fallback":
        inside.do_without("keeper", "procfs", "groups", "selectable pipes")


async def run(command, limits=QUICK):
    async with Supervisor() as supervisor:
        return await supervisor.run(command, limits=limits)


async def test_the_prompt_is_the_input_and_the_output_is_the_value():
    outcome = await run(Command(["sh", "-c", "cat; echo note >&2"], prompt="naïve\n"))
    assert outcome.value == CommandResult("naïve\n", 0, None, "note\n")
    assert (outcome.state, outcome.liveness) == ("completed", "exited")


async def test_with_no_prompt_the_input_is_empty():
    assert (await run(Command(["cat"]))).value.text == ""


async def test_a_status_other_than_zero_fails_with_the_code_and_the_last_words():
    outcome = await run(Command(["sh", "-c", "echo half; echo private >&2; exit 3"]))
    assert (outcome.state, outcome.reason, outcome.liveness) == ("failed", "exited", "exited")
    assert outcome.partial == CommandResult("half\n", 3, None, "private\n")
    assert str(outcome.error) == "sh exited with status 3 before finishing its work: private"
    assert "private" not in outcome.message


async def test_death_by_a_signal_is_a_negative_exit_code():
    outcome = await run(Command(["sh", "-c", "kill -KILL $$"]))
    assert outcome.partial.exit_code == -signal.SIGKILL
    assert "SIGKILL" in str(outcome.error)


@pytest.mark.parametrize("fault", ["program", "directory", "permission"])
async def test_what_cannot_be_started_fails_with_the_errno_and_the_path(fault, tmp_path):
    path = tmp_path / "thing"
    if fault == "permission":
        path.touch()
    outcome = await run(Command(["true"], cwd=path) if fault == "directory" else Command([path]))
    assert (outcome.state, outcome.reason, outcome.liveness) == ("failed", "error", "exited")
    assert outcome.error.errno == (errno.EACCES if fault == "permission" else errno.ENOENT)
    assert outcome.error.filename == str(path)
    assert outcome.partial == CommandResult()


async def test_env_is_the_whole_environment():
    outcome = await run(Command(["/usr/bin/env"], env={"ONLY": "this"}))
    assert outcome.value.text == "ONLY=this\n"


async def test_the_program_inherits_the_environment_and_runs_in_cwd(tmp_path, monkeypatch):
    monkeypatch.setenv("INHERITED", "yes")
    outcome = await run(
        Command(["sh", "-c", 'echo $INHERITED "$1"; pwd -P', "-", "$x *"], cwd=tmp_path)
    )
    assert outcome.value.text == f"yes $x *\n{tmp_path.resolve()}\n"


async def test_an_inherited_pwd_follows_cwd(tmp_path, monkeypatch):
    monkeypatch.setenv("PWD", os.getcwd())
    outcome = await run(Command(["printenv", "PWD"], cwd=tmp_path))
    assert outcome.value.text == f"{tmp_path}\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_the_program_gets_no_stray_descriptor_and_no_ignored_sigpipe():
    outcome = await run(Command(["sh", "-c", "ls /proc/$$/fd; grep SigIgn /proc/$$/status"]))
    *descriptors, _, ignored = outcome.value.text.split()
    assert descriptors == ["0", "1", "2"]
    assert not int(ignored, 16) >> (signal.SIGPIPE - 1) & 1


async def test_output_arrives_while_the_program_runs_and_survives_a_cancel():
    output = Output()
    async with Supervisor() as supervisor:
        started = supervisor.start(python("print('early'); signal.pause()", on_output=output))
        assert await output.line() == "early"
        started.cancel()
        outcome = await started.wait()
    assert outcome.partial == CommandResult("early\n", -signal.SIGTERM)


async def test_all_output_is_handed_over_before_the_outcome():
    output = Output()
    outcome = await run(python("print('é' * 300_000)", on_output=output, env={"LANG": "C.UTF-8"}))
    assert output.text == outcome.value.text == "é" * 300_000 + "\n"


async def test_an_on_output_that_raises_does_not_harm_the_run():
    outcome = await run(Command(["echo", "hi"], on_output=lambda text: 1 / 0))
    assert outcome.value.text == "hi\n"


async def test_invalid_utf8_is_replaced():
    outcome = await run(python(r"os.write(1, b'a\xffb\xe6'); os.write(2, b'\xfe')"))
    assert (outcome.value.text, outcome.value.stderr_tail) == ("a\ufffdb\ufffd", "\ufffd")


async def test_only_the_end_of_long_output_is_kept_and_the_first_line_says_so():
    code = "for f in sys.stdout, sys.stderr: print('x' * 9_000_000 + 'end', end='', file=f)"
    value = (await run(python(code))).value
    notice, text = value.text.split("\n")
    assert notice == "[Shortened by stallwatch: these are the last 8 MB of 9,000,003 bytes.]"
    assert (len(text), len(value.stderr_tail)) == (8 * 1024 * 1024, 64 * 1024)
    assert (text[-4:], value.stderr_tail[-4:]) == ("xend", "xend")


async def test_output_that_just_fits_is_whole():
    value = (await run(python("print('x' * 8 * 1024 * 1024, end='')"))).value
    assert (len(value.text), set(value.text)) == (8 * 1024 * 1024, {"x"})


async def test_a_prompt_larger_than_a_pipe_arrives_whole():
    prompt = "0123456789" * 200_000
    assert (await run(Command(["cat"], prompt=prompt))).value.text == prompt


async def test_a_program_that_exits_without_reading_its_prompt_completes():
    assert (await run(Command(["true"], prompt="x" * 2_000_000))).ok


async def test_a_program_that_never_reads_its_prompt_times_out_like_any_other():
    command = Command(["sleep", "45"], prompt="x" * 2_000_000)
    outcome = await run(command, Limits(idle_timeout=0.3))
    assert (outcome.reason, outcome.liveness) == ("idle", "exited")


async def test_closing_its_output_does_not_end_the_run():
    outcome = await run(python("os.close(1); os.close(2); time.sleep(0.2); os._exit(4)"))
    assert outcome.partial.exit_code == 4


@pytest.mark.parametrize("stream", [1, 2])
async def test_any_output_is_progress_and_silence_is_not(stream):
    clock, output = ManualClock(), Output()
    code = f"""
        signal.signal(signal.SIGUSR1, lambda *_: os.write({stream}, b"."))
        print(os.getpid(), file=sys.stdout)
        while True: time.sleep(0.01)
    """
    async with Supervisor(clock=clock) as supervisor:
        started = supervisor.start(python(code, on_output=output), limits=Limits(idle_timeout=100))
        pid = int(await output.line())
        for _ in range(4):
            await clock.advance(90)
            os.kill(pid, signal.SIGUSR1)
            await until(lambda: started.activity.seconds_since_progress == 0)
        assert started.state == "running"
        await clock.advance(101)
        outcome = await started.wait()
    assert outcome.reason == "idle"
    assert f"pid {pid}" in outcome.stack


async def test_one_command_can_run_several_times_at_once():
    command = Command(["sh", "-c", "echo $$"])
    async with Supervisor() as supervisor:
        outcomes = await asyncio.gather(*(supervisor.run(command) for _ in range(5)))
    assert len({outcome.value.text for outcome in outcomes}) == 5

"""Programs that write to a pseudo-terminal."""

import os
import time

import psutil
import pytest

from stallwatch import Command, Limits
from tests.support import ending
from tests.workers.process.support import PYTHON, Output, python


@pytest.fixture(params=["keeper", "no keeper"])
def supervisor(request, inside, make):
    if request.param == "no keeper":
        inside.do_without("keeper", "procfs")
    return make(real_time=True)


def sh(script, **options):
    return Command(["sh", "-c", script], terminal=True, **options)


async def test_both_outputs_are_one_terminal_that_changes_no_byte(supervisor):
    script = r"test -t 1 -a -t 2 && cat && printf 'b\tc\r\n' >&2"
    assert (await supervisor.run(sh(script, prompt="a\n"))).value.text == "a\nb\tc\r\n"


async def test_a_program_that_would_buffer_is_heard_at_once(supervisor):
    output, code = Output(), "import time; print('hello'); time.sleep(45)"
    supervisor.start(Command([*PYTHON, "-c", code], terminal=True, on_output=output))
    assert await output.line() == "hello"


async def test_no_output_is_lost_at_the_exit(supervisor):
    outcome = await supervisor.run(sh("seq 50000"))
    assert outcome.value.text == "".join(f"{n}\n" for n in range(1, 50001))
    assert outcome.liveness == "exited"


async def test_no_descriptor_is_left_by_a_run_or_a_failed_start(supervisor):
    await supervisor.run(sh("true"))
    before = psutil.Process().num_fds()
    await supervisor.run(sh("true"))
    failed = await supervisor.run(Command(["/no/such/program"], terminal=True))
    assert isinstance(failed.error, FileNotFoundError)
    assert psutil.Process().num_fds() <= before


async def test_a_spinner_ends_at_the_progress_limit_and_a_counter_completes(make):
    code = """
        for n in range(int(sys.argv[2])):
            os.write(2, f"\\r{'|/-+'[n % 4]} Thinking ({n}{sys.argv[1]})".encode())
            time.sleep(0.05)
    """
    supervisor, limits = make(real_time=True), Limits(idle_timeout=1.5, progress_timeout=2)
    spinner = supervisor.start(python(code, "s", "800", terminal=True), limits=limits)
    counter = supervisor.start(python(code, " files", "60", terminal=True), limits=limits)
    assert ending(await spinner.wait()) == ("timed_out", "progress")
    assert (await counter.wait()).ok


async def test_a_program_that_fills_its_terminal_outlasts_a_blocked_loop(make):
    output = Output()
    command = sh("echo; sleep 0.2; seq 100000", on_output=output)
    run = make(real_time=True).start(command, limits=Limits(idle_timeout=0.8))
    await output.line()
    time.sleep(2.5)
    assert (await run.wait()).ok


def test_another_protocol_is_refused():
    with pytest.raises(ValueError, match="only for the plain protocol"):
        Command(["pi"], protocol="pi", terminal=True)


def test_a_system_with_no_pseudo_terminals_is_refused(monkeypatch):
    monkeypatch.delattr(os, "openpty")
    with pytest.raises(ValueError, match="no pseudo-terminals"):
        Command(["make"], terminal=True)

"""A sink that is slow, blocked or broken holds up no verdict and no outcome."""

import asyncio
import logging
import re
import subprocess
import sys
import threading

import pytest
import structlog

from stallwatch import Limits
from tests.support import hang, until


@pytest.fixture
def sink():
    """The log's lines, with their context. It blocks while `sink.open` is clear."""

    def receive(logger, level, fields):
        receive.open.wait(60)
        receive.lines.append(fields)
        raise structlog.DropEvent

    receive.lines, receive.open = [], threading.Event()
    receive.open.set()
    before = structlog.get_config()
    structlog.configure(processors=[structlog.contextvars.merge_contextvars, receive])
    yield receive
    receive.open.set()
    structlog.configure(**before)


async def test_a_healthy_sink_has_each_line_with_its_context_before_the_outcome(
    supervisor, clock, sink
):
    async def handle(number):
        structlog.contextvars.bind_contextvars(chat=number)
        outcome = await supervisor.run(hang)
        return [line["chat"] for line in sink.lines if line["run_id"] == outcome.run_id]

    handlers = asyncio.gather(*map(handle, range(1500)))
    await clock.advance(1800)
    assert await handlers == [[number] for number in range(1500)]


async def test_a_blocked_sink_gets_the_first_lines_later_and_a_count_of_the_rest(
    supervisor, clock, sink
):
    sink.open.clear()
    runs = [supervisor.start(hang) for _ in range(1200)]
    await clock.advance(1800)
    assert {(await run.wait()).state for run in runs} == {"timed_out"}
    assert sink.lines == []
    sink.open.set()
    await until(lambda: len(sink.lines) == 1001)
    assert [line["run_id"] for line in sink.lines[:-1]] == [run.id for run in runs[:1000]]
    assert sink.lines[-1] == {"event": "stallwatch.log_dropped", "lines": 200}

    await asyncio.sleep(0.5)
    late = supervisor.start(hang, limits=Limits(idle_timeout=1))
    await clock.advance(1)
    await until(lambda: sink.lines[-1].get("run_id") == late.id)


GATEWAY = """
import asyncio, logging, sys, structlog
from stallwatch import *
{setup}
async def main():
    structlog.contextvars.bind_contextvars(chat="c-7")
    async with Supervisor(Settings(idle_timeout=0.3)) as supervisor:
        runs = [supervisor.start(asyncio.sleep, 99) for _ in range({runs})]
        runs.append(supervisor.start(Command(["sleep", "99"])))
        print(*{{(await run.wait()).state for run in runs}}, file=sys.{answers})
asyncio.run(main())
"""


@pytest.fixture
def gateway_with(tmp_path):
    def gateway_with(setup="", runs=1, answers="stdout"):
        file = tmp_path / "gateway.py"  # Python flushes its output after a file.
        file.write_text(GATEWAY.format(setup=setup, runs=runs, answers=answers))
        return [sys.executable, file]

    return gateway_with


def test_with_nothing_configured_the_log_goes_to_standard_error_alone(gateway_with):
    done = subprocess.run(gateway_with(), capture_output=True, text=True)
    assert done.stdout == "timed_out\n"
    start = r"\d{4}-\d\d-\d\dT[\d:.]+Z \[warning *\] stallwatch\.timed_out "
    assert re.match(start + r".*chat=c-7 .*reason=idle .*\n.*File ", done.stderr)


@pytest.fixture
def unconfigured():
    before = structlog.get_config()
    structlog.reset_defaults()
    yield
    structlog.configure(**before)


@pytest.mark.parametrize(
    ("level", "lines"),
    [
        (logging.INFO, [("INFO", "stallwatch.cancelled"), ("WARNING", "stallwatch.timed_out")]),
        (logging.WARNING, [("WARNING", "stallwatch.timed_out")]),
    ],
)
async def test_without_structlog_the_hosts_logging_gets_each_line_at_its_level(
    unconfigured, supervisor, clock, caplog, capfd, level, lines
):
    caplog.set_level(level, "stallwatch")
    cancelled, hung = supervisor.start(hang), supervisor.start(hang, session="100%s")
    cancelled.cancel()
    await cancelled.wait()
    await clock.advance(1800)
    await hung.wait()
    await until(lambda: "session=100%s" in caplog.text)
    assert [(record.levelname, record.message.split()[0]) for record in caplog.records] == lines
    assert {record.name for record in caplog.records} == {"stallwatch"}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("pipe", ["unread", "closed"])
@pytest.mark.parametrize(
    ("setup", "log", "answers"),
    [("", "stderr", "stdout"), ("structlog.configure()", "stdout", "stderr")],
)
def test_a_gateway_whose_log_nobody_takes_gives_its_verdicts_and_exits(
    gateway_with, pipe, setup, log, answers
):
    command = gateway_with(setup, 300, answers)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as gateway:
        try:
            if pipe == "closed":
                getattr(gateway, log).close()
            assert gateway.wait(60) == 0
        finally:
            gateway.kill()
        assert getattr(gateway, answers).read() == b"timed_out\n"


async def test_a_change_of_the_logs_level_takes_effect_at_once(supervisor, sink):
    async def fail():
        raise KeyError

    counts = []
    for level in (logging.CRITICAL, logging.ERROR, logging.CRITICAL):
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(level))
        await supervisor.run(fail)
        counts.append(len(sink.lines))
    assert counts == [0, 1, 1]

"""Work that reports nothing is heard by what it is, and a timeout says what it waited for."""

import asyncio
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from subprocess import PIPE

import pytest

from stallwatch import current
from tests.instrument.clients import chat
from tests.integrations.driving import ENDED, IDLE, STEP
from tests.support import a_thread_is_in, hang, logged, until

pytestmark = pytest.mark.usefixtures("instrumented")


@pytest.fixture
def program(tmp_path):
    """It prints each line that the test gives it, until the test has finished."""

    class Program:
        argv = ("cat", str(tmp_path / "fifo"))

        def say(self, line):
            os.write(end, f"{line}\n".encode())

    os.mkfifo(Program.argv[1])
    end = os.open(Program.argv[1], os.O_RDWR)
    Program.finish = (file := open(end, "rb")).close  # noqa: SIM115
    with file:
        yield Program()


def run_it(argv):
    return subprocess.run(argv, capture_output=True, text=True).stdout


def check_output(argv):
    return subprocess.check_output(argv, text=True)


def by_line(argv):
    with subprocess.Popen(argv, stdout=PIPE, text=True) as process:
        return "".join(process.stdout)


def drained_by_a_thread(argv):
    parts = []
    with subprocess.Popen(argv, stdout=PIPE) as process:
        chunks = iter(lambda: os.read(process.stdout.fileno(), 100), b"")
        (drain := threading.Thread(target=parts.extend, args=(chunks,))).start()
        while drain.is_alive():
            current().sleep_blocking(0.005)
    return b"".join(parts).decode()


async def communicate(argv):
    process = await asyncio.create_subprocess_exec(*argv, stdout=PIPE)
    return (await asyncio.wait_for(process.communicate(), 100))[0].decode()


async def by_line_async(argv):
    process = await asyncio.create_subprocess_exec(*argv, stdout=PIPE)
    text = "".join([line.decode() async for line in process.stdout])
    await process.wait()
    return text


READERS = [run_it, check_output, by_line, drained_by_a_thread, communicate, by_line_async]


@pytest.mark.parametrize("read", READERS)
async def test_a_program_that_prints_is_working(bench, program, read):
    run = bench.start(read, program.argv)
    for page in range(5):
        await bench.clock.advance(STEP if page else 1)
        program.say(f"fetched page {page}")
        await bench.reach(run, lambda: run.activity.seconds_since_progress == 0)
    program.finish()
    outcome = await bench.outcome(run)
    assert outcome.value.count("fetched") == 5
    assert outcome.elapsed > 2 * IDLE


@pytest.mark.parametrize("read", READERS)
async def test_a_program_that_only_repeats_itself_is_stopped_and_named(bench, program, read):
    run = bench.start(read, program.argv)
    await bench.clock.advance(1)
    for second in range(10):
        program.say(f"still waiting ({second}s)")
        await until(lambda: run.activity.seconds_since_activity == 0 or run.state in ENDED)
        await bench.clock.advance(STEP)
    outcome = await bench.outcome(run)
    assert (outcome.reason, outcome.liveness) == ("progress", "exited")
    assert 'waiting for the program "cat"' in outcome.message
    assert "fifo" not in outcome.message
    assert "model" not in outcome.message


@pytest.mark.parametrize("by_shell", [False, True])
async def test_a_program_that_writes_to_a_file_is_working(make, program, tmp_path, by_shell):
    log, script = tmp_path / "log", 'cat "$0" > "$1"; true'

    def agent():
        with log.open("w") as file:
            argv = ("sh", "-c", script, program.argv[1], log) if by_shell else program.argv
            subprocess.run(argv, stdout=None if by_shell else file)

    supervisor = make(idle_timeout=1, real_time=True)
    run = supervisor.start(agent)
    for page in range(25):
        program.say(f"fetched page {page}")
        await asyncio.sleep(0.1)
    assert run.state == "running"
    assert (await run.wait()).reason == "idle"


@pytest.mark.parametrize(
    ("script", "name"),
    [("sleep 60 2>&1 | cat", "sleep"), ("true && sleep 60", "sh"), ("true ; sleep 60", "sh")],
)
async def test_a_list_of_commands_is_not_named_for_its_first(bench, script, name):
    run = bench.start(lambda: subprocess.run(script, shell=True))
    await until(lambda: a_thread_is_in("_try_wait"))
    await bench.clock.advance(STEP)
    await bench.clock.advance(IDLE)
    assert f'waiting for the program "{name}"' in (await bench.outcome(run)).message


def into_a_temporary_file(script):
    with tempfile.TemporaryFile() as file:
        subprocess.run(script, shell=True, stdout=file)


def through_tail(script):
    subprocess.run(f"({script}) | tail -n 5", shell=True, capture_output=True)


def through_cat(script):
    subprocess.run(f"({script}) | cat", shell=True, capture_output=True)


def read_at_the_end(script):
    with subprocess.Popen(script, shell=True, stdout=PIPE) as process:
        process.wait()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux shows these.")
async def test_output_that_the_agent_has_not_seen_yet_is_work_while_it_lasts(make, tmp_path):
    supervisor = make(idle_timeout=1, real_time=True)
    work = "for n in $(seq 25); do echo page $n; sleep 0.1; done; touch {}; sleep 60"
    working = [into_a_temporary_file, through_tail, read_at_the_end]
    runs = [supervisor.start(way, work.format(tmp_path / way.__name__)) for way in working]
    stuck = "while true; do echo waiting; sleep 0.1; done"
    runs += [supervisor.start(way, stuck) for way in (into_a_temporary_file, through_cat)]
    assert {(await run.wait()).state for run in runs} == {"timed_out"}
    assert set(os.listdir(tmp_path)) >= {way.__name__ for way in working}


async def test_a_program_left_in_the_background_keeps_no_agent_alive(bench, program):
    lines, tasks = [], []

    async def follow(process):
        async for line in process.stdout:
            lines.append(line)
        await process.wait()

    async def agent():
        process = await asyncio.create_subprocess_exec(*program.argv, stdout=PIPE)
        tasks.append(asyncio.create_task(follow(process)))
        with current().api_call():
            await hang()

    run = bench.start(agent)
    await bench.reach(run, lambda: run.activity.api_call_count)
    await bench.clock.advance(STEP)
    program.say("GET /health from a new client")
    await until(lambda: lines)
    await bench.clock.advance(IDLE - STEP)
    await until(lambda: run.state == "timed_out")
    program.finish()
    await tasks[0]


async def test_a_program_that_one_task_reads_and_another_waits_for_is_working(bench, program):
    waits = []

    async def follow(process):
        async for _ in process.stdout:
            pass

    async def agent():
        process = await asyncio.create_subprocess_exec(*program.argv, stdout=PIPE)
        reader, exited = asyncio.create_task(follow(process)), asyncio.create_task(process.wait())
        with current().api_call():
            await asyncio.sleep(0)
        waits.append(reader)
        await asyncio.wait([exited])

    run = bench.start(agent)
    await until(lambda: waits)
    await bench.clock.advance(STEP)
    program.say("step 1")
    await until(lambda: run.activity.seconds_since_progress == 0)
    program.finish()
    assert (await bench.outcome(run)).ok
    await waits[0]


@pytest.mark.parametrize("command", ["echo", "printf"])
async def test_a_command_that_is_run_again_with_one_answer_is_no_progress(bench, command):
    polls = []

    async def agent():
        while True:
            polls.append(await communicate((command, "Pending")))
            await bench.clock.sleep(STEP)

    run = bench.start(agent)
    for count in range(1, 10):
        await until(lambda: len(polls) >= count or run.state in ENDED)  # noqa: B023
        await bench.clock.advance(STEP)
    assert (await bench.outcome(run)).reason == "progress"


async def test_each_module_that_loads_is_progress(bench, tmp_path, monkeypatch, request):
    monkeypatch.syspath_prepend(tmp_path)
    names, turn = [f"large_part_{n}" for n in range(4)], threading.Semaphore(0)
    for name in names:
        (tmp_path / f"{name}.py").touch()
        request.addfinalizer(lambda name=name: sys.modules.pop(name, None))

    def agent():
        for name in names:
            turn.acquire()
            __import__(name)

    run = bench.start(agent)
    for name in names:
        await bench.clock.advance(STEP)
        turn.release()
        await until(lambda: name in sys.modules)  # noqa: B023
    assert (await bench.outcome(run)).ok


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux shows what has been taken.")
async def test_a_run_still_times_out_if_its_upload_cannot_be_looked_at(bench):
    def idle_for():
        raise ValueError("negative file descriptor")  # As from uvloop, once it has closed a socket.

    async def agent():
        current().begin("request", "files").watch_upload(idle_for)
        await asyncio.Event().wait()

    run = bench.start(agent)
    await bench.clock.advance(2 * IDLE)
    assert run.state == "timed_out"


async def test_an_upload_is_progress_for_as_long_as_it_is_taken(make, connect):
    supervisor, until_then = make(idle_timeout=1.5, real_time=True), time.monotonic() + 3.5

    def take(peer):
        with peer:
            while time.monotonic() < until_then:
                peer.recv(1 << 18)
                time.sleep(0.05)
            finished.wait()

    async def upload(kind):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            client, key = connect(kind), "content" if "httpx" in kind else "data"
            url, body = f"http://127.0.0.1:{listener.getsockname()[1]}/", bytes(1 << 26)

            async def post_async():
                await client.client.post(url, **{key: body})

            def post():
                client.client.post(url, **{key: body})

            run = supervisor.start(post_async if client.is_async else post)
            peer, _ = await asyncio.to_thread(listener.accept)
            threading.Thread(target=take, args=(peer,)).start()
            return await run.wait(), time.monotonic()

    finished = threading.Event()
    try:
        with pytest.warns(ResourceWarning, match="large body"):  # That is aiohttp's advice.
            ends = await asyncio.gather(*map(upload, ["httpx2-async", "requests", "aiohttp"]))
    finally:
        finished.set()
    for outcome, ended_at in ends:
        assert (outcome.reason, ended_at > until_then) == ("idle", True)
        assert 'a reply from "127.0.0.1"' in outcome.message


@pytest.mark.parametrize("hung", [None, 0, 2])
async def test_quick_tools_in_a_row_are_not_one_silence(bench, connect, hung):
    client, began, turn = connect("httpx").client, [], threading.Semaphore(0)

    def read_page():
        began.append(None)
        while not turn.acquire(timeout=0.005):
            current().checkpoint()

    def agent():
        body = {"messages": chat("model:tool=read_page"), "tools": [{}]}
        client.post(f"{bench.server.base_url}/chat/completions", json=body)
        for _ in range(4):
            read_page()

    run = bench.start(agent)
    for count in range(4 if hung is None else hung):
        await until(lambda: len(began) > count)  # noqa: B023
        await bench.clock.advance(STEP)
        turn.release()
    if hung is not None:
        await until(lambda: len(began) > hung)
        await bench.clock.advance(1.25 * IDLE if hung else IDLE)
    outcome = await bench.outcome(run)
    assert outcome.reason == (None if hung is None else "idle")


def with_urllib(url, prompt):
    body = json.dumps({"messages": chat(prompt), "stream": True}).encode()
    with urllib.request.urlopen(f"{url}/v1/chat/completions", body) as reply:
        return reply.read().decode()


def with_http_client(url, prompt):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    try:
        body = json.dumps({"messages": chat(prompt), "stream": True})
        connection.request("POST", "/v1/chat/completions", body)
        return connection.getresponse().read().decode()
    finally:
        connection.close()


@pytest.mark.parametrize("ask", [with_urllib, with_http_client])
async def test_the_standard_librarys_stream_completes(bench, ask):
    outcome = await bench.work_slowly(bench.start(ask, bench.server.url, "model:slow=1"))
    assert "done." in outcome.value
    assert outcome.activity.api_call_count == 1


@pytest.mark.parametrize("ask", [with_urllib, with_http_client])
@pytest.mark.parametrize(
    ("script", "reason"), [("silent", "idle"), ("hang", "idle"), ("pings", "progress")]
)
async def test_the_standard_librarys_stuck_call_is_freed(bench, ask, script, reason):
    run = bench.start(ask, bench.server.url, f"model:{script}")
    outcome = await (bench.keep_pinging if script == "pings" else bench.time_out)(run)
    assert (outcome.reason, outcome.liveness) == (reason, "exited")
    assert "waiting for the model" in outcome.message


@pytest.mark.parametrize("kind", ["httpx2-async", "requests", "aiohttp"])
async def test_a_request_is_named_by_its_host_alone(bench, connect, kind):
    outcome = await bench.time_out(bench.start(connect(kind).get, "/page?silent&key=hunter2"))
    assert 'It was waiting for a reply from "127.0.0.1".' in outcome.message
    assert "hunter2" not in outcome.message
    assert "model" not in outcome.message


async def test_after_a_whole_reply_the_agents_own_function_is_named(bench, connect, logs):
    client, released = connect("httpx2-async"), threading.Event()

    def fetch_report():
        released.wait()

    async def agent():
        await client.ask("hello")
        await asyncio.to_thread(fetch_report)

    run = bench.start(agent)
    await until(lambda: a_thread_is_in("fetch_report"))
    await bench.clock.advance(IDLE)
    released.set()
    message = (await bench.outcome(run)).message
    assert 'It was in the function "fetch_report".' in message
    assert "model" not in message


async def test_instrument_is_suspected_only_if_it_is_missing(bench, instrumented, logs):
    await bench.time_out(bench.start(hang), lambda: True)
    instrumented()
    await bench.time_out(bench.start(hang), lambda: True)
    hints = [line["hint"] for line in logged(logs, "timed_out")]
    assert ["instrument()" in hint for hint in hints] == [False, True]

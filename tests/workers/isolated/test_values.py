"""What goes to an isolated function, and what comes back.

The functions are nested, so that they travel whole and the child need not import pytest.
"""

import asyncio
import os
import pickle
import subprocess
import sys
import threading
import traceback

import pytest

from stallwatch import BlockingSupervisor, Isolated, current, instrument
from tests.support import ending, script, until
from tests.workers.process.support import is_running


async def test_arguments_go_and_the_value_comes_back_from_another_process(supervisor):
    shared = [1]
    agent = Isolated(lambda one, other: (os.getpid(), one is other, one + other))
    pid, is_shared, total = (await supervisor.run(agent, shared, shared)).value
    assert pid != os.getpid()
    assert not is_running(pid)
    assert is_shared
    assert total == [1, 1]


def test_an_async_function_runs_under_a_blocking_supervisor():
    async def double(number):
        await asyncio.sleep(0)
        return number * 2

    with BlockingSupervisor() as supervisor:
        assert supervisor.run(Isolated(double), 21).value == 42


async def test_100_megabytes_go_and_come_back(supervisor):
    data = os.urandom(1000) * 100_000
    is_same = (await supervisor.run(Isolated(lambda data: data), data)).value == data
    assert is_same


async def test_sending_a_value_is_not_silence(make):
    class Slow:
        def __reduce__(self):
            __import__("time").sleep(0.2)
            return bytes, (bytes(100_000),)

    agent = Isolated(lambda: [Slow() for _ in range(20)])
    assert len((await make(real_time=True, idle_timeout=3).run(agent)).value) == 20


async def test_the_child_is_light_and_has_the_gateways_path_and_directory(
    supervisor, tmp_path, monkeypatch
):
    (tmp_path / "only_here.py").write_text("WORD = 'found'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)

    def look():
        with current().tool("look"):
            heavy = {"pydantic", "structlog", "yaml", "psutil", "wrapt"} & set(sys.modules)
        return heavy, os.getcwd(), __import__("only_here").WORD

    heavy, cwd, word = (await supervisor.run(Isolated(look))).value
    assert heavy == set()
    assert cwd == str(tmp_path)
    assert word == "found"


def test_main_travels_and_is_not_run_again_and_prints_are_kept(tmp_path):
    source = """
        import subprocess
        print("main", "cloudpickle" in sys.modules, flush=True)
        class Answer:
            pass
        def agent():
            print("printed", repr(sys.stdin.read()))
            print("complained", file=sys.stderr)
            subprocess.run(["echo", "echoed"])
            return Answer()
        print(type(run(Supervisor().run(Isolated(agent))).value) is Answer)
    """
    (gateway := tmp_path / "gateway.py").write_text(script(source)[2])
    done = subprocess.run([sys.executable, gateway], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["main False", "printed ''", "echoed", "True"]
    assert done.stderr == "complained\n"


async def test_it_is_instrumented_while_the_gateway_is(supervisor, monkeypatch):
    monkeypatch.setenv("PYTHON_THREAD_INHERIT_CONTEXT", "0")  # Or Python would pass the tracker on.

    def from_a_pool():
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor() as pool:
            return pool.submit(current).result() is current()

    undo = instrument()
    try:
        assert (await supervisor.run(Isolated(from_a_pool))).value
    finally:
        undo()
    assert not (await supervisor.run(Isolated(from_a_pool))).value


async def test_an_exception_with_its_own_signature_comes_back_with_its_traceback(supervisor):
    class Refused(Exception):
        def __init__(self, *, status):
            super().__init__(f"status {status}")
            self.status = status

    def ask():
        raise Refused(status=429)

    outcome = await supervisor.run(Isolated(ask))
    assert ending(outcome) == ("failed", "error")
    assert isinstance(outcome.error, Refused)
    assert outcome.error.status == 429
    assert "raise Refused(status=429)" in "".join(traceback.format_exception(outcome.error))


async def test_an_os_error_with_its_own_signature_comes_back_as_it_was(supervisor):
    class Missing(OSError):
        def __init__(self, path):
            super().__init__(2, "no such model", path)

    def load():
        raise Missing("small.bin")

    error = (await supervisor.run(Isolated(load))).error
    assert isinstance(error, Missing)
    assert str(error) == "[Errno 2] no such model: 'small.bin'"


def _cases():
    class Unloadable:
        def __reduce__(self):
            return int, ("x",)

    def raises():
        raise ValueError(threading.Lock())

    lock = threading.Lock()
    return {
        "the function <lambda> cannot be pickled": (lambda: lock,),
        "argument 2 of max (lock) cannot be pickled": (max, 1, lock),
        "argument 1 of id cannot be unpickled": (id, Unloadable()),
        "the value of <lambda> (list) cannot be pickled": (
            lambda: [bytes(10**6), threading.Lock()],
        ),
        "the value of Unloadable (Unloadable) cannot be unpickled": (Unloadable,),
        "the ValueError that raises raised cannot be pickled": (raises,),
    }


@pytest.mark.parametrize("words", _cases())
async def test_what_cannot_travel_fails_the_run_and_is_named(supervisor, words):
    function, *args = _cases()[words]
    outcome = await supervisor.run(Isolated(function), *args)
    assert ending(outcome) == ("failed", "error")
    assert isinstance(outcome.error, pickle.PickleError)
    assert str(outcome.error).startswith(words)
    assert outcome.liveness == "exited"


async def test_sys_exit_is_an_error_as_in_a_thread(supervisor):
    outcome = await supervisor.run(Isolated(sys.exit), 3)
    assert ending(outcome) == ("failed", "error")
    assert outcome.error.code == 3


async def test_an_exit_with_no_result_is_a_failure_even_with_status_0(supervisor):
    outcome = await supervisor.run(Isolated(lambda: os._exit(0)))
    assert ending(outcome) == ("failed", "exited")
    assert "exited with status 0" in str(outcome.error)


async def test_a_segfault_is_a_failure_that_shows_the_line(supervisor):
    def crash():
        import ctypes
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    outcome = await supervisor.run(Isolated(crash))
    assert ending(outcome) == ("failed", "exited")
    assert "SIGSEGV" in str(outcome.error)
    assert "ctypes.string_at(0)" in outcome.error.__notes__[0]


async def test_a_fork_that_returns_too_does_not_give_the_result(supervisor):
    def forks():
        if (pid := os.fork()) == 0:
            with current().tool("in the fork"):
                return "fork"
        os.waitpid(pid, 0)
        return "function"

    assert (await supervisor.run(Isolated(forks))).value == "function"


async def test_no_descriptor_or_thread_is_left(supervisor):
    def held():
        ours = [t for t in threading.enumerate() if t.name.endswith(("-orders", "-child"))]
        return len(ours), len(os.listdir("/dev/fd"))

    await until(lambda: held()[0] == 0)
    before = held()
    assert (await supervisor.run(Isolated(int))).ok
    await until(lambda: held()[0] == 0 and held() <= before)


async def test_an_application_with_no_interpreter_gets_a_failed_run(supervisor, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    outcome = await supervisor.run(Isolated(int))
    assert ending(outcome) == ("failed", "error")
    assert "frozen application" in str(outcome.error)


async def test_stream_refuses_it(supervisor):
    with pytest.raises(TypeError, match="cannot be streamed"):
        supervisor.stream(Isolated(int))


@pytest.mark.parametrize(
    ("make_agent", "words"),
    [
        (lambda: 5, "needs a callable"),
        (lambda: asyncio.sleep(0), r"not Isolated\(function\(\*args\)\)"),
        (lambda: lambda: (yield), "generator"),
    ],
)
def test_what_is_not_a_function_is_refused_at_once(make_agent, words):
    with pytest.raises(TypeError, match=words):
        Isolated(make_agent())


async def test_an_async_span_with_a_limit_of_its_own_is_reported(supervisor):
    async def agent():
        async with current().tool("search", idle_timeout=60):
            pass

    outcome = await supervisor.run(Isolated(agent))
    assert outcome.ok, outcome.error
    assert outcome.activity.trail[0].startswith("tool search: done")

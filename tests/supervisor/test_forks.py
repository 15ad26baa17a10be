"""Real forks, each in a gateway of its own."""

import os
import textwrap

import pytest

from tests.support import run_script

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

FORKED = """
import gc, structlog, warnings
structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of a fork with threads.

def fork(child):
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        child()
        gc.collect()
        sys.exit()
    return lambda: os.waitpid(pid, 0)
"""


def gateway(source, *args):
    return run_script(FORKED + textwrap.dedent(source), *args).splitlines()


def test_a_blocking_supervisor_starts_again_in_a_child_and_leaves_the_parents_runs_alone():
    source = """
        blocking, go_on = BlockingSupervisor(), threading.Event()

        def agent():
            yield "before"
            go_on.wait()
            yield "after"

        def child():
            print(blocking.runs(), blocking.run(os.getpid, session="a").value == os.getpid())
            try:
                next(stream)
            except RuntimeError as error:
                print("forked" in str(error))

        with blocking.lock("a") as lease, blocking.stream(agent, session=lease) as stream:
            print(next(stream))
            fork(child)()
            go_on.set()
            print(*stream, stream.outcome.state)
    """
    assert gateway(source) == ["before", "[] True", "True", "after completed"]


def test_a_child_has_its_own_identity_and_connections_in_a_store(tmp_path):
    source = """
        blocking = BlockingSupervisor(Settings(store=sys.argv[1]))
        to_parent, to_child = os.pipe(), os.pipe()

        def child():
            print(blocking.run(str, session="a", if_busy="reject").reason)
            print(blocking.run(str, session="b").run_id.split("-")[0] != first.split("-")[0])
            os.write(to_parent[1], b".")
            os.read(to_child[0], 1)
            blocking.run(str, session="after the parent has closed the store")
            sys.stdout.flush()
            os._exit(0)

        first = blocking.run(str, session="a").run_id
        with blocking.lock("a"):
            wait = fork(child)
            os.read(to_parent[0], 1)
        blocking.shutdown()
        os.write(to_child[1], b".")
        wait()
        print(blocking.record("after the parent has closed the store") is not None)
    """
    assert gateway(source, tmp_path / "runs.db") == ["busy", "True", "True"]


def test_a_used_supervisor_refuses_every_call_in_a_child_and_an_unused_one_works():
    source = """
        used, unused = Supervisor(), Supervisor()
        calls = [
            lambda: used.run(str), lambda: used.start(str), lambda: used.run_blocking(str),
            lambda: used.stream(str), lambda: used.cancel("a"), lambda: used.lock("a").__aenter__(),
            lambda: used.record("a"), used.runs, used.reap, used.shutdown, used.__aenter__,
        ]

        async def child():
            for call in calls:
                try:
                    await call()
                except RuntimeError as error:
                    print("forked" in str(error))
            print((await unused.run(str)).state)

        run(used.run(str))
        fork(lambda: run(child()))()
    """
    assert gateway(source) == ["True"] * 11 + ["completed"]

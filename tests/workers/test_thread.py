import asyncio
import contextlib
import gc
import sqlite3
import threading
import time

import pytest

from stallwatch import Interrupted, current
from tests.support import answer, run_script, until


def test_64_hung_threads_time_out_and_block_nothing():
    source = """
        import structlog
        structlog.configure(logger_factory=structlog.ReturnLoggerFactory())

        async def main():
            async with Supervisor(Settings(idle_timeout=0.3, interrupt_grace=0.1)) as supervisor:
                hung = await asyncio.gather(*(supervisor.run(time.sleep, 999) for _ in range(64)))
                print(len(hung), {f"{outcome.state} {outcome.liveness}" for outcome in hung})
                healthy = await supervisor.run(str, "healthy", limits=Limits(idle_timeout=60))
                print(healthy.value, await asyncio.to_thread(str, "to_thread"))
        run(main())
    """
    assert run_script(source) == "64 {'timed_out live'}\nhealthy to_thread\n"


async def test_no_run_meets_what_another_left_in_a_threading_local(supervisor):
    local = threading.local()
    await supervisor.run(setattr, local, "user", "alice")
    assert (await supervisor.run(getattr, local, "user", None)).value is None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # It is not closed.
async def test_a_stopped_threads_transaction_neither_holds_its_lock_nor_is_saved(make, tmp_path):
    supervisor, local, debited = make(real_time=True), threading.local(), threading.Event()

    def transfer():
        local.connection = sqlite3.connect(tmp_path / "ledger")
        local.connection.execute("CREATE TABLE ledger (entry)")
        local.connection.execute("INSERT INTO ledger VALUES ('debit')")
        debited.set()
        current().sleep_blocking(60)

    def note():
        with contextlib.closing(sqlite3.connect(tmp_path / "ledger", timeout=30)) as connection:
            connection.execute("INSERT INTO ledger VALUES ('note')")
            return connection.execute("SELECT entry FROM ledger").fetchall()

    run = supervisor.start(transfer)
    await until(debited.is_set)
    gc.collect()  # As in a long turn, the connection is no longer young.
    run.cancel()
    await run.wait()
    assert (await supervisor.run(note)).value == [("note",)]


async def test_a_runs_thread_is_a_daemon_that_ends_with_it(supervisor):
    thread = (await supervisor.run(threading.current_thread)).value
    assert thread.daemon
    await until(lambda: not thread.is_alive(), patience=5)


async def test_a_system_out_of_threads_fails_the_run_and_frees_the_session(supervisor, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    outcome = await supervisor.run(time.sleep, 0, session="a")
    assert (outcome.state, outcome.liveness) == ("failed", "exited")
    assert (await supervisor.run(answer, session="a")).ok


async def test_a_sleeping_thread_wakes_at_the_interrupt_and_may_return_its_draft(supervisor, clock):
    asleep = threading.Event()

    def draft():
        try:
            asleep.set()
            current().sleep_blocking(999)
        except Interrupted:
            return "half a reply"

    run = supervisor.start(draft)
    await until(asleep.is_set)
    await clock.advance(1800)
    outcome = await run.wait()
    assert (outcome.reason, outcome.liveness, outcome.partial) == ("idle", "exited", "half a reply")


async def test_an_abandoned_thread_starts_no_new_tool(supervisor, clock):
    stuck, free, tools = threading.Event(), threading.Event(), []

    def agent():
        for name in ("first", "second"):
            with current().tool(name):
                tools.append(name)
                _ = stuck.set(), free.wait(60)  # One line, as the stack may be read in either.

    run = supervisor.start(agent)
    await until(stuck.is_set)
    await clock.advance(1805)
    outcome = await run.wait()
    free.set()
    await until(lambda: run.liveness == "exited")
    assert (outcome.liveness, tools) == ("live", ["first"])
    assert "free.wait(60)" in outcome.stack
    assert "_workers" not in outcome.stack


@contextlib.contextmanager
def traced():
    with current().tool("query"):
        yield


def directly(work):
    with current().tool("query"):
        work()


def on_an_exit_stack(work):
    with contextlib.ExitStack() as stack:
        stack.enter_context(traced())
        work()


def by_a_hook_that_is_never_undone(work):
    def on_tool_start():
        current().tool("query").__enter__()

    on_tool_start()
    work()


@pytest.mark.parametrize(
    "in_span",
    [directly, by_a_hook_that_is_never_undone, on_an_exit_stack, traced()(lambda work: work())],
)
async def test_a_tool_left_running_in_another_thread_keeps_the_run_live(supervisor, clock, in_span):
    stuck, free = threading.Event(), threading.Event()

    def tool():
        in_span(lambda: (stuck.set(), free.wait(60)))

    async def agent():
        await asyncio.to_thread(tool)

    run = supervisor.start(agent)
    await until(stuck.is_set)
    await clock.advance(1805)
    outcome = await run.wait()
    free.set()
    assert (outcome.liveness, "free.wait(60)" in outcome.stack) == ("live", True)
    await until(lambda: not supervisor.runs())


async def test_such_a_thread_is_live_until_its_last_span_ends(supervisor, clock):
    stuck, first_ends, free = threading.Event(), threading.Event(), threading.Event()

    def tools():
        first = current().tool("first")
        first.__enter__()
        with current().tool("second"):
            stuck.set()
            first_ends.wait(60)
            first.__exit__(None, None, None)
            stuck.set()
            free.wait(60)

    async def agent():
        await asyncio.to_thread(tools)

    run = supervisor.start(agent)
    await until(stuck.is_set)
    await clock.advance(1805)
    await run.wait()
    stuck.clear()
    first_ends.set()
    await until(stuck.is_set)
    liveness = run.liveness
    free.set()
    assert liveness == "live"
    await until(lambda: run.liveness == "exited")


async def test_a_span_that_a_finished_thread_left_open_does_not(supervisor):
    entered = asyncio.Event()

    async def agent():
        await asyncio.to_thread(lambda: current().tool("query").__enter__())
        entered.set()
        await asyncio.sleep(999)

    run = supervisor.start(agent)
    await entered.wait()
    run.cancel()
    assert (await run.wait()).liveness == "exited"


async def test_an_agent_cancelled_before_its_thread_begins_is_not_called(supervisor, monkeypatch):
    held, called = [], []
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", lambda thread: held.append(thread))
        run = supervisor.start(called.append, "agent")
    run.cancel()
    held[0].start()
    assert ((await run.wait()).liveness, called) == ("exited", [])

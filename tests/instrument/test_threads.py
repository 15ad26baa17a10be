"""The plain threads that a run starts, which may be a library's workers."""

import asyncio
import contextvars
import multiprocessing
import queue
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
from anyio._backends._asyncio import AsyncIOBackend

import stallwatch
from examples.model_server import REPLY
from stallwatch import Interrupted, current
from tests.instrument.threads import Gate, abandon, in_thread, result_of
from tests.support import answer, hang, run_script, until

pytestmark = pytest.mark.usefixtures("instrumented")
OUTSIDE = current()


class Subclass(threading.Thread):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def run(self):
        self.work()


class Worker:
    """A library's thread, which its first user starts and all then share."""

    def __init__(self):
        self.inbox, self.thread = queue.SimpleQueue(), None

    def submit(self, function, *args):
        if self.thread is None:
            self.thread = threading.Thread(target=self.serve, daemon=True)
            self.thread.start()
        self.inbox.put((future := Future(), function, args))
        return future

    def serve(self):
        for future, function, args in iter(self.inbox.get, None):
            try:
                future.set_result(function(*args))
            except BaseException as error:
                future.set_result(error)


@pytest.fixture
def worker():
    worker = Worker()
    yield worker
    worker.inbox.put(None)


def beside(start, *call):
    """An agent that starts some work and hangs, and a list for the future of that work."""
    futures = []

    async def agent():
        futures.append(start(*call))
        await hang()

    return agent, futures


def is_outside():
    return current() is OUTSIDE


@pytest.mark.parametrize(
    "make_thread",
    [lambda work: threading.Thread(target=work), Subclass, lambda work: threading.Timer(0, work)],
    ids=["target", "subclass", "timer"],
)
async def test_a_thread_reports_to_the_run_that_started_it(bench, make_thread):
    def agent():
        thread = make_thread(lambda: current().touch("from a thread"))
        thread.start()
        thread.join()

    assert (await bench.run(agent)).activity.last_activity_desc == "from a thread"


async def test_a_thread_gets_no_other_context_variables_than_it_would_have_had(bench):
    variable = contextvars.ContextVar("variable", default="unset")
    variable.set("set")
    outcome = await bench.run(lambda: in_thread(variable.get).result())
    assert outcome.value == in_thread(variable.get).result()


async def test_a_thread_outside_a_span_keeps_nothing_live(bench, gate):
    agent, _ = beside(in_thread, gate.block_here)
    assert (await abandon(bench, bench.start(agent), gate)).liveness == "exited"


async def test_a_job_that_a_thread_submits_keeps_nothing_live(bench, gate):
    pool = ThreadPoolExecutor(1)
    agent, _ = beside(in_thread, pool.submit, gate.block_here)
    assert (await abandon(bench, bench.start(agent), gate)).liveness == "exited"
    pool.shutdown(wait=False)


async def test_a_thread_inside_a_span_is_live(bench, gate):
    def work():
        with current().tool("build"):
            gate.block_here()

    outcome = await abandon(bench, bench.start(beside(in_thread, work)[0]), gate)
    assert outcome.liveness == "live"
    assert "block_here" in outcome.stack


async def test_a_thread_never_gets_interrupted_from_the_tracker_it_inherited(bench, gate):
    def work():
        tracker, span = current(), current().tool("made before")
        gate.block_here()
        tracker.checkpoint()
        tracker.sleep_blocking(0)
        with span, tracker.api_call(), tracker.waiting("someone"):
            return "survived"

    agent, futures = beside(in_thread, work)
    await abandon(bench, bench.start(agent), gate)
    gate.open()
    assert await result_of(futures) == "survived"


async def test_a_tracker_that_was_passed_to_a_thread_still_interrupts_it(bench):
    agent, futures = beside(lambda: in_thread(current().sleep_blocking, 60))
    await bench.time_out(bench.start(agent), lambda: futures)
    assert isinstance(await result_of(futures), Interrupted)


async def test_a_thread_is_outside_a_run_that_has_completed(bench, worker):
    assert (await bench.run(lambda: worker.submit(is_outside).result())).value is False
    assert worker.submit(is_outside).result() is True


async def test_a_worker_serves_other_runs_after_its_starters_timeout(bench, worker, connect):
    client = connect("httpx")
    agent, futures = beside(worker.submit, client.ask, "model:hang")
    outcome = await bench.time_out(bench.start(agent))
    assert outcome.activity.api_call_count == 1
    assert outcome.liveness == "exited"
    assert isinstance(await result_of(futures), client.errors)
    assert worker.submit(is_outside).result() is True
    assert (await bench.run(lambda: worker.submit(client.ask, "hello").result())).value == REPLY


async def test_a_thread_keeps_nothing_of_a_run_that_timed_out(bench, worker):
    async def agent(argument):
        worker.submit(int)
        try:
            await hang()
        except BaseException:
            return argument

    argument = Gate()
    run = bench.start(agent, argument)
    await bench.time_out(run, lambda: worker.thread)
    reference, argument, run = weakref.ref(argument), None, None
    await bench.collected(reference)


async def test_a_thread_may_queue_a_run_behind_the_one_that_started_it(bench):
    agent, futures = beside(in_thread, lambda: bench.supervisor.run_blocking(answer, session="s"))
    first = bench.start(agent, session="s")
    await until(lambda: len(bench.supervisor.runs()) == 2 or (futures and futures[0].done()))
    first.cancel()
    assert (await result_of(futures)).value == "done"


async def test_a_run_that_a_thread_starts_is_an_agent_again(bench, connect):
    call = (bench.supervisor.run_blocking, connect("httpx").get, "/page?hang")
    agent, futures = beside(in_thread, *call)
    outer = bench.start(agent)
    await until(lambda: bench.server.stalls)
    next(run for run in bench.supervisor.runs() if run.id != outer.id).cancel()
    assert (await result_of(futures)).liveness == "exited"


async def test_the_threads_of_a_multiprocessing_pool_inherit_nothing(bench):
    def agent():
        with ThreadPool(1) as pool:
            return pool.apply(is_outside)

    assert (await bench.run(agent)).value is True


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
async def test_a_process_pools_workers_and_manager_inherit_nothing(bench):
    def agent():
        seen = []
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(subprocess.call, ["sleep", "0.1"])
            future = pool.submit(is_outside)
            future.add_done_callback(lambda _: seen.append(is_outside()))
        return [future.result(), *seen]

    assert (await bench.run(agent)).value == [True, True]


START_OTHER = {
    "opentelemetry": """
        from opentelemetry import baggage, context
        from opentelemetry.instrumentation.threading import ThreadingInstrumentor
        ThreadingInstrumentor().instrument()
        mark = lambda: context.attach(baggage.set_baggage("mark", "kept"))
        read = lambda: baggage.get_baggage("mark")
        saw_a_process = lambda: True
    """,
    "sentry": """
        import sentry_sdk
        from sentry_sdk.integrations.stdlib import StdlibIntegration
        from sentry_sdk.integrations.threading import ThreadingIntegration

        class InMemory(sentry_sdk.Transport):
            def capture_envelope(self, envelope):
                pass

        crumbs = []
        sentry_sdk.init(
            dsn="",
            transport=InMemory(),
            spotlight=False,
            default_integrations=False,
            auto_enabling_integrations=False,
            integrations=[StdlibIntegration(), ThreadingIntegration()],
            before_breadcrumb=lambda crumb, hint: crumbs.append(crumb["type"]),
        )
        mark = lambda: sentry_sdk.get_current_scope().set_tag("mark", "kept")
        read = lambda: sentry_sdk.get_current_scope()._tags.get("mark")
        saw_a_process = lambda: "subprocess" in crumbs
    """,
}


@pytest.mark.parametrize("other", START_OTHER)
@pytest.mark.parametrize("order", ["before", "after"])
def test_other_instrumentation_works_beside_it_and_after_its_undo(other, order):
    source = f"""
        import concurrent.futures, subprocess, structlog
        structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
        if sys.argv[1] == "before":
            instrument()
        {START_OTHER[other]}
        undo, outside = instrument(), current()

        def agent():
            mark()
            seen = []
            look = lambda: seen.append((read(), current() is not outside))
            for thread in (threading.Thread(target=look), threading.Timer(0, look)):
                thread.start()
                thread.join()
            with concurrent.futures.ThreadPoolExecutor() as pool:
                pool.submit(look)
            return len(seen), set(seen)

        async def main():
            async with Supervisor() as supervisor:
                print(*(await supervisor.run(agent)).value)
                limits = Limits(idle_timeout=1.5)  # The program must have begun by then.
                stuck = await supervisor.run(subprocess.run, ["sleep", "20"], limits=limits)
                print(stuck.liveness, saw_a_process())
                undo()
                print(*(await supervisor.run(agent)).value)

        run(main())
    """
    python_passes_it_on = bool(getattr(sys.flags, "thread_inherit_context", 0))
    assert run_script(source, order).splitlines() == [
        "3 {('kept', True)}",
        "exited True",
        f"3 {{('kept', {python_passes_it_on})}}",
    ]


def test_the_undo_of_opentelemetry_removes_its_hooks_and_not_ours(monkeypatch):
    monkeypatch.setenv("PYTHON_THREAD_INHERIT_CONTEXT", "0")  # Or Python would pass the mark on.
    source = f"""
        import concurrent.futures, structlog
        structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
        {START_OTHER["opentelemetry"]}
        undo, outside = instrument(), current()
        ThreadingInstrumentor().uninstrument()

        def agent():
            mark()
            look = lambda: print(read(), current() is not outside)
            thread = threading.Thread(target=look)
            thread.start()
            thread.join()
            with concurrent.futures.ThreadPoolExecutor() as pool:
                pool.submit(look)
            timer = threading.Timer(0, lambda: print(current() is not outside))
            timer.start()
            timer.join()

        async def main():
            async with Supervisor() as supervisor:
                await supervisor.run(agent)
            undo()
            print(hasattr(threading.Thread.start, "__wrapped__"))

        run(main())
    """
    assert run_script(source).splitlines() == ["None True", "None True", "True", "False"]


def test_undo_restores_every_class(instrumented):
    classes = [threading.Thread, threading.Timer, ThreadPoolExecutor, subprocess.Popen]
    classes += [asyncio.BaseEventLoop, asyncio.subprocess.Process, AsyncIOBackend]

    def members():
        return {(kind, name): id(value) for kind in classes for name, value in vars(kind).items()}

    instrumented()
    before = members()
    undo = stallwatch.instrument()
    during = members()
    undo()
    assert during != before
    assert members() == before

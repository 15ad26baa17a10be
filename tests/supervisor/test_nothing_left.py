import asyncio
import contextvars
import gc
import json
import sys
import weakref

import pytest

from stallwatch import current
from tests.support import answer, hang, run_script, turns, until
from tests.trials import trial

REQUEST = contextvars.ContextVar("request")


class Thing:
    def get_activity_summary(self):
        return {}

    def interrupt(self, reason):
        pass

    def notify(self, event):
        pass


def use(thing):
    current().follow(thing)
    current().on_interrupt(lambda: thing)
    current().tool("left open").__enter__()
    return thing


async def use_and_hang(thing):
    use(thing)
    await hang()


def use_and_fail(thing):
    raise ValueError(use(thing))


@pytest.mark.parametrize("agent", [answer, use, use_and_hang, use_and_fail])
async def test_a_finished_run_holds_on_to_nothing(make, events, logs, agent):
    supervisor = make(real_time=True)
    tasks = asyncio.all_tasks()

    async def handle(thing):
        REQUEST.set(thing)
        run = supervisor.start(agent, thing, session="a", notify=thing.notify, metadata={1: thing})
        await turns()
        if agent is use_and_hang:
            run.cancel()
        await run.wait()
        return weakref.ref(thing)

    alive = await asyncio.create_task(handle(Thing()))
    events.clear()
    await until(lambda: gc.collect() >= 0 and alive() is None, patience=5)
    assert asyncio.all_tasks() == tasks


@pytest.mark.skipif(sys.version_info < (3, 14), reason="threads inherit no context before 3.14")
def test_an_idle_thread_holds_on_to_nothing_of_the_caller_that_started_it(monkeypatch):
    monkeypatch.setenv("PYTHON_THREAD_INHERIT_CONTEXT", "1")  # As in the free-threaded build.
    source = """
        import contextvars, gc, weakref, structlog
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(50))

        async def handle(supervisor):
            contextvars.ContextVar("request").set(request := asyncio.Event())
            await supervisor.run(int)
            return weakref.ref(request)

        async def main():
            async with Supervisor() as supervisor:
                alive = await asyncio.create_task(handle(supervisor))
                deadline = time.monotonic() + 5
                while alive() and time.monotonic() < deadline:
                    await asyncio.sleep(0.01)
                    gc.collect()
                print(alive())
        run(main())
    """
    assert run_script(source) == "None\n"


@trial("runs", short=12_000, long=100_000)  # One block left by each run of a rare kind must show.
def test_memory_is_flat_over_many_runs_and_no_timer_is_left(runs):
    source = """
        import gc, json, structlog
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(50))

        async def work():
            with current().tool("search"):
                current().touch()

        async def batch(supervisor, first, count):
            for index in range(first, first + count):
                if index % 100 == 0:
                    async with supervisor.lock(str(index)) as lease:
                        await supervisor.run(int, session=lease)
                elif index % 100 == 1:
                    run = supervisor.start(asyncio.sleep, 99, session=str(index))
                    run.cancel()
                    await run.wait()
                else:
                    await supervisor.run(work, session=str(index))
            await asyncio.sleep(0.01)
            # The interpreter's cache of attribute names grows by hundreds of blocks, to a bound.
            (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
            gc.collect()
            return sys.getallocatedblocks()

        async def main():
            supervisor = Supervisor()
            before = await batch(supervisor, 0, 2000)
            # Both counts follow a batch of one size: a free-threaded build frees some blocks late.
            await batch(supervisor, 2000, int(sys.argv[1]) - 2000)
            after = await batch(supervisor, int(sys.argv[1]), 2000)
            timers = [t for t in asyncio.get_running_loop()._scheduled if not t.cancelled()]
            print(json.dumps([after - before, len(timers), len(asyncio.all_tasks())]))
        asyncio.run(main())
    """
    blocks, timers, tasks = json.loads(run_script(source, runs))
    assert (blocks < 100, timers, tasks) == (True, 0, 1), blocks


def test_a_shared_workers_old_items_are_freed_without_the_collector():
    source = """
        import weakref
        instrument()
        items = weakref.WeakSet()

        async def serve(queue):
            while True:
                (await queue.get()).set_result(None)

        async def agent(queue):
            items.add(reply := asyncio.get_running_loop().create_future())
            queue.put_nowait(reply)
            await reply

        async def main():
            worker = asyncio.create_task(serve(queue := asyncio.Queue()))
            async with Supervisor() as supervisor:
                gc.disable()
                for _ in range(20):
                    await supervisor.run(agent, queue)
                print(len(items))

        run(main())
    """
    assert int(run_script(source)) <= 2  # The worker still has the last in hand.


def test_no_thread_outlives_a_shutdown():
    source = """
        async def main():
            async with Supervisor() as supervisor:
                await asyncio.gather(*(supervisor.run(time.sleep, 0.01) for _ in range(10)))
            for thread in set(threading.enumerate()) - {threading.main_thread()}:
                thread.join(5)
            print(threading.active_count())
        run(main())
    """
    assert run_script(source) == "1\n"


async def test_the_monitor_stops_with_the_last_run_and_lease(make, inside):
    supervisor = make(real_time=True)
    async with supervisor.lock("a") as lease:
        await supervisor.run(answer, session=lease)
        assert inside.is_monitoring(supervisor)
    await asyncio.sleep(0.01)
    assert not inside.is_monitoring(supervisor)

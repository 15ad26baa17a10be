"""What the tests of jobs, threads and processes share."""

import threading
from concurrent.futures import Future

from tests.support import until


class Gate:
    """Work that blocks its thread until the test opens it."""

    def __init__(self):
        self.reached = threading.Event()
        self._opened = threading.Event()
        self.open = self._opened.set

    def block_here(self):
        self.reached.set()
        assert self._opened.wait(60)


def in_thread(function, *args):
    """Call it in a plain thread. Gives a future of its value, or of what it raises."""
    future = Future()

    def work():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_result(error)

    threading.Thread(target=work, daemon=True).start()
    return future


async def result_of(futures):
    await until(lambda: futures and futures[0].done())
    return futures[0].result()


async def abandon(bench, run, gate):
    """Cancel a run once a thread is at the gate, and let its grace pass."""
    await bench.reach(run, gate.reached.is_set)
    run.cancel()
    await bench.clock.advance("1h")
    return await bench.outcome(run)

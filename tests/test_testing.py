import threading

import pytest

from stallwatch import current
from tests.support import hang


async def test_advance_lets_a_pending_thread_start_first(supervisor, clock):
    began = threading.Event()

    def agent():
        began.set()
        current().sleep_blocking(999)

    supervisor.start(agent)
    await clock.advance(0)
    assert began.wait(0.5)


async def test_one_long_advance_does_each_thing_at_its_own_time(supervisor, clock):
    runs = [supervisor.start(hang, session="a") for _ in range(3)]
    await clock.advance("1 day")
    assert [(await run.wait()).elapsed for run in runs] == [1800] * 3
    assert clock.now() == 86400


async def test_an_agent_may_advance_the_clock_itself(supervisor, clock):
    async def work():
        for _ in range(10):
            await clock.advance(1000)
            current().touch()

    assert (await supervisor.run(work)).elapsed == 10_000


async def test_time_cannot_go_back(clock):
    with pytest.raises(ValueError, match="back"):
        await clock.advance(-1)

import asyncio
import time

import pytest

from stallwatch._system.patience import patient_timeout
from tests.support import hang


async def test_a_wait_with_no_answer_times_out_and_not_early():
    begun = time.monotonic()
    with pytest.raises(TimeoutError):
        async with patient_timeout(0.05):
            await hang()
    assert time.monotonic() - begun >= 0.05


async def test_time_in_which_the_loop_is_blocked_does_not_count():
    turns = 0
    async with patient_timeout(0.05):
        while turns < 4:
            time.sleep(0.06)
            await asyncio.sleep(0)
            turns += 1
    assert turns == 4

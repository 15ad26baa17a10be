"""One chat's stop harms no other, in hosts that are drawn at random."""

import gc

import pytest

from benchmarks.soak.hosts import faults_of
from tests.trials import trial


@pytest.mark.usefixtures("instrumented")
# A connection that is being made as a host closes is left to the collector, by asyncio or anyio.
@pytest.mark.filterwarnings("ignore:unclosed:ResourceWarning")
@trial("count", short=20, long=1500)
@pytest.mark.parametrize("share", [0, 1])
async def test_a_stop_ends_one_chats_work_and_leaves_the_others_as_they_were(share, count, logs):
    for seed in range(share, 2 * count, 2):
        assert (seed, await faults_of(seed)) == (seed, [])
        for line in logs:
            others = {"ann", "bob", "cyd"} - {line.get("session")}
            assert not any(f"{chat}-" in str(line) for chat in others), (seed, line)
        logs.clear()
    gc.collect()

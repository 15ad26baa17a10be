"""Moving a run, its peer and the clock in step."""

import pytest

from stallwatch import Limits
from tests.instrument.connections.peers import DONE
from tests.integrations.driving import ENDED, IDLE, STEP, until

SOON = Limits(progress_timeout=3 * IDLE)
in_grpc_group = pytest.mark.xdist_group("grpc")  # so that only one worker imports it


async def tell(bench, run, peer, message, *, is_progress):
    """Let a step pass, send the message, and wait until the run has heard it."""
    await bench.clock.advance(STEP)
    if run.state not in ENDED:
        peer.send(message)
        age = "seconds_since_progress" if is_progress else "seconds_since_activity"
        await until(lambda: getattr(run.activity, age) == 0 or run.state in ENDED)


async def stream_for_three_limits(bench, run, peer, message):
    await bench.reach(run, lambda: peer.questions)
    for number in range(3 * IDLE // STEP + 1):
        await tell(bench, run, peer, message(number), is_progress=True)
    peer.send(DONE)
    return await bench.outcome(run)

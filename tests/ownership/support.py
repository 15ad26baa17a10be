"""What the tests of whose work it is share."""

import asyncio

from tests.support import turns

HELD = "model:slow=0.2"
"""A prompt whose reply waits for `release`."""
HELD_REPLY = "1 done."


def release(server):
    server.tick(100)


async def stop(bench, run, condition=lambda: True):
    """Cancel a run once the condition holds, and give its outcome."""
    await turns()
    await bench.reach(run, condition)
    run.cancel()
    return await bench.outcome(run)


def asked(server, count=1):
    return lambda: len(server.requests) >= count


async def answer_with(reply, call):
    """A worker's part: whatever comes of the call is the reply, if anyone still wants it."""
    try:
        value = await call
    except Exception as error:
        value = error
    reply.done() or reply.set_result(value)
    return value


def new_future():
    return asyncio.get_running_loop().create_future()

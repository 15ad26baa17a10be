"""The baseline: the fixed poll loop that gateways write for themselves.

It is written in its best form. The activity exists before the agent does, reading it takes no lock,
and a coroutine is cancelled as well as interrupted.
"""

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any

POLL_INTERVAL = 5.0


class Activity:
    def __init__(self) -> None:
        self.at = time.monotonic()
        self.description = "starting"
        self.interrupted = False

    def touch(self, description: str = "") -> None:
        self.at = time.monotonic()
        self.description = description


async def supervise(agent: Callable[[Activity], Any], limit: float) -> Any:
    """Give what `agent(activity)` returns, or raise TimeoutError."""
    activity = Activity()
    future: asyncio.Future[Any]
    if inspect.iscoroutinefunction(agent):
        future = asyncio.create_task(agent(activity))
    else:
        future = asyncio.get_running_loop().run_in_executor(None, agent, activity)
    while True:
        done, _ = await asyncio.wait([future], timeout=POLL_INTERVAL)
        if done:
            return future.result()
        if time.monotonic() - activity.at >= limit:
            activity.interrupted = True
            future.cancel()
            raise TimeoutError(activity.description)

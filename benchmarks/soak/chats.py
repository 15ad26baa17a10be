"""The gateway's side of the soak: each job is carried out by a chat's task."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack
from typing import Any

from stallwatch import Command, Isolated, Lease, Limits, Outcome, Run, Supervisor

from . import agents
from .jobs import BLOCK, Job
from .referee import Referee
from .shared import Shared

CHATS = 1200
ARRIVALS_IN_A_TURN = 10
"""If all the chats began in one turn of the loop, it would last seconds on a busy machine."""

Gateways = dict[str, list[Supervisor]]
"""The supervisors that share each store."""

# Only an agent that ignores its interrupt has short graces. Any other must exit within its own.
_LIMITS = {
    "deaf": Limits(interrupt_grace=0.3, terminate_grace=0.3),
    "hold the GIL": Limits(interrupt_grace=0.3, terminate_grace=0.3),
    "block the loop": Limits(idle_timeout=BLOCK),
} | dict.fromkeys(
    agents.CALLS, Limits(idle_timeout=agents.CALL_LIMIT, hedge_after=agents.HEDGE_AFTER)
)


async def serve(jobs: Iterator[Job], gateways: Gateways, referee: Referee, shared: Shared) -> None:
    """Takes jobs as fast as the machine allows, with up to `CHATS` under way."""
    room = asyncio.Semaphore(CHATS)
    async with asyncio.TaskGroup() as chats:
        for number, job in enumerate(jobs):
            await room.acquire()
            chat = chats.create_task(_chat(job, gateways, referee, shared))
            chat.add_done_callback(lambda _: room.release())
            if number % ARRIVALS_IN_A_TURN == 0:
                await asyncio.sleep(0)


async def _chat(job: Job, gateways: Gateways, referee: Referee, shared: Shared) -> None:
    sharing = gateways[job.store]
    supervisor = sharing[job.gateway % len(sharing)]
    async with AsyncExitStack() as stack:
        lease = None
        if job.is_locked:
            lease = await stack.enter_async_context(supervisor.lock(job.session))
            stack.enter_context(referee.holding(lease))
        witness = agents.Witness(job.behaviour, shared)
        await _carry_out(job, supervisor, lease, witness, referee)
        if witness.released:
            witness.released.set()


def _agent(job: Job, witness: agents.Witness) -> tuple[Any, ...]:
    """The agent, and its arguments."""
    if job.worker == "command":
        return (Command(["sh", "-c", agents.SCRIPTS[job.behaviour]]),)
    if job.worker == "isolated":
        return Isolated(agents.in_process), job.behaviour
    if job.worker == "task":
        return agents.stream_in_task if job.reader else agents.in_task, job.behaviour, witness
    return agents.stream_in_thread if job.reader else agents.in_thread, job.behaviour, witness


async def _carry_out(
    job: Job,
    supervisor: Supervisor,
    lease: Lease | None,
    witness: agents.Witness,
    referee: Referee,
) -> None:
    options = {"session": lease or job.session, "limits": _LIMITS.get(job.behaviour)}
    text: str | None = None
    outcome: Outcome[Any]
    if job.reader is None:
        run = supervisor.start(*_agent(job, witness), **options)
        referee.expect(run, job, lease, witness)
        is_cancelled = await _race_a_cancel(job, run)
        outcome = await run.wait()
    else:
        async with supervisor.stream(*_agent(job, witness), **options) as stream:
            referee.expect(stream.run, job, lease, witness)
            is_cancelled, text = await _race_a_cancel(job, stream.run), ""
            if job.reader == "none":
                await stream.run.wait()
            async for item in stream:
                text += item
                if job.reader == "one":
                    break
        outcome = stream.outcome
    await asyncio.sleep(0)  # The `finished` event may be a turn behind the outcome.
    referee.judge(outcome, text, is_cancelled)


async def _race_a_cancel(job: Job, run: Run[Any]) -> bool:
    """Whether a cancel was sent, and ended the run."""
    if job.cancel_after is None:
        return False
    await asyncio.sleep(job.cancel_after)
    return run.cancel()

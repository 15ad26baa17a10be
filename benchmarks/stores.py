"""The runs that one process finishes each second, with no store, with SQLite and with Redis."""

import asyncio
import tempfile
import time

from stallwatch import Settings, Supervisor

from .costs import Trial, medians, nothing
from .redis_server import redis_server

MANY = 100
ROUNDS = 9
_RUNS_IN_A_CHAT = {1: 100, MANY: 10}


def _rate(supervisor: Supervisor, chats: int) -> Trial:
    """Each run has a session, so with a store it takes a lock there as well as writing a record."""
    runs = _RUNS_IN_A_CHAT[chats]

    async def chat(session: str) -> None:
        for _ in range(runs):
            assert (await supervisor.run(nothing, session=session)).ok

    async def trial() -> float:
        began = time.perf_counter()
        await asyncio.gather(*(chat(str(number)) for number in range(chats)))
        return chats * runs / (time.perf_counter() - began)

    return trial


async def runs_each_second() -> dict[str, list[float]]:
    """For each store: one at a time, and `MANY` at once."""
    with tempfile.TemporaryDirectory() as folder, redis_server(folder) as url:
        async with (
            Supervisor(Settings(store=None)) as plain,
            Supervisor(Settings(store=f"{folder}/stallwatch.db")) as sqlite,
            Supervisor(Settings(store=url)) as redis,
        ):
            supervisors = {"No store": plain, "SQLite": sqlite, "Redis": redis}
            columns = [
                await medians(*(_rate(each, chats) for each in supervisors.values()), rounds=ROUNDS)
                for chats in _RUNS_IN_A_CHAT
            ]
    return {name: rates for name, *rates in zip(supervisors, *columns, strict=True)}

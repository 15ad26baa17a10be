"""Another process on a store: `python -m tests.store.child JOB LOCATION NAME [FOLDER]`."""

import asyncio
import itertools
import sys
from pathlib import Path

from stallwatch._store import open_store
from tests.store.support import Owner, row, ticket

TURNS = 25


async def write_forever(store, name):
    """Prints the id of each row once its write has returned."""
    for number in itertools.count():
        id = f"{name}-{number}"
        await store.records.write([row(id, id, "completed", details={"text": "x" * 5000})])
        print(id, flush=True)


async def hold(store, name):
    """Takes a session, and sits with the store open until standard input ends."""
    await Owner(store, name).exchange(ticket(name))
    print("ready", flush=True)
    sys.stdin.read()


async def take_turns(store, name, folder):
    """Starts on a line from standard input. Adds each token to a file while holding the session."""
    print("ready", flush=True)
    sys.stdin.readline()
    await store.records.write([row(name, name)])
    owner, inside = Owner(store, name), Path(folder, "inside")
    for turn in range(TURNS):
        id = f"{name}-{turn}"
        news = await owner.exchange(ticket(id), leave=[f"{name}-{turn - 1}"])
        while (id, "granted") not in news:
            await asyncio.sleep(0.005)
            news = await owner.exchange()
        inside.touch(exist_ok=False)
        with Path(folder, "tokens").open("a") as file:
            print(owner.token, file=file)
        inside.unlink()
    await store.leases.drop(name)


async def main(job, location, *args):
    store = open_store(location, "test")
    jobs = {"write_forever": write_forever, "hold": hold, "take_turns": take_turns}
    await jobs[job](store, *args)
    await store.records.close()
    await store.leases.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

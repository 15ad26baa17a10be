"""A long, seeded mix of healthy and faulty runs, which must all end right and leave nothing.

python -m benchmarks.soak [--seed N] [--runs N] [--commands N]
"""

import argparse
import asyncio
import gc
import os
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress
from typing import Any

import psutil

from stallwatch import Command, Event, Lease, Settings, Supervisor, current

from .peers import filter_logging

LIMIT = 1.0
GRACE = 0.3
CHATS = 500
SESSIONS = 2000
LONGEST = 900
SLOWEST_VERDICT = 10.0
MARK = "SOAK_OF"

# Each behaviour with its weight, and how its run must end unless the chat cancels it.
BEHAVIOURS = {
    "quick": (880, ("completed", None)),
    "slow": (15, ("completed", None)),
    "error": (60, ("failed", "error")),
    "hang": (30, ("timed_out", "idle")),
    "pings": (5, ("timed_out", "progress")),
    "deaf": (10, ("timed_out", "idle")),
}
SCRIPTS = {
    "quick": "echo done",
    "slow": "for i in $(seq 25); do echo step; sleep 0.1; done",
    "error": "exit 3",
    "hang": "(setsid sleep 50 &); sleep 50",
    "deaf": "trap '' TERM; sleep 50",
}


async def in_task(behaviour: str) -> None:
    tracker = current()
    with tracker.tool(behaviour):
        if behaviour == "error":
            raise KeyError
        for _ in range({"slow": 25, "pings": 500}.get(behaviour, 0)):
            await asyncio.sleep(0.1)
            (tracker.touch if behaviour == "slow" else tracker.keepalive)()
        if behaviour == "deaf":
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(50)
            await asyncio.sleep(10 * GRACE)
        await asyncio.sleep(50 if behaviour == "hang" else 0)


def in_thread(behaviour: str) -> None:
    tracker = current()
    with tracker.tool(behaviour):
        if behaviour == "error":
            raise KeyError
        for _ in range({"slow": 25, "pings": 500}.get(behaviour, 0)):
            tracker.sleep_blocking(0.1)
            (tracker.touch if behaviour == "slow" else tracker.keepalive)()
        if behaviour == "deaf":
            with suppress(BaseException):
                tracker.sleep_blocking(50)
            time.sleep(10 * GRACE)
        tracker.sleep_blocking(50 if behaviour == "hang" else 0)


class Soak:
    def __init__(self, seed: int, runs: int, commands: int) -> None:
        self.endings: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.finished: Counter[str | None] = Counter()
        self.total = runs + commands
        self._jobs = self._deal(random.Random(seed), runs, commands)
        self._executing: set[str | None] = set()
        self._started: set[str | None] = set()
        self._leases: dict[str, Lease] = {}

    def _deal(self, dice: random.Random, runs: int, commands: int) -> Iterator[dict[str, Any]]:
        kinds = ["command"] * commands + dice.choices(["task", "thread"], k=runs)
        dice.shuffle(kinds)
        weights = [weight for weight, _ in BEHAVIOURS.values()]
        for kind in kinds:
            behaviour = dice.choices(list(BEHAVIOURS), weights)[0]
            yield {
                "kind": kind,
                "behaviour": dice.choice(list(SCRIPTS)) if kind == "command" else behaviour,
                "session": str(dice.randrange(SESSIONS)),
                "locked": dice.random() < 0.2,
                "cancel_after": dice.choice([0, 0.001, 0.05]) if dice.random() < 0.05 else None,
            }

    def on_event(self, event: Event) -> None:
        if event.kind == "started":
            self.faults["two runs in one session"] += event.session in self._executing
            self._executing.add(event.session)
            self._started.add(event.run_id)
        elif event.kind == "finished":
            self.finished[event.run_id] += 1
            if event.run_id in self._started:
                self._started.remove(event.run_id)
                self._executing.discard(event.session)

    async def chat(self, supervisor: Supervisor) -> None:
        for job in self._jobs:
            async with AsyncExitStack() as stack:
                name, lease = job.pop("session"), None
                if job.pop("locked"):
                    lease = await stack.enter_async_context(supervisor.lock(name))
                    self.faults["two leases on one session"] += name in self._leases
                    self._leases[name] = lease
                    stack.callback(self._leases.pop, name, None)
                await self._run(supervisor, name, lease, **job)

    async def _in_task(self, behaviour: str, name: str, lease: Lease | None) -> None:
        self.faults["a run in another's lease"] += self._leases.get(name) is not lease
        await in_task(behaviour)

    async def _run(
        self,
        supervisor: Supervisor,
        name: str,
        lease: Lease | None,
        kind: str,
        behaviour: str,
        cancel_after: float | None,
    ) -> None:
        expected: tuple[str, str | None] = BEHAVIOURS[behaviour][1]
        run: Any
        session = lease or name
        if kind == "command":
            env = {**os.environ, MARK: str(os.getpid())}
            command = Command(["sh", "-c", SCRIPTS[behaviour]], env=env)
            run = supervisor.start(command, session=session)
            expected = ("failed", "exited") if behaviour == "error" else expected
        elif kind == "task":
            run = supervisor.start(self._in_task, behaviour, name, lease, session=session)
        else:
            run = supervisor.start(in_thread, behaviour, session=session)
        if cancel_after is not None:
            await asyncio.sleep(cancel_after)
            expected = ("cancelled", "requested") if run.cancel() else expected
        outcome = await run.wait()
        self.endings[f"{outcome.state}/{outcome.reason or '-'}/{outcome.liveness}"] += 1
        if (outcome.state, outcome.reason) != expected:
            self.faults[f"a {behaviour} {kind} ended as {outcome.state}/{outcome.reason}"] += 1
        if kind == "command" and outcome.liveness != "exited":
            self.faults["a command's exit was not confirmed"] += 1
        if outcome.state == "timed_out":
            limit = 2 * LIMIT if behaviour == "pings" else LIMIT
            self.faults["early verdicts"] += outcome.elapsed < limit
            self.faults["late verdicts"] += outcome.elapsed > SLOWEST_VERDICT
            if behaviour == "deaf" and kind != "command":
                self.faults["a deaf run was not reported live"] += outcome.liveness != "live"


def census() -> dict[str, int]:
    gc.collect()
    process = psutil.Process()
    # One that has left its session and lost its parent is nobody's child, but has our variable.
    marked = {
        each
        for each in psutil.process_iter(["environ"])
        if (each.info["environ"] or {}).get(MARK) == str(process.pid)
    }
    return {
        "tasks": len(asyncio.all_tasks()),
        "threads": threading.active_count(),
        "descriptors": process.num_fds(),
        "processes": len(marked.union(process.children(recursive=True))),
    }


async def census_at_rest(supervisor: Supervisor, wanted: dict[str, int]) -> dict[str, int]:
    """The counts, once those in `wanted` are reached and abandoned runs have ended, or in 5 s."""
    for _ in range(50):
        if wanted.items() <= census().items() and not supervisor.runs():
            break
        await asyncio.sleep(0.1)
    return census()


async def main(seed: int, runs: int, commands: int) -> bool:
    soak, before, began = Soak(seed, runs, commands), census(), time.monotonic()
    settings = Settings(
        idle_timeout=LIMIT, interrupt_grace=GRACE, terminate_grace=GRACE, max_concurrent=400
    )
    async with asyncio.timeout(LONGEST), Supervisor(settings, on_event=soak.on_event) as supervisor:
        await asyncio.gather(*(soak.chat(supervisor) for _ in range(CHATS)))
        # Shutdown must not be what clears up. Only idle threads may wait for it.
        wanted = {name: count for name, count in before.items() if name != "threads"}
        at_rest = await census_at_rest(supervisor, wanted)
        soak.faults["counts that need a shutdown"] += not wanted.items() <= at_rest.items()
    after = await census_at_rest(supervisor, before)

    soak.faults["runs with no outcome"] += soak.total - len(soak.finished)
    soak.faults["runs with two outcomes"] += soak.finished.total() - len(soak.finished)
    soak.faults["runs still listed"] += len(supervisor.runs())
    soak.faults["counts that are not back"] += before != after
    print(f"Seed {seed}: {runs} runs and {commands} commands in {time.monotonic() - began:.0f} s")
    for ending, count in soak.endings.most_common():
        print(f"{count:8} {ending}")
    print(f"Before: {before}\nAfter:  {after}\nFaults: {dict(+soak.faults) or 'none'}")
    return not +soak.faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--seed", 1), ("--runs", 100_000), ("--commands", 500)):
        parser.add_argument(flag, type=int, default=default)
    filter_logging()
    sys.exit(0 if asyncio.run(main(**vars(parser.parse_args()))) else 1)

"""What each run of the soak is to do, and how it must end. The jobs are dealt from a seed."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from .agents import CALL_LIMIT, CALLS, HEDGE_AFTER, LIMIT, SCRIPTS, STEP_LIMIT

BLOCK = LIMIT + 1
"""How long a run may block the loop: so long that every other task needs its credit."""


class Ending(NamedTuple):
    state: str
    reason: str | None = None
    limit: float = 0.0
    """The limit that a timeout must not come before."""


ENDINGS = {
    "quick": Ending("completed"),
    "slow": Ending("completed"),
    "slow step": Ending("completed"),
    "flood": Ending("completed"),
    "cut and go on": Ending("completed", None, STEP_LIMIT),
    "error": Ending("failed", "error"),
    "crash": Ending("failed", "exited"),
    "hang": Ending("timed_out", "idle", LIMIT),
    "deaf": Ending("timed_out", "idle", LIMIT),
    "hold the GIL": Ending("timed_out", "idle", LIMIT),
    "block the loop": Ending("timed_out", "idle", BLOCK),
    "pings": Ending("timed_out", "progress", 2 * LIMIT),
    "cut": Ending("timed_out", "stalled", STEP_LIMIT),
} | {
    name: Ending("timed_out", "idle", CALL_LIMIT) if fate == "hung" else Ending("completed")
    for name, (fate, _) in CALLS.items()
}
CANCELLED = Ending("cancelled", "requested")

# The weights of the behaviours of tasks and threads.
_BEHAVIOURS = {"quick": 910, "error": 25, "hang": 15, "deaf": 8, "pings": 4, "flood": 4}
_BEHAVIOURS |= {"slow": 10, "slow step": 5, "cut": 7, "cut and go on": 12}
_BEHAVIOURS |= dict.fromkeys(CALLS, 2) | {"worker's call": 10}
_ISOLATED = ("quick", "slow", "error", "crash", "hang", "deaf", "pings", "hold the GIL")

# A process costs as much as hundreds of other runs, and a block holds them all up. So these are
# rare, and come at fixed intervals, so that a short soak has them too.
_COMMAND_EVERY, _ISOLATED_EVERY, _BLOCK_EVERY = 1000, 5000, 50_000
_FIRST_BLOCK = 5001

SESSIONS = {"no store": 6000, "SQLite": 400, "Redis": 400}
_STORE_WEIGHTS = (96, 2, 2)


class Job(NamedTuple):
    worker: str
    behaviour: str
    reader: str | None
    """How its stream is read: "all", "one" item and leave, or "none". None for a plain run."""
    store: str
    gateway: int
    """Which of the two supervisors that share the store."""
    session: str
    is_locked: bool
    cancel_after: float | None

    @property
    def is_process(self) -> bool:
        return self.worker in ("command", "isolated")

    @property
    def ending(self) -> Ending:
        """How it must end, unless a cancel wins the race."""
        if self.reader == "one":
            return CANCELLED
        if self.reader == "none":
            return Ending("timed_out", "wait", LIMIT)
        if (self.worker, self.behaviour) == ("command", "error"):
            return ENDINGS["crash"]
        return ENDINGS[self.behaviour]

    def __str__(self) -> str:
        stream = f", streamed, reading {self.reader}" if self.reader else ""
        return f"{self.worker}, {self.behaviour}{stream}, {self.store}"


def deal(seed: int, runs: int) -> Iterator[Job]:
    dice = random.Random(seed)
    behaviours = [name for name, weight in _BEHAVIOURS.items() for _ in range(weight)]
    for number in range(1, runs + 1):
        worker, behaviour = dice.choice(("task", "thread")), dice.choice(behaviours)
        store = dice.choices(list(SESSIONS), _STORE_WEIGHTS)[0]
        cancel_after = dice.choice((0, 0.001, 0.05)) if dice.random() < 0.05 else None
        if behaviour in CALLS and dice.random() < 0.2:  # A stop, at any point of the hedge.
            cancel_after = dice.uniform(0, 3 * HEDGE_AFTER)
        if number % _BLOCK_EVERY == _FIRST_BLOCK:
            worker, behaviour, cancel_after = "task", "block the loop", None
        elif number % _ISOLATED_EVERY == 0:
            worker, behaviour = "isolated", _ISOLATED[number // _ISOLATED_EVERY % len(_ISOLATED)]
            store = dice.choice(list(SESSIONS))
        elif number % _COMMAND_EVERY == _COMMAND_EVERY // 2:
            worker, behaviour = "command", dice.choice(list(SCRIPTS))
            store = dice.choice(list(SESSIONS))
        reader = "all" if worker != "isolated" and dice.random() < 0.2 else None
        if reader and behaviour in ("hang", "flood") and dice.random() < 0.5:
            reader = "one" if behaviour == "hang" else "none"
        session = f"{store} {dice.randrange(SESSIONS[store])}"
        gateway, is_locked = dice.randrange(2), dice.random() < 0.2
        yield Job(worker, behaviour, reader, store, gateway, session, is_locked, cancel_after)

"""Both stores are put through the same random operations, and must answer as the model does."""

import os
import random
from operator import itemgetter

import pytest

from stallwatch._store.base import DORMANT_LIFE
from tests.store.model import ModelLeases, ModelRecords
from tests.store.support import TTL, Owner, overview, row, ticket

SEEDS = range(int(os.environ.get("STORE_MODEL_SEEDS", "2")))
SESSIONS = ["", "a\0", "a", "\udc80*"]
# No number of steps comes near a limit, so the real time that a test takes decides nothing.
STEP = 0.4 * TTL


@pytest.mark.parametrize("seed", SEEDS)
async def test_records_behave_as_the_model_does(backend, store, seed):
    rng, model = random.Random(seed), ModelRecords()

    def some_ending():
        state = rng.choice(["completed", "lost"])
        return state, rng.choice([None, "idle"]), rng.choice(["live", "exited", "unverifiable"])

    def some_row():
        number = rng.randrange(15)
        state, reason, liveness = some_ending() if rng.random() < 0.3 else ("active", None, "live")
        fields = {"revision": rng.randrange(3), "details": {"n": rng.random()}}
        return row(
            f"run{number}",
            [*SESSIONS, None][number % 5],
            state,
            reason,
            liveness=liveness,
            **fields,
        )

    for step in range(250):
        if rng.random() < 0.1:
            backend.advance(STEP)
            model.now += STEP
        name, *args = rng.choice(
            [
                ("write", [some_row() for _ in range(rng.randrange(5))]),
                ("write", [some_row()]),
                ("finish", some_row(), *some_ending()),
                ("latest", rng.choice(SESSIONS)),
                ("overview",),
                ("active",),
                ("prune", rng.choice([0.5, 2.5]) * STEP),
            ]
        )
        records = store.records
        answer = overview(records) if name == "overview" else getattr(records, name)(*args)
        assert await answer == getattr(model, name)(*args), step


class Runtime(Owner):
    """An owner that repeats what was in a call whose reply it lost."""

    def __init__(self, store, name):
        super().__init__(store, name)
        self.tickets, self.leaving, self.joining = [], [], []


@pytest.mark.parametrize("seed", SEEDS)
async def test_leases_behave_as_the_model_does(backend, store, seed):
    rng, model, leases = random.Random(seed), ModelLeases(), store.leases
    owners = [Runtime(store, f"owner{number}") for number in range(4)]
    tokens = set()

    async def exchange(owner, step):
        for number in range(rng.choice([0, 0, 0, 1, 1, 3])):
            if_busy = rng.choice(["queue", "queue", "reject", "replace"])
            new = ticket(f"{step}-{number}", rng.choice(SESSIONS), if_busy, rng.random() < 0.5)
            owner.joining.append(new)
            owner.tickets.append(new.id)
        for id in [id for id in owner.tickets if rng.random() < 0.3]:
            owner.tickets.remove(id)
            owner.leaving.append(id)
        before, is_lost = owner.last and owner.last.generation, rng.random() < 0.25
        model.exchange(owner.name, TTL, owner.leaving, owner.joining)
        news = await owner.exchange(*owner.joining, leave=owner.leaving, lose_reply=is_lost)
        if is_lost:
            return
        owner.leaving, owner.joining = [], []
        is_new, expected = model.hear(owner.name)
        assert (owner.last.generation != before) == is_new, step
        assert sorted(news, key=itemgetter(0)) == sorted(expected, key=itemgetter(0)), step
        for token in [each.token for each in owner.last.news if each.kind == "granted"]:
            assert token not in tokens
            tokens.add(token)

    for step in range(400):
        owner, session, choice = rng.choice(owners), rng.choice(SESSIONS), rng.random()
        if choice < 0.6:
            await exchange(owner, step)
        elif choice < 0.8:
            seconds = 2 * DORMANT_LIFE if choice < 0.605 else STEP
            backend.advance(seconds)
            model.now += seconds
        elif choice < 0.82:
            await leases.drop(owner.name)
            model.drop(owner.name)
        elif choice < 0.87:
            assert await leases.cancel(session) == model.cancel(session), step
        else:
            assert await leases.line(session) == model.line(session), step
            assert sorted((h.session, h.is_lock) for h in await leases.held()) == model.held(), step
    for owner in owners:
        await leases.drop(owner.name)
    assert backend.leftovers() == []

"""A store that is down is named as the cause, and not taken for a busy session or a full house."""

import pytest

from stallwatch import Command, SessionBusy
from stallwatch._store import StoreFull
from tests.sharing.support import queued, running
from tests.support import answer, ending, logged, until

WAITED = "for the service's store to answer"
UNREACHABLE = "The service cannot use its store right now. Try again in a moment."


@pytest.fixture
def broken(make, tmp_path):
    (tmp_path / "file").touch()
    return lambda **settings: make(real_time=True, store=str(tmp_path / "file" / "db"), **settings)


async def test_a_queue_timeout_names_the_store(broken, logs):
    outcome = await broken(queue_timeout=0.05).run(answer, session="a")
    assert ending(outcome) == ("timed_out", "queue")
    assert WAITED in outcome.message
    assert logged(logs, "timed_out")[0]["waiting_for"] == "store"


async def test_a_rejection_with_no_queue_timeout_names_the_store(broken, logs):
    outcome = await broken(lease_timeout=1).run(answer, session="a")
    assert ending(outcome) == ("rejected", "overloaded")
    assert outcome.message == UNREACHABLE
    assert logged(logs, "rejected")[0]["waiting_for"] == "store"


@pytest.mark.parametrize(
    ("settings", "reason", "text"),
    [({"queue_timeout": 0.05}, "queue", WAITED), ({"lease_timeout": 1}, "overloaded", UNREACHABLE)],
)
async def test_a_lock_that_is_refused_names_the_store(broken, settings, reason, text):
    with pytest.raises(SessionBusy, match=text) as refusal:
        await broken(**settings).lock("a").__aenter__()
    assert refusal.value.reason == reason


async def test_those_behind_a_run_that_waits_for_the_store_wait_for_the_store(broken, logs, events):
    supervisor = broken()
    first = supervisor.start(answer, session="a")
    await until(lambda: logged(logs, "store_failed"))
    second = supervisor.start(answer, session="a")
    assert WAITED in first.summary
    assert WAITED in second.summary
    assert WAITED in (await until(lambda: events))[0].message


@pytest.mark.parametrize("if_busy", ["reject", "queue"])
async def test_a_session_that_only_waits_for_the_store_is_not_called_busy(broken, logs, if_busy):
    supervisor = broken(max_queued=1)
    for _ in range(2):
        supervisor.start(answer, session="a")
    await until(lambda: logged(logs, "store_failed"))
    outcome = await supervisor.run(answer, session="a", if_busy=if_busy)
    assert ending(outcome) == ("rejected", "overloaded")
    assert outcome.message == UNREACHABLE


async def test_a_session_is_called_busy_only_while_the_store_says_so(make, redis, events):
    one, two = (make(real_time=True, store=redis.url) for _ in range(2))
    await running(one)
    waiter = await queued(two, events)
    assert "an earlier request" in waiter.summary
    redis.pause()
    await until(lambda: WAITED in waiter.summary)
    assert (await one.run(answer, session="a", if_busy="reject")).reason == "busy"
    redis.resume()
    await until(lambda: "an earlier request" in waiter.summary)


async def test_a_command_that_waits_for_its_record_is_not_said_to_lack_a_slot(make, redis):
    supervisor = make(real_time=True, store=redis.url)
    redis.pause()
    run = supervisor.start(Command(["true"]))
    assert WAITED in run.summary
    redis.resume()


async def test_a_store_with_no_room_turns_away_only_newcomers(gateway, inside, monkeypatch):
    supervisor = gateway(queue_timeout=20)
    run, agent = await running(supervisor)
    leases = inside.leases(supervisor)

    async def full(*args, exchange=leases.exchange):
        if args[-1]:
            raise StoreFull("its disk is full")
        return await exchange(*args)

    monkeypatch.setattr(leases, "exchange", full)
    assert (await supervisor.run(answer, session="b")).message == UNREACHABLE
    agent.finish()
    assert (await run.wait()).ok

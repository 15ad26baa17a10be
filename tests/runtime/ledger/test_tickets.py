"""One session, several supervisors. Those in one process share nothing but the store."""

import asyncio
import signal

import pytest

from stallwatch import Limits, SessionBusy
from tests.support import Puppet, answer, ending, hang, kinds, logged, until

HOLD = """
        async with supervisor.lock("a") as lease:
            held = supervisor.start(asyncio.to_thread, input, session=lease)
            say(lease.token)
            outcome = await held.wait()
            say(outcome.state, outcome.reason, lease.held)
"""


async def running(supervisor, **options):
    agent = Puppet(stubborn=options.pop("stubborn", False))
    run = supervisor.start(agent, **{"session": "a", **options})
    await until(lambda: agent.tracker)
    return run, agent


async def queued(supervisor, events, agent=answer, **options):
    run = supervisor.start(agent, session="a", **options)
    await until(lambda: ("queued", run.id) in [(each.kind, each.run_id) for each in events])
    await supervisor.record("a")  # Returns when its ticket has reached the store.
    return run


async def test_a_session_is_first_in_first_out_among_processes(gateway, events):
    one, two = gateway(), gateway()
    first, agent = await running(one)
    assert kinds(events) == ["started"]
    runs = [first] + [await queued(each, events) for each in (two, one, two, two, one)]
    assert (await two.run(answer)).ok
    del events[-2:]
    agent.finish()
    await asyncio.gather(*(run.wait() for run in runs))
    assert [each.run_id for each in events if each.kind == "started"] == [run.id for run in runs]


async def test_reject_and_the_queue_limit_see_another_processs_run(gateway):
    one, two = gateway(), gateway()
    run, agent = await running(one)
    assert ending(await two.run(answer, session="a", if_busy="reject")) == ("rejected", "busy")
    with pytest.raises(SessionBusy):
        await two.lock("a", if_busy="reject").__aenter__()
    late = await two.run(answer, session="a", limits=Limits(queue_timeout=0.1))
    assert ending(late) == ("timed_out", "queue")
    agent.finish()
    await run.wait()
    assert (await two.run(answer, session="a", if_busy="reject")).ok


async def test_waiting_for_another_process_counts_toward_max_queued(gateway, events):
    one, two = gateway(), gateway(max_queued=1)
    for session in "ab":
        await running(one, session=session)
    await queued(two, events)
    assert (await two.run(answer, session="b")).reason == "overloaded"


async def test_replace_supersedes_everywhere_and_waits_for_the_stop(gateway, events):
    one, two, three = gateway(), gateway(), gateway()
    first, agent = await running(one, stubborn=True)
    second = await queued(two, events)
    newest = three.start(answer, session="a", if_busy="replace")
    assert (await second.wait()).reason == "superseded"
    await until(lambda: agent.cancels)
    assert newest.state == "queued"
    agent.finish()
    assert ((await newest.wait()).ok, (await first.wait()).reason) == (True, "superseded")


async def test_cancel_reaches_every_process_and_returns_when_they_have_stopped(gateway, events):
    one, two, three = gateway(interrupt_grace=0.3), gateway(), gateway()
    async with one.lock("a") as lease:
        first, agent = await running(one, session=lease, stubborn=True)
        second = await queued(two, events, never := Puppet())
        assert await three.cancel("a")
        assert (await three.record("a")).state == "cancelled"
        assert (lease.held, never.tracker) == (False, None)
    assert {ending(await run.wait()) for run in (first, second)} == {("cancelled", "requested")}
    assert not await three.cancel("a")
    assert (await one.run(answer, session="a")).ok
    agent.finish()


async def test_tokens_rise_from_process_to_process(gateway):
    tokens = []
    for supervisor in [gateway(), gateway()] * 2:
        async with supervisor.lock("a", if_busy="reject") as lease:
            tokens.append(lease.token)
    assert tokens == sorted(set(tokens))


async def test_a_lease_is_renewed_for_as_long_as_its_run_works(gateway, events):
    run, agent = await running(gateway(lease_timeout=2))
    waiter = await queued(gateway(lease_timeout=2), events)
    await asyncio.sleep(3)
    assert (run.state, waiter.state) == ("running", "queued")
    agent.finish()
    assert (await waiter.wait()).ok


async def test_a_gateway_that_cancels_every_task_can_still_shut_down(gateway):
    before, supervisor = asyncio.all_tasks(), gateway()
    supervisor.start(hang, session="a")
    await asyncio.sleep(0)
    for task in asyncio.all_tasks() - before:
        task.cancel()
    await supervisor.shutdown()
    assert (await gateway().run(answer, session="a", limits=Limits(queue_timeout=20))).ok


async def test_four_processes_contend_over_2000_runs_with_no_overlap(spawn, store, tmp_path):
    body = f"""
        async def turn(session):
            marker, counter = "{tmp_path}/busy" + session, "{tmp_path}/count" + session
            os.mkdir(marker)
            with open(counter, "r+") as file:
                count = int(file.read())
                await asyncio.sleep(0)
                file.seek(0)
                file.write(str(count + 1))
            os.rmdir(marker)
        async def chat(session):
            return [await supervisor.run(turn, session, session=session) for _ in range(25)]
        say("ready")
        await asyncio.to_thread(input)
        chats = await asyncio.gather(*(chat(str(index % 10)) for index in range(20)))
        say(sum(outcome.ok for outcomes in chats for outcome in outcomes))
    """
    counters = [tmp_path / f"count{index}" for index in range(10)]
    for counter in counters:
        counter.write_text("0")
    owners = [spawn(body, store=store) for _ in range(4)]
    assert [await owner.says() for owner in owners] == ["ready"] * 4
    for owner in owners:
        print(file=owner.stdin, flush=True)
    assert [await owner.says() for owner in owners] == ["500"] * 4
    assert [counter.read_text() for counter in counters] == ["200"] * 10


async def test_a_killed_owners_lease_expires(gateway, spawn, store):
    owner = spawn(HOLD, store=store, lease_timeout=2)
    token = int(await owner.says())
    owner.kill()
    async with gateway().lock("a") as lease:
        assert lease.token > token


async def test_an_owner_frozen_past_its_lease_is_evicted_and_frees_nothing(gateway, spawn, store):
    owner = spawn(HOLD, store=store, lease_timeout=2)
    token = int(await owner.says())
    owner.send_signal(signal.SIGSTOP)
    async with gateway().lock("a") as lease:
        owner.send_signal(signal.SIGCONT)
        assert await owner.says() == "cancelled evicted False"
        await asyncio.to_thread(owner.communicate, "\n")
        assert (await gateway().run(answer, session="a", if_busy="reject")).reason == "busy"
        assert (lease.held, lease.token > token) == (True, True)


async def test_a_frozen_owner_that_kept_nobody_waiting_carries_on(spawn, store):
    owner = spawn(HOLD, store=store, lease_timeout=3)
    await owner.says()
    owner.send_signal(signal.SIGSTOP)
    await asyncio.sleep(3.5)
    owner.send_signal(signal.SIGCONT)
    await asyncio.sleep(1.2)
    print(file=owner.stdin, flush=True)
    assert await owner.says() == "completed None True"


async def test_a_waiter_frozen_past_its_lease_queues_again(gateway, spawn, store):
    body = """
        waiting = supervisor.start(asyncio.sleep, 0, session="a")
        await supervisor.record("a")
        say(waiting.state)
        await asyncio.to_thread(input)
        newer = supervisor.start(asyncio.sleep, 0, session="a")
        say((await waiting.wait()).state, (await newer.wait()).state)
    """
    one = gateway()
    _, agent = await running(one)
    owner = spawn(body, store=store, lease_timeout=2)
    assert await owner.says() == "queued"
    owner.send_signal(signal.SIGSTOP)
    agent.finish()
    assert (await one.run(answer, session="a")).ok
    print(file=owner.stdin, flush=True)
    owner.send_signal(signal.SIGCONT)
    assert await owner.says() == "completed completed"


async def test_a_run_survives_a_redis_restart_that_keeps_its_data(make, redis, events):
    one, two = (make(real_time=True, store=redis.url) for _ in range(2))
    run, agent = await running(one)
    waiter = await queued(two, events)
    await asyncio.to_thread(redis.restart, keep_data=True)
    assert (await two.run(answer, session="b")).ok
    assert (run.state, waiter.state) == ("running", "queued")
    agent.finish()
    assert [(await each.wait()).ok for each in (run, waiter)] == [True, True]


async def test_a_redis_restart_that_loses_its_data_evicts_before_it_grants(make, redis, events):
    one, two = (make(real_time=True, store=redis.url, lease_timeout=2) for _ in range(2))
    run, _ = await running(one)

    async def see_the_first():
        return run.state

    waiter = await queued(two, events, see_the_first)
    await asyncio.to_thread(redis.restart)
    assert (await waiter.wait()).value == "cancelled"
    assert (await run.wait()).reason == "evicted"


@pytest.mark.parametrize("fault", ["stop", "pause"])
async def test_while_the_store_is_unreachable_nothing_runs_unlocked(make, redis, logs, fault):
    supervisor = make(real_time=True, store=redis.url, lease_timeout=2)
    held, _ = await running(supervisor)
    getattr(redis, fault)()
    agent = Puppet()
    outcomes = await asyncio.gather(
        held.wait(),
        supervisor.run(agent, session="b", limits=Limits(queue_timeout=0.3)),
        supervisor.run(agent, session="c"),
        supervisor.run(answer),
    )
    assert [ending(outcome) for outcome in outcomes] == [
        ("cancelled", "evicted"),
        ("timed_out", "queue"),
        ("rejected", "overloaded"),
        ("completed", None),
    ]
    assert (agent.tracker, len(logged(logs, "store_failed"))) == (None, 1)
    if fault == "stop":
        assert not await supervisor.cancel("a")
        assert logged(logs, "cancel_not_sent")
    await asyncio.to_thread(redis.resume if fault == "pause" else redis.start)
    assert (await supervisor.run(answer, session="a", limits=Limits(queue_timeout=60))).ok
    assert "hunter2" not in repr(logs)

"""One session, several supervisors. Those in one process share nothing but the store."""

import asyncio
import os
import signal
import sqlite3
from contextlib import ExitStack, closing

import pytest

from stallwatch import Limits, SessionBusy, Settings
from stallwatch._sessions.turn import Turn
from stallwatch._store import StoreError
from tests.inside import STORE_PATIENCE
from tests.sessions.test_leases import Saver
from tests.sharing.support import queued, running
from tests.support import Puppet, answer, ending, hang, kinds, logged, run_script, turns, until
from tests.trials import trial

HOLD = """
        async with supervisor.lock("a") as lease:
            held = supervisor.start(asyncio.to_thread, input, session=lease)
            await supervisor.record("a")
            say(lease.token)
            outcome = await held.wait()
            say(outcome.state, outcome.reason, lease.held)
"""


async def freeze(owner, store):
    """Between two writes: an owner that is frozen in one keeps a SQLite file locked."""

    def stop():
        with ExitStack() as stack:
            for path in () if store.startswith("redis:") else (store, f"{store}-leases"):
                db = sqlite3.connect(path, timeout=30, isolation_level=None)
                stack.enter_context(closing(db)).execute("BEGIN IMMEDIATE")
            owner.send_signal(signal.SIGSTOP)
            os.waitpid(owner.pid, os.WUNTRACED)

    await asyncio.to_thread(stop)


async def expired(leases):
    """Wait until the holder's time is up, without asking for its session."""
    while await leases.held("a"):
        await asyncio.sleep(0.05)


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
    for each in (one, three):
        await each.record("a")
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


@pytest.mark.parametrize("stop", ["cancel", "replace"])
@pytest.mark.parametrize("where", ["here", "elsewhere"])
async def test_a_stopped_holder_saves_before_another_process_has_the_session(gateway, stop, where):
    one, two = gateway(interrupt_grace=60), gateway(interrupt_grace=60)
    saver, stopper = Saver(one), one if where == "here" else two
    await until(lambda: saver.agent.tracker)
    if stop == "cancel":
        stopping = asyncio.create_task(stopper.cancel("a"))
    else:
        stopping = asyncio.create_task(stopper.run(answer, session="a", if_busy="replace"))
    await until(lambda: saver.agent.cancels)
    saver.agent.finish("half")
    await until(lambda: saver.is_saving)
    await one.record("a")  # By now the store has heard of the cancel, and of any release.
    following = two.start(saver.read, session="a")
    await two.record("a")
    assert not stopping.done()
    saver.may_save.set()
    assert (await following.wait()).value == ["half"]
    assert await stopping


async def test_a_cancel_from_inside_a_run_returns_and_reaches_other_processes(gateway, events):
    one, two, go, answers = gateway(), gateway(), asyncio.Event(), []

    async def stop_own_session():
        await go.wait()
        answers.append(await one.cancel("a"))

    one.start(stop_own_session, session="a")
    await until(lambda: events)
    waiter = await queued(two, events)
    go.set()
    assert (ending(await waiter.wait()), answers) == (("cancelled", "requested"), [True])


async def test_a_slow_cancel_spares_a_run_that_came_after_it(gateway, monkeypatch, inside):
    supervisor, arrive = gateway(), asyncio.Event()
    await running(supervisor)
    leases = inside.leases(supervisor)

    async def slowly(session, cancel=leases.cancel):
        await arrive.wait()
        return await cancel(session)

    monkeypatch.setattr(leases, "cancel", slowly)
    stop = asyncio.create_task(supervisor.cancel("a"))
    await turns()
    later = supervisor.start(agent := Puppet(), session="a")
    await asyncio.sleep(0.2)  # Its chance to overtake.
    arrive.set()
    assert await stop
    await supervisor.record("a")
    agent.finish()
    assert (await later.wait()).ok


@pytest.mark.parametrize("sessions", ["aaa", "abc"])
async def test_max_queued_counts_a_burst_as_it_does_without_a_store(gateway, sessions):
    supervisor, agent = gateway(max_queued=1, max_concurrent=1), Puppet()
    runs = [supervisor.start(agent, session=session) for session in sessions]
    await supervisor.record("a")
    agent.finish()
    assert [(await run.wait()).reason for run in runs] == [None, None, "overloaded"]


async def test_a_drain_covers_a_run_that_waits_only_for_the_stores_answer(gateway):
    one, two = gateway(), gateway()
    await running(one, session="taken")
    runs = [two.start(answer, session=session) for session in ("a", "a", "taken")]
    await two.shutdown(drain="unlimited")
    assert [(await run.wait()).reason for run in runs] == [None, "shutdown", "shutdown"]


async def test_shutdown_keeps_to_its_budget_when_the_store_hangs(make, redis, inside):
    graces = {"interrupt_grace": 0, "terminate_grace": 0, "kill_wait": 0}
    supervisor, allowed = make(real_time=True, store=redis.url, **graces), []
    await running(supervisor)
    closing = inside.on_closing_the_store(supervisor, allowed.append)
    redis.pause()
    await supervisor.shutdown()
    redis.resume()
    await closing()
    assert STORE_PATIENCE + allowed[0] * 1.5 < Settings(**graces).stop_budget


@pytest.mark.parametrize("taken", [True, False])
async def test_a_lease_that_has_run_out_starts_nothing_until_renewed(
    gateway, spawn, store, taken, inside
):
    body = """
        async with supervisor.lock("a") as lease:
            say("locked")
            input()  # Blocks the loop.
            say(lease.held)
            outcome = await supervisor.run(asyncio.sleep, 0, session=lease)
            say(outcome.state, lease.held)
    """
    owner, other = spawn(body, store=store, lease_timeout=2), gateway()
    await owner.says()
    if taken:
        await running(other)
    else:
        await expired(inside.leases(other))
    print(file=owner.stdin, flush=True)
    assert await owner.says() == "False"
    assert await owner.says() == ("rejected False" if taken else "completed True")


async def test_waiters_keep_their_order_however_often_they_lose_their_places(
    gateway, events, monkeypatch, inside
):
    one, two = gateway(), gateway()
    _, agent = await running(one)
    runs = [await queued(two, events)]
    leases, owner = inside.leases(two), inside.owner(two)

    async def dropped_meanwhile(*args, exchange=leases.exchange):
        if args[-1] and len(runs) == 2:
            await leases.drop(owner)
            runs.append(two.start(answer, session="a"))
        return await exchange(*args)

    monkeypatch.setattr(leases, "exchange", dropped_meanwhile)
    runs.append(two.start(answer, session="a"))
    await until(lambda: len(runs) == 3)
    await two.record("a")
    await leases.drop(owner)
    agent.finish()
    await until(lambda: all(run.state == "completed" for run in runs), patience=20)


async def test_an_outage_turns_away_a_sessions_whole_queue_at_once(make, tmp_path):
    (tmp_path / "file").touch()
    supervisor = make(real_time=True, store=str(tmp_path / "file" / "db"), lease_timeout=1)
    patient = supervisor.start(answer, session="a", limits=Limits(queue_timeout=600))
    runs = [supervisor.start(answer, session="a") for _ in range(100)]
    await until(lambda: all(run.state == "rejected" for run in runs), patience=20)
    assert patient.state == "queued"


async def test_one_late_failure_turns_nobody_away(gateway, monkeypatch, inside):
    supervisor = gateway(lease_timeout=2)

    async def time_out(*args):  # As a call does that was under way when the process froze.
        monkeypatch.undo()
        await asyncio.sleep(2)
        raise StoreError("no answer")

    monkeypatch.setattr(inside.leases(supervisor), "exchange", time_out)
    assert (await supervisor.run(answer, session="a")).ok


async def test_a_loop_that_ends_with_no_shutdown_leaves_nothing_behind(gateway, store):
    source = """
        OF_LEASES = "leases", "renewer"
        async def main():
            supervisor = Supervisor(Settings(store=sys.argv[1]))
            begun = asyncio.Event()
            async def work():
                begun.set()
                await asyncio.sleep(600)
            supervisor.start(work, session="a")
            await begun.wait()
            await supervisor.record("a")
        run(main())
        print([each.name for each in threading.enumerate() if each.name.endswith(OF_LEASES)])
    """
    printed = await asyncio.to_thread(run_script, source, store)
    assert (printed.splitlines()[-1], "store_failed" in printed) == ("[]", False)
    assert (await gateway().run(answer, session="a", if_busy="reject")).ok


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


async def test_a_gateway_that_cancels_every_task_keeps_its_store(gateway, monkeypatch, inside):
    before, supervisor, calls = asyncio.all_tasks(), gateway(), []
    monkeypatch.setattr(inside.leases(supervisor), "exchange", lambda *_: calls.append(1) or hang())
    run = supervisor.start(answer, session="a")
    await until(lambda: calls)
    monkeypatch.undo()
    for task in asyncio.all_tasks() - before:
        task.cancel()
    await until(lambda: run.state == "completed", patience=10)


async def test_a_grant_that_arrives_too_late_starts_nothing(gateway, monkeypatch, inside):
    one, two, taken = gateway(lease_timeout=1), gateway(), asyncio.Event()
    leases, granted = inside.leases(one), []

    async def delayed(*args, exchange=leases.exchange):
        granted.append(await exchange(*args))
        await taken.wait()
        return granted[-1]

    monkeypatch.setattr(leases, "exchange", delayed)
    late = one.start(answer, session="a")
    await until(lambda: granted)
    _, agent = await running(two)
    taken.set()
    await until(lambda: len(granted) > 3 or late.state != "queued")
    assert late.state == "queued"
    agent.finish()


async def test_a_manual_clock_waits_for_the_store(make, store, clock, monkeypatch, inside):
    supervisor = make(store=store)
    leases = inside.leases(supervisor)

    async def slowly(*args, exchange=leases.exchange):
        await asyncio.sleep(0.02)
        return await exchange(*args)

    monkeypatch.setattr(leases, "exchange", slowly)
    async with supervisor.lock("a") as stale:
        successor = supervisor.start(hang, session="a")
        await clock.advance("1h")
        assert (stale.held, successor.state) == (False, "timed_out")


@trial("runs", short=240, long=2000)
async def test_four_processes_contend_with_no_overlap(spawn, store, tmp_path, runs):
    body = f"""
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        files = [os.open(f"{tmp_path}/turns{{index}}", flags) for index in range(10)]
        async def turn(session):
            os.write(files[int(session)], b"(")
            await asyncio.sleep(0.001)
            os.write(files[int(session)], b")")
        async def chat(session):
            share = range({runs // 80})
            return [await supervisor.run(turn, session, session=session) for _ in share]
        say("ready")
        await asyncio.to_thread(input)
        chats = await asyncio.gather(*(chat(str(index % 10)) for index in range(20)))
        say(sum(outcome.ok for outcomes in chats for outcome in outcomes))
    """
    owners = [spawn(body, store=store) for _ in range(4)]
    assert [await owner.says() for owner in owners] == ["ready"] * 4
    for owner in owners:
        print(file=owner.stdin, flush=True)
    assert [await owner.says() for owner in owners] == [str(runs // 4)] * 4
    assert [file.read_text() for file in tmp_path.glob("turns*")] == ["()" * (runs // 10)] * 10


async def test_an_owner_cut_off_stops_its_run_before_the_session_is_handed_on(
    gateway, events, cut_off
):
    one = gateway(lease_timeout=3)
    run, _ = await running(one)

    async def see_the_first():
        return run.state, run.liveness

    waiter = await queued(gateway(), events, see_the_first)
    cut_off(one)
    assert (await waiter.wait()).value == ("cancelled", "exited")
    assert (await run.wait()).reason == "evicted"


async def test_a_killed_owners_lease_expires(gateway, spawn, store):
    owner = spawn(HOLD, store=store, lease_timeout=2)
    token = int(await owner.says())
    owner.kill()
    async with gateway().lock("a") as lease:
        assert lease.token > token


async def test_an_owner_frozen_past_its_lease_is_evicted_and_frees_nothing(gateway, spawn, store):
    owner = spawn(HOLD, store=store, lease_timeout=2)
    token = int(await owner.says())
    await freeze(owner, store)
    async with gateway().lock("a") as lease:
        owner.send_signal(signal.SIGCONT)
        assert await owner.says() == "cancelled evicted False"
        await asyncio.to_thread(owner.communicate, "\n")
        assert (await gateway().run(answer, session="a", if_busy="reject")).reason == "busy"
        assert (lease.held, lease.token > token) == (True, True)


async def test_a_frozen_owner_that_kept_nobody_waiting_carries_on(gateway, spawn, store, inside):
    owner = spawn(HOLD, store=store, lease_timeout=3)
    await owner.says()
    await freeze(owner, store)
    await expired(inside.leases(gateway()))
    owner.send_signal(signal.SIGCONT)
    await asyncio.sleep(1.2)  # Longer than the store is given to answer after a thaw.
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
    await freeze(owner, store)
    agent.finish()
    assert (await one.run(answer, session="a")).ok
    print(file=owner.stdin, flush=True)
    owner.send_signal(signal.SIGCONT)
    assert await owner.says() == "completed completed"


async def test_a_run_survives_a_redis_restart_that_keeps_its_data(make, redis, events, logs):
    one, two = (make(real_time=True, store=redis.url) for _ in range(2))
    run, agent = await running(one)
    waiter = await queued(two, events)
    await asyncio.to_thread(redis.stop, keep_data=True)
    await until(lambda: len(logged(logs, "store_failed")) == 2)
    await asyncio.to_thread(redis.start)
    await until(lambda: len(logged(logs, "store_recovered")) == 2)
    assert (await two.run(answer, session="b")).ok
    assert (run.state, waiter.state) == ("running", "queued")
    agent.finish()
    assert [(await each.wait()).ok for each in (run, waiter)] == [True, True]


@pytest.mark.parametrize("holder_reconnects", [True, False])
async def test_a_redis_restart_that_loses_its_data_evicts_before_it_grants(
    make, redis, events, cut_off, holder_reconnects
):
    one, two = (make(real_time=True, store=redis.url, lease_timeout=2) for _ in range(2))
    run, _ = await running(one)

    async def see_the_first():
        return run.state

    waiter = await queued(two, events, see_the_first, limits=Limits(queue_timeout=60))
    if not holder_reconnects:
        cut_off(one)
    await asyncio.to_thread(redis.restart)
    assert (await waiter.wait()).value == "cancelled"
    assert (await run.wait()).reason == "evicted"


@pytest.mark.parametrize("fault", ["stop", "pause"])
async def test_while_the_store_is_unreachable_nothing_runs_unlocked(
    make, redis, logs, monkeypatch, fault
):
    supervisor = make(real_time=True, store=redis.url, lease_timeout=2)
    held, _ = await running(supervisor)
    monkeypatch.setattr("stallwatch._store.redis.script.TIMEOUT", 1.0)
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
    monkeypatch.undo()
    await asyncio.to_thread(redis.resume if fault == "pause" else redis.start)
    assert (await supervisor.run(answer, session="a", limits=Limits(queue_timeout=60))).ok
    assert "hunter2" not in repr(logs)


async def test_a_burst_of_replacements_ends_each_run_about_once(gateway, monkeypatch):
    supervisor, ends = gateway(), []
    monkeypatch.setattr(Turn, "end", lambda *args, end=Turn.end: ends.append(1) or end(*args))
    runs = [supervisor.start(answer, session="a", if_busy="replace") for _ in range(100)]
    assert [(await run.wait()).reason for run in runs] == ["superseded"] * 99 + [None]
    assert len(ends) < 300


async def test_replacing_a_run_that_has_ended_makes_no_room_in_a_full_queue(gateway):
    supervisor = gateway(max_queued=1)
    for session in "ab":
        await running(supervisor, session=session)
    supervisor.start(answer, session="a").cancel()
    supervisor.start(answer, session="b")
    assert (await supervisor.run(answer, session="a", if_busy="replace")).reason == "overloaded"

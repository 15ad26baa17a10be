import dataclasses
import threading

import pytest

from stallwatch import BlockingSupervisor, Stats, Supervisor
from tests.support import answer, hang, started, turns, until


def test_an_unused_supervisor_is_healthy_and_needs_no_loop():
    stats = Supervisor().stats()
    assert stats == Stats(running=0, queued=0, abandoned=0, accepting=True, store_ok=True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.running = 1


async def test_runs_are_counted_from_the_queue_to_their_late_exit(make, clock):
    supervisor = make(max_abandoned=1)
    run, stubborn = await started(supervisor, stubborn=True, session="a")
    waiting = [supervisor.start(hang, session="a") for _ in range(2)]
    assert supervisor.stats() == Stats(running=1, queued=2)
    for each in (*waiting, run):
        each.cancel()
    await clock.advance(5)
    assert supervisor.stats() == Stats(abandoned=1, accepting=False)
    assert (await supervisor.run(answer)).reason == "overloaded"
    stubborn.finish()
    await turns()
    assert supervisor.stats() == Stats()


async def test_it_is_not_accepting_while_the_slots_and_the_queue_are_full(make):
    supervisor = make(max_concurrent=1, max_queued=1)
    supervisor.start(hang)
    assert supervisor.stats().accepting
    supervisor.start(hang)
    assert not supervisor.stats().accepting


async def test_a_queue_that_is_full_of_one_chat_leaves_the_others_accepted(make):
    supervisor = make(max_concurrent=2, max_queued=1)
    for _ in range(2):
        supervisor.start(hang, session="a")
    assert supervisor.stats() == Stats(running=1, queued=1, accepting=True)


async def test_a_run_that_a_thread_cancels_as_its_turn_comes_is_never_running(supervisor):
    async with supervisor.lock("a"):
        run = supervisor.start(hang, session="a")
        (thread := threading.Thread(target=run.cancel)).start()
        thread.join()
    await run.wait()
    assert supervisor.stats() == Stats()


async def test_it_is_not_accepting_after_a_shutdown(supervisor):
    supervisor.start(hang)
    await supervisor.shutdown()
    assert supervisor.stats() == Stats(accepting=False)


async def test_the_store_is_not_ok_until_it_can_be_written_again(make, tmp_path):
    (obstacle := tmp_path / "folder").write_text("a file where the store's folder should be")
    supervisor = make(real_time=True, store=obstacle / "store")
    await supervisor.run(answer)
    await until(lambda: not supervisor.stats().store_ok)
    obstacle.unlink()
    obstacle.mkdir()
    await until(lambda: supervisor.stats().store_ok)


def test_a_blocking_supervisor_answers_while_its_loop_is_blocked():
    blocked, release = threading.Event(), threading.Event()

    async def block():
        blocked.set()
        release.wait()

    with BlockingSupervisor() as supervisor:
        (caller := threading.Thread(target=supervisor.run, args=[block])).start()
        blocked.wait()
        during = supervisor.stats()
        release.set()
        caller.join()
    assert during == Stats(running=1)
    assert supervisor.stats() == Stats(accepting=False)

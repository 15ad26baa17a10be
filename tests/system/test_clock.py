import asyncio
import time

from stallwatch._system.clock import LoopClock
from tests.support import until


async def test_timers_fire_in_order_whichever_was_set_first():
    clock, fired = LoopClock(asyncio.get_running_loop()), []
    now = clock.now()
    far = clock.call_at(now + 999, lambda: fired.append("far"))
    clock.call_at(now + 0.02, lambda: fired.append("second"))
    clock.call_at(now + 0.01, lambda: fired.append("first"))
    clock.call_at(now, lambda: fired.append("cancelled")).cancel()
    await until(lambda: len(fired) == 2)
    far.cancel()
    assert fired == ["first", "second"]


async def test_the_loop_gets_turns_among_thousands_that_fall_due_together():
    clock, fired = LoopClock(asyncio.get_running_loop()), []
    for index in range(2000):
        clock.call_at(0, lambda index=index: fired.append(index))
    while not fired:
        await asyncio.sleep(0)
    assert len(fired) < 200
    await until(lambda: fired == list(range(2000)))


async def test_a_slow_loop_does_not_need_a_turn_for_every_few_timers():
    clock, fired, turns = LoopClock(asyncio.get_running_loop()), [], 0
    for index in range(2000):
        clock.call_at(0, lambda index=index: fired.append(index))
    while len(fired) < 2000:
        time.sleep(0.06)
        turns += 1
        await asyncio.sleep(0)
    assert turns < 20


async def test_a_timer_that_raises_stops_no_other():
    loop, errors, fired = asyncio.get_running_loop(), [], asyncio.Event()
    loop.set_exception_handler(lambda loop, context: errors.append(context["exception"]))
    clock = LoopClock(loop)
    clock.call_at(0, lambda: 1 / 0)
    clock.call_at(0, fired.set)
    await fired.wait()
    assert [type(error) for error in errors] == [ZeroDivisionError]


async def test_cancelled_timers_do_not_pile_up_behind_a_distant_one():
    clock = LoopClock(asyncio.get_running_loop())
    far = clock.call_at(clock.now() + 99, print)
    for _ in range(10_000):
        clock.call_at(clock.now() + 999, print).cancel()
    assert len(clock._heap) < 100
    far.cancel()

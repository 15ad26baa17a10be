"""An interrupt's scope is a run or a span within one, and any thread can fire it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stallwatch import Interrupted
from stallwatch._tracking.interrupt import Interrupt

LOCK = threading.RLock()


def callbacks(hooks):
    return [hook.callback for hook in hooks]


def test_each_hook_is_due_once_however_many_threads_fire():
    interrupt = Interrupt(LOCK)
    interrupt.register(print)
    with ThreadPoolExecutor(8) as pool:
        due = [hook for hooks in pool.map(lambda _: interrupt.fire(), range(8)) for hook in hooks]
    assert callbacks(due) == [print]


def test_a_hook_that_was_taken_back_is_not_due():
    interrupt = Interrupt(LOCK)
    interrupt.register(print)()
    assert interrupt.fire() == []


def test_firing_a_span_leaves_its_run_alone():
    run = Interrupt(LOCK)
    span = Interrupt(LOCK, within=run)
    run.register(print)
    span.register(len)
    assert callbacks(span.fire(TimeoutError)) == [len]
    with pytest.raises(TimeoutError):
        span.check()
    assert run.error is None
    assert callbacks(run.fire()) == [print]


def test_firing_a_run_fires_its_open_spans_and_wakes_their_sleepers():
    run = Interrupt(LOCK)
    open_span, closed_span = Interrupt(LOCK, within=run), Interrupt(LOCK, within=run)
    open_span.register(len)
    closed_span.register(print)
    closed_span.close()
    with ThreadPoolExecutor(1) as pool:
        sleeper = pool.submit(open_span.sleep, 60)
        assert callbacks(run.fire()) == [len]
        assert isinstance(sleeper.exception(30), Interrupted)


def test_a_span_of_a_run_that_has_fired_begins_fired():
    run = Interrupt(LOCK)
    run.fire()
    assert Interrupt(LOCK, within=run).error is Interrupted

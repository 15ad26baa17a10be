"""What can be run, and what becomes of its result."""

import asyncio
import contextvars
import dataclasses
import functools
import threading

import pytest

from stallwatch import Command, Interrupted, RunError, Supervisor, current
from tests.support import Puppet, answer, ending, hang, run_script, started, turns, until

REQUEST = contextvars.ContextVar("request")


def on_loop():
    return threading.current_thread() is threading.main_thread()


async def async_where():
    return on_loop()


class AsyncCallable:
    async def __call__(self):
        return on_loop()


@pytest.mark.parametrize(
    ("agent", "in_task"),
    [
        (async_where, True),
        (functools.partial(async_where), True),
        (AsyncCallable(), True),
        (lambda: async_where(), True),
        (on_loop, False),
        (functools.partial(on_loop), False),
    ],
)
async def test_coroutines_run_on_the_loop_and_plain_callables_off_it(supervisor, agent, in_task):
    assert (await supervisor.run(agent)).value is in_task


async def test_an_agent_gets_its_arguments_and_a_copy_of_the_callers_context(supervisor):
    def read(suffix):
        seen = REQUEST.get()
        REQUEST.set("changed")
        return seen + suffix

    async def read_async(suffix):
        return read(suffix)

    _, first = await started(supervisor, session="a")
    REQUEST.set("mine")
    runs = [supervisor.start(agent, "!", session="a") for agent in (read, read_async)]
    first.finish()
    assert [(await run.wait()).value for run in runs] == ["mine!", "mine!"]
    assert REQUEST.get() == "mine"


def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize(
    ("call", "error", "names"),
    [
        (lambda s: s.run(generator), TypeError, "generator function"),
        (lambda s: s.run(functools.partial(async_generator)), TypeError, "generator function"),
        (lambda s: s.run(answer()), TypeError, "coroutine object"),
        (lambda s: s.run("ls"), TypeError, "not str"),
        (lambda s: s.run(Command(["true"]), "x"), TypeError, "argv"),
        (lambda s: s.run(answer, session=7), TypeError, "session must be a str"),
        (lambda s: s.run(answer, limits={"idle_timeout": 1}), TypeError, "limits"),
        (lambda s: s.run(answer, notify="chat"), TypeError, "notify"),
        (lambda s: s.run(answer, parent=current), TypeError, "parent"),
        (lambda s: s.run(answer, metadata=[1]), TypeError, "metadata"),
        (lambda s: s.run(answer, if_busy="drop"), ValueError, "'drop'"),
        (lambda s: s.cancel(None), TypeError, "session"),
        (lambda s: s.lock(7).__aenter__(), TypeError, "session"),
        (lambda s: s.shutdown("soon"), ValueError, "drain"),
    ],
)
async def test_a_wrong_argument_is_named_and_starts_nothing(supervisor, events, call, error, names):
    with pytest.raises(error, match=names):
        await call(supervisor)
    await turns()
    assert (supervisor.runs(), events) == ([], [])


def test_a_path_in_place_of_settings_points_to_load():
    with pytest.raises(TypeError, match=r"Settings\.load"):
        Supervisor("config.yaml")


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize(
    "kind", [KeyError, TimeoutError, asyncio.CancelledError, SystemExit, Interrupted, GeneratorExit]
)
async def test_an_exception_of_any_type_is_a_failure(supervisor, kind, in_thread):
    error = kind("secret")

    def fail():
        raise error

    async def fail_async():
        fail()

    outcome = await supervisor.run(fail if in_thread else fail_async)
    assert (*ending(outcome), outcome.error, outcome.ok) == ("failed", "error", error, False)
    assert "secret" not in outcome.message
    with pytest.raises(RunError, match="failed") as raised:
        _ = outcome.value
    assert (raised.value.outcome, raised.value.__cause__) == (outcome, error)


def test_ctrl_c_that_lands_in_an_agent_still_reaches_the_gateway():
    source = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        async def agent():
            signal.raise_signal(signal.SIGINT)
        loop = asyncio.new_event_loop()
        async def main():
            await Supervisor().run(agent)
        try:
            loop.run_until_complete(task := loop.create_task(main()))
        except KeyboardInterrupt:
            loop.run_until_complete(task)
            print("interrupted")
    """
    assert run_script(source).endswith("interrupted\n")


async def test_an_outcome_is_frozen(supervisor):
    outcome = await supervisor.run(answer)
    assert outcome.partial is None
    for field in ("state", "value"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(outcome, field, None)


async def test_an_agent_that_swallows_its_cancellation_is_abandoned_on_time(
    supervisor, clock, events
):
    run, agent = await started(supervisor, session="a", stubborn=True)
    await clock.advance(1804)
    assert (run.state, events[-1].outcome) == ("timed_out", None)
    await clock.advance(1)
    outcome = await run.wait()
    assert (outcome.liveness, outcome.elapsed, supervisor.runs()) == ("live", 1805, [run])
    assert (await supervisor.run(answer, session="a")).ok

    agent.finish()
    await turns()
    assert (run.liveness, outcome.liveness, supervisor.runs()) == ("exited", "live", [])
    assert (events[-1].kind, events[-1].outcome) == ("exited_late", outcome)


async def test_with_no_grace_a_task_that_yields_at_once_has_exited(make):
    run, _ = await started(make(interrupt_grace=0))
    run.cancel()
    assert (await run.wait()).liveness == "exited"


async def test_the_interrupt_is_absorbed_even_in_a_group_but_other_errors_are_kept(supervisor):
    other = OSError()

    async def raise_group(*errors):
        try:
            await hang()
        finally:
            raise BaseExceptionGroup("tools", [Interrupted(), *errors])

    runs = [supervisor.start(raise_group), supervisor.start(raise_group, other)]
    await turns()
    for run in runs:
        run.cancel()
    alone, mixed = [await run.wait() for run in runs]
    assert (alone.state, alone.error, mixed.error.exceptions) == ("cancelled", None, (other,))


async def test_an_awaitable_returned_after_the_interrupt_is_not_run(supervisor):
    entered, agent = threading.Event(), Puppet()

    def late():
        entered.set()
        while not current().interrupted:
            threading.Event().wait(0.001)
        return agent()

    run = supervisor.start(late)
    await until(entered.is_set)
    run.cancel()
    outcome = await run.wait()
    assert (outcome.liveness, outcome.partial, agent.tracker) == ("exited", None, None)


async def test_a_run_whose_task_is_cancelled_by_a_stranger_fails(supervisor):
    before = asyncio.all_tasks()
    run = supervisor.start(hang)
    (task,) = asyncio.all_tasks() - before
    task.cancel()
    assert isinstance((await run.wait()).error, asyncio.CancelledError)


async def test_a_run_shows_what_it_was_given(supervisor):
    run = supervisor.start(hang, session="a", metadata={"user": 7})
    other = supervisor.start(hang)
    assert (run.session, run.metadata, other.metadata) == ("a", {"user": 7}, {})
    assert (supervisor.runs("a"), supervisor.runs()) == ([run], [run, other])
    assert run.id != other.id


async def test_a_supervisor_serves_only_the_loop_of_its_first_use(supervisor):
    await supervisor.run(answer)
    with pytest.raises(RuntimeError, match="another event loop"):
        await asyncio.to_thread(asyncio.run, supervisor.run(answer))
    with pytest.raises(RuntimeError, match="run_blocking"):
        await asyncio.to_thread(supervisor.start, answer)

"""Read only by the type checker. An ignore that is not needed is an error too."""

from collections.abc import AsyncIterator, Generator, Iterator
from datetime import timedelta
from typing import assert_type

from stallwatch import (
    BlockingSupervisor,
    Command,
    CommandResult,
    Isolated,
    Limits,
    Outcome,
    Run,
    Settings,
    Stream,
    Supervisor,
    current,
)
from stallwatch.testing import ManualClock


async def in_task(text: str) -> int:
    return len(text)


def in_thread(text: str, times: int) -> str:
    return text * times


async def gateway() -> None:
    settings = Settings(idle_timeout="30m", total_timeout=timedelta(hours=2), kill_wait=1)
    assert_type(settings.idle_timeout, float | None)
    assert_type(settings.stop_budget, float)
    limits = Limits(idle_timeout="10m", notify_interval=None)
    Limits(idle_timout=1)  # type: ignore[call-arg]

    async with Supervisor(settings, clock=ManualClock()) as supervisor:
        assert_type(await supervisor.run(in_task, "hi", limits=limits), Outcome[int])
        assert_type(await supervisor.run(lambda: in_task("hi")), Outcome[int])
        assert_type(await supervisor.run(Command(["ls"])), Outcome[CommandResult])
        assert_type(await supervisor.run(Isolated(in_task), "a"), Outcome[int])
        assert_type(supervisor.start(Isolated(in_thread), "a", 2), Run[str])
        assert_type(supervisor.run_blocking(Isolated(in_task), "a"), Outcome[int])
        await supervisor.run(Isolated(in_task), 1)  # type: ignore[arg-type]
        assert_type(supervisor.run_blocking(in_thread, "hi", 2, parent=current()).value, str)
        await supervisor.run(in_task, 7)  # type: ignore[arg-type]
        await supervisor.run(in_task, "hi", if_busy="drop")  # type: ignore[call-overload]

        async with supervisor.lock("chat") as lease:
            run = supervisor.start(in_thread, "hi", 2, session=lease)
            assert_type(run, Run[str])
            assert_type((await run.wait()).partial, str | None)


async def agent() -> int:
    with current().tool("build", quiet_for="1h"):
        async with current().api_call():
            return 1


async def deltas(text: str) -> AsyncIterator[str]:
    yield text


def steps(count: int) -> Generator[int, None, None]:
    yield count


async def request(text: str) -> AsyncIterator[str]:
    return deltas(text)


async def sync_request() -> Iterator[int]:
    return steps(1)


async def streaming(supervisor: Supervisor) -> None:
    assert_type(supervisor.stream(steps, 3, session="chat"), Stream[int])
    assert_type(supervisor.stream(lambda: deltas("hi")), Stream[str])
    assert_type(supervisor.stream(request, "hi"), Stream[str])
    assert_type(supervisor.stream(sync_request), Stream[int])
    assert_type(supervisor.stream(Command(["ls"])), Stream[str])
    supervisor.stream(deltas, 7)  # type: ignore[arg-type]
    supervisor.stream(in_task, "hi")  # type: ignore[arg-type]
    async with supervisor.stream(deltas, "hi") as stream:
        async for delta in stream:
            assert_type(delta, str)
    assert_type(stream.outcome.ok, bool)


def without_a_loop() -> None:
    with BlockingSupervisor(Settings()) as supervisor, supervisor.lock("chat") as lease:
        assert_type(supervisor.run(in_task, "hi", session=lease), Outcome[int])
        assert_type(supervisor.run(Command(["ls"])), Outcome[CommandResult])
        assert_type(supervisor.run(Isolated(in_task), "a"), Outcome[int])
        with supervisor.stream(steps, 3) as stream:
            assert_type(list(stream), list[int])

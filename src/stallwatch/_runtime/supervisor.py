"""The gateway's side."""

import asyncio
import concurrent.futures
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar, TypeVarTuple, Unpack, overload

from stallwatch._config import Settings, store_location
from stallwatch._core.durations import Duration, seconds_argument
from stallwatch._core.lifecycle import Reason
from stallwatch._core.limits import CONFIRM_TIME, Limits
from stallwatch._core.outcome import Event, Outcome
from stallwatch._runtime.admission import IfBusy
from stallwatch._runtime.engine import Engine
from stallwatch._runtime.leases import Holder, Lease
from stallwatch._runtime.ledger.record import SessionRecord
from stallwatch._runtime.run import Run, handle
from stallwatch._runtime.runner import Runner
from stallwatch._runtime.submit import (
    RunOptions,
    enclosing_runs,
    request_lease,
    session_name,
    submit,
)
from stallwatch._store import open_store
from stallwatch._tracking.tracker import Tracker
from stallwatch._workers.process import Command, CommandResult

if TYPE_CHECKING:
    from stallwatch.testing import ManualClock

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Supervisor:
    """Runs agents, and stops those that have stopped working.

    It binds to the event loop of its first use. Leaving `async with` shuts it down.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        clock: "ManualClock | None" = None,
    ) -> None:
        if settings is not None and not isinstance(settings, Settings):
            raise TypeError(
                f"settings must be a Settings, not {type(settings).__name__}; "
                "Settings.load(path) reads a config file"
            )
        if on_event is not None and not callable(on_event):
            raise TypeError(f"on_event must be callable, not {type(on_event).__name__}")
        self._settings = Settings() if settings is None else settings
        self._on_event = on_event
        self._clock = None if clock is None else clock._time
        location = store_location(self._settings)
        self._store = open_store(location, self._settings.store_prefix) if location else None
        self._engine: Engine | None = None

    @overload
    async def run(
        self, agent: Command, **options: Unpack[RunOptions]
    ) -> Outcome[CommandResult]: ...
    @overload
    async def run(
        self, agent: Callable[[*Ts], Awaitable[T]], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...
    @overload
    async def run(
        self, agent: Callable[[*Ts], T], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...
    async def run(  # type: ignore[misc]
        self,
        agent: Command | Callable[..., Any],
        *args: Any,
        session: str | Lease | None = None,
        limits: Limits | None = None,
        notify: Callable[[Event], object] | None = None,
        if_busy: IfBusy = "queue",
        parent: Tracker | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Outcome[Any]:
        """Run `agent(*args)` and give its outcome, which also holds any error of the agent's.

        A coroutine function runs in a task, another callable in a thread, and a `Command` as a
        child process. Cancelling the task that awaits this cancels the run.
        """
        options = (session, limits, notify, if_busy, parent, metadata)
        return await submit(self._bind(), agent, args, *options, caller_waits=True).wait(owns=True)

    @overload
    def start(self, agent: Command, **options: Unpack[RunOptions]) -> Run[CommandResult]: ...
    @overload
    def start(
        self, agent: Callable[[*Ts], Awaitable[T]], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Run[T]: ...
    @overload
    def start(
        self, agent: Callable[[*Ts], T], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Run[T]: ...
    def start(  # type: ignore[misc]
        self,
        agent: Command | Callable[..., Any],
        *args: Any,
        session: str | Lease | None = None,
        limits: Limits | None = None,
        notify: Callable[[Event], object] | None = None,
        if_busy: IfBusy = "queue",
        parent: Tracker | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Run[Any]:
        """Like `run`, but gives a `Run` at once. The run does not depend on the calling task."""
        options = (session, limits, notify, if_busy, parent, metadata)
        return handle(submit(self._bind(), agent, args, *options, caller_waits=False))

    @overload
    def run_blocking(
        self, agent: Command, **options: Unpack[RunOptions]
    ) -> Outcome[CommandResult]: ...
    @overload
    def run_blocking(
        self, agent: Callable[[*Ts], Awaitable[T]], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...
    @overload
    def run_blocking(
        self, agent: Callable[[*Ts], T], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...
    def run_blocking(  # type: ignore[misc]
        self,
        agent: Command | Callable[..., Any],
        *args: Any,
        session: str | Lease | None = None,
        limits: Limits | None = None,
        notify: Callable[[Event], object] | None = None,
        if_busy: IfBusy = "queue",
        parent: Tracker | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Outcome[Any]:
        """Like `run`, from a thread other than the event loop's."""
        engine = self._engine
        if engine is None:
            raise RuntimeError(
                "run_blocking() needs the Supervisor to have an event loop; "
                "enter it with `async with` first"
            )
        if engine.on_loop():
            raise RuntimeError("run_blocking() would block its own event loop; await run() here")

        async def run() -> Outcome[Any]:
            options = (session, limits, notify, if_busy, parent, metadata)
            return await submit(engine, agent, args, *options, caller_waits=True).wait(owns=True)

        return _block_on(engine.loop, run)

    async def cancel(self, session: str | Lease) -> bool:
        """End a session's runs and revoke its leases. True if that ended anything.

        Returns when the runs have stopped, or at once if it is called from inside one.
        """
        name, engine = session_name(session), self._bind()
        inside = any(run.session == name for run in enclosing_runs(engine))
        ended, entrants = False, []
        if (line := engine.sessions.get(name)) is not None:
            entrants = line.holders + line.waiting
            for holder in [each for each in entrants if isinstance(each, Holder)]:
                entrants += holder.runs.holders + holder.runs.waiting
            ended = line.clear(Reason.REQUESTED)
        if engine.ledger is not None:
            request = engine.ledger.cancel_elsewhere(name)
            if not inside and (tickets := await asyncio.shield(request)):
                ended = True
                await engine.ledger.wait_gone(name, tickets)
        for entrant in entrants:
            if isinstance(entrant, Runner) and not inside:
                await entrant.wait()
        return ended

    def runs(self, session: str | Lease | None = None) -> list[Run[Any]]:
        """The runs that are queued, running or stopping, and those abandoned and still alive."""
        name = None if session is None else session_name(session)
        if (engine := self._engine) is None:
            return []
        runners = engine.abandoned | engine.runs
        return [handle(runner) for runner in runners if name is None or runner.session == name]

    @asynccontextmanager
    async def lock(self, session: str, *, if_busy: IfBusy = "queue") -> AsyncIterator[Lease]:
        """Hold a session around a handler. Inside, pass the lease as the `session` of runs.

        Raises `SessionBusy` if it does not get the session. Leaving cancels unfinished runs.
        """
        holder = request_lease(self._bind(), session, if_busy)
        try:
            yield await holder.acquire()
        finally:
            holder.end(Reason.REQUESTED)
            if holder.engine.ledger is not None:
                await holder.engine.ledger.tickets_sent()

    async def record(self, session: str | Lease) -> SessionRecord | None:
        """What the store knows of a session. Raises `OSError` if the store cannot be read."""
        name, ledger = session_name(session), self._bind().ledger
        records = await ledger.records(name) if ledger else []
        return records[0] if records else None

    async def reap(self) -> list[SessionRecord]:
        """End the runs of dead owners, and the silent commands of frozen ones. Gives their records.

        Raises `OSError` if the store cannot be used.
        """
        ledger = self._bind().ledger
        return await ledger.reap() if ledger else []

    async def shutdown(self, drain: Duration = 0) -> None:
        """Refuse new runs, give running ones `drain` to finish, and cancel the rest.

        Takes at most `drain` plus one stop budget. Cancelling this call does not undo it.
        """
        seconds, engine = seconds_argument("drain", drain) or 0.0, self._bind()
        due = engine.loop.time() + seconds + engine.settings.stop_budget
        engine.close(seconds)
        await engine.quiet.wait()
        await engine.events.close(CONFIRM_TIME / 4)
        if engine.ledger is not None:
            # A store that hangs may have used up most of the budget already.
            spare = max(due - engine.loop.time(), CONFIRM_TIME / 5)
            await engine.ledger.close(min(spare, CONFIRM_TIME) / 2)

    async def __aenter__(self) -> Self:
        self._bind()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        import anyio

        with anyio.CancelScope(shield=True):
            await self.shutdown()

    def _bind(self) -> Engine:
        if self._engine is not None and self._engine.on_loop():
            return self._engine
        if asyncio._get_running_loop() is None:
            raise RuntimeError("no event loop is running here; from a thread, use run_blocking()")
        if self._engine is not None:
            raise RuntimeError("this Supervisor is bound to another event loop")
        self._engine = Engine(self._settings, self._on_event, self._clock, self._store)
        return self._engine


def _block_on(loop: asyncio.AbstractEventLoop, call: Callable[[], Coroutine[Any, Any, T]]) -> T:
    if not loop.is_closed():
        future = asyncio.run_coroutine_threadsafe(call(), loop)
        try:
            while not future.done() and not loop.is_closed():
                concurrent.futures.wait([future], timeout=0.5)
        except BaseException:
            future.cancel()
            raise
        if future.done() and not future.cancelled():
            return future.result()
    raise RuntimeError("the Supervisor's event loop has ended")

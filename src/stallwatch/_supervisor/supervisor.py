"""The gateway's side."""

import asyncio
import concurrent.futures
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, Protocol, Self, TypeVar, TypeVarTuple, Unpack, overload

from stallwatch._config import Messages, Settings, configured_templates, read_templates
from stallwatch._core.durations import Duration, seconds_argument
from stallwatch._core.lifecycle import Reason
from stallwatch._core.outcome import Event, Outcome
from stallwatch._core.stats import Stats
from stallwatch._sessions.lock import Lease
from stallwatch._sessions.waiter import IfBusy
from stallwatch._sharing.record import SessionRecord
from stallwatch._store import Store
from stallwatch._supervisor.arguments import RunOptions, check_names, session_name
from stallwatch._supervisor.engine import Engine, configured_store
from stallwatch._supervisor.run import Run, handle
from stallwatch._supervisor.stream import Items, LaterItems, Stream
from stallwatch._system.callbacks import Callback
from stallwatch._system.services import Services
from stallwatch._workers.buffer import ItemBuffer
from stallwatch._workers.choice import stream_worker_for, worker_for
from stallwatch._workers.isolated.function import Isolated
from stallwatch._workers.process.command import Command, CommandResult

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class _TestClock(Protocol):
    """`stallwatch.testing.ManualClock`."""

    def _engine(
        self, settings: Settings, store: Store | None, on_event: Callback | None
    ) -> Engine: ...


class Supervisor:
    """Runs agents, and stops those that have stopped working.

    It binds to the event loop of its first use. Leaving `async with` shuts it down.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        messages: Messages = None,
        clock: _TestClock | None = None,
    ) -> None:
        if settings is not None and not isinstance(settings, Settings):
            raise TypeError(
                f"settings must be a Settings, not {type(settings).__name__}; "
                "Settings.load(path) reads a config file"
            )
        if on_event is not None and not callable(on_event):
            raise TypeError(f"on_event must be callable, not {type(on_event).__name__}")
        self._settings = Settings() if settings is None else settings
        self._templates = configured_templates(self._settings) + read_templates(messages)
        self._on_event = on_event
        self._clock = clock
        self._store = configured_store(self._settings)
        self._engine: Engine | None = None

    @overload
    async def run(
        self, agent: Command, **options: Unpack[RunOptions]
    ) -> Outcome[CommandResult]: ...
    @overload
    async def run(
        self,
        agent: Isolated[Callable[[*Ts], Awaitable[T]]],
        *args: *Ts,
        **options: Unpack[RunOptions],
    ) -> Outcome[T]: ...
    @overload
    async def run(
        self, agent: Isolated[Callable[[*Ts], T]], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...
    @overload
    async def run(
        self, agent: Callable[[*Ts], Awaitable[T]], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...
    @overload
    async def run(
        self, agent: Callable[[*Ts], T], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...
    async def run(  # type: ignore[misc]
        self, agent: Any, *args: Any, **options: Unpack[RunOptions]
    ) -> Outcome[Any]:
        """Run `agent(*args)` and give its outcome, which also holds any error of the agent's.

        A coroutine function runs in a task, another callable in a thread, and a `Command` or an
        `Isolated` function as a child process. Cancelling the awaiting task cancels the run.
        """
        check_names("run", options)
        turn = self._bind().submit(worker_for(agent, args), options, caller_waits=True)
        return await turn.run.wait(owns=True)

    @overload
    def start(self, agent: Command, **options: Unpack[RunOptions]) -> Run[CommandResult]: ...
    @overload
    def start(
        self,
        agent: Isolated[Callable[[*Ts], Awaitable[T]]],
        *args: *Ts,
        **options: Unpack[RunOptions],
    ) -> Run[T]: ...
    @overload
    def start(
        self, agent: Isolated[Callable[[*Ts], T]], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Run[T]: ...
    @overload
    def start(
        self, agent: Callable[[*Ts], Awaitable[T]], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Run[T]: ...
    @overload
    def start(
        self, agent: Callable[[*Ts], T], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Run[T]: ...
    def start(  # type: ignore[misc]
        self, agent: Any, *args: Any, **options: Unpack[RunOptions]
    ) -> Run[Any]:
        """Like `run`, but gives a `Run` at once. The run does not depend on the calling task."""
        check_names("start", options)
        return handle(self._bind().submit(worker_for(agent, args), options))

    @overload
    def run_blocking(
        self, agent: Command, **options: Unpack[RunOptions]
    ) -> Outcome[CommandResult]: ...
    @overload
    def run_blocking(
        self,
        agent: Isolated[Callable[[*Ts], Awaitable[T]]],
        *args: *Ts,
        **options: Unpack[RunOptions],
    ) -> Outcome[T]: ...
    @overload
    def run_blocking(
        self, agent: Isolated[Callable[[*Ts], T]], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...
    @overload
    def run_blocking(
        self, agent: Callable[[*Ts], Awaitable[T]], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...
    @overload
    def run_blocking(
        self, agent: Callable[[*Ts], T], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...
    def run_blocking(  # type: ignore[misc]
        self, agent: Any, *args: Any, **options: Unpack[RunOptions]
    ) -> Outcome[Any]:
        """Like `run`, from a thread other than the event loop's."""
        engine = self._bound()
        if engine is None:
            raise RuntimeError(
                "run_blocking() needs the Supervisor to have an event loop; "
                "enter it with `async with` first"
            )
        if engine.services.on_loop():
            raise RuntimeError("run_blocking() would block its own event loop; await run() here")
        check_names("run_blocking", options)
        return _block_on(engine.services.loop, lambda: self.run(agent, *args, **options))

    @overload
    def stream(self, agent: Command, **options: Unpack[RunOptions]) -> Stream[str]: ...
    @overload
    def stream(
        self, agent: Callable[[*Ts], LaterItems[T]], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Stream[T]: ...
    @overload
    def stream(
        self, agent: Callable[[*Ts], Items[T]], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Stream[T]: ...
    def stream(  # type: ignore[misc]
        self, agent: Command | Callable[..., Any], *args: Any, **options: Unpack[RunOptions]
    ) -> Stream[Any]:
        """Like `run`, for an agent that gives items: a generator function, or a `Command`.

        Use it with `async with`, and read it with `async for`. Leaving the block cancels the run.
        """
        self._bound()
        check_names("stream", options)
        buffer = ItemBuffer()
        worker = stream_worker_for(agent, args, buffer)
        return Stream(buffer, lambda: self._bind().submit(worker, options, caller_waits=True))

    async def cancel(self, session: str | Lease) -> bool:
        """End a session's runs and revoke its leases. True if that ended anything.

        Returns when the runs have stopped, or at once if it is called from inside one.
        """
        name = session_name(session)
        return await self._bind().cancel(name)

    def runs(self, session: str | Lease | None = None) -> list[Run[Any]]:
        """The runs that are queued, running or stopping, and those abandoned and still alive."""
        name = None if session is None else session_name(session)
        if (engine := self._bound()) is None:
            return []
        turns = (engine.sessions.roster.abandoned | engine.sessions.roster.unfinished).values()
        return [handle(turn) for turn in turns if name is None or turn.run.session == name]

    def stats(self) -> Stats:
        """Its health now. It waits for nothing, and is safe from any thread."""
        engine = self._bound()
        return Stats() if engine is None else engine.stats()

    @asynccontextmanager
    async def lock(self, session: str, *, if_busy: IfBusy = "queue") -> AsyncIterator[Lease]:
        """Hold a session around a handler. Inside, pass the lease as the `session` of runs.

        Raises `SessionBusy` if it does not get the session. Leaving cancels unfinished runs.
        """
        engine = self._bind()
        lock = engine.request_lock(session, if_busy)
        try:
            yield await lock.acquire()
        finally:
            lock.end(Reason.REQUESTED)
            if engine.sharing is not None:
                await engine.sharing.tickets_sent()

    async def record(self, session: str | Lease) -> SessionRecord | None:
        """What the store knows of a session. Raises `OSError` if the store cannot be read."""
        name, sharing = session_name(session), self._bind().sharing
        return await sharing.record(name) if sharing else None

    async def reap(self) -> list[SessionRecord]:
        """End the runs of dead owners, and the silent commands of frozen ones. Gives their records.

        Raises `OSError` if the store cannot be used.
        """
        sharing = self._bind().sharing
        return await sharing.reap() if sharing else []

    async def shutdown(self, drain: Duration = 0) -> None:
        """Refuse new runs, give running ones `drain` to finish, and cancel the rest.

        Takes at most `drain` plus one stop budget. Cancelling this call does not undo it.
        """
        seconds = seconds_argument("drain", drain) or 0.0
        await self._bind().shutdown(seconds)

    async def __aenter__(self) -> Self:
        self._bind()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        import anyio

        with anyio.CancelScope(shield=True):
            await self.shutdown()

    def _bound(self) -> Engine | None:
        if self._engine is not None and self._engine.pid != os.getpid():
            raise RuntimeError(
                "this Supervisor was used before the process forked; make one in each process, "
                "or use a BlockingSupervisor"
            )
        return self._engine

    def _bind(self) -> Engine:
        # A forked child has no running loop, so it never takes this short way.
        if self._engine is not None and self._engine.services.on_loop():
            return self._engine
        self._bound()
        if asyncio._get_running_loop() is None:
            raise RuntimeError("no event loop is running here; from a thread, use run_blocking()")
        if self._engine is not None:
            raise RuntimeError("this Supervisor is bound to another event loop")
        parts = (self._settings, self._store, self._on_event)
        self._engine = self._clock._engine(*parts) if self._clock else Engine(Services(), *parts)
        self._engine.templates = self._templates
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

"""The gateway's side, for a host with no event loop."""

import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Self, TypeVar, TypeVarTuple, Unpack, overload

from stallwatch._config import (
    Messages,
    Settings,
    configured_templates,
    read_templates,
    store_location,
)
from stallwatch._core.durations import Duration, seconds_argument
from stallwatch._core.outcome import Event, Outcome, T_co
from stallwatch._core.stats import Stats
from stallwatch._sessions.lock import Lease
from stallwatch._sessions.waiter import IfBusy
from stallwatch._sharing.record import SessionRecord
from stallwatch._supervisor.arguments import RunOptions, check_names
from stallwatch._supervisor.hosting import Hosted, Hosting
from stallwatch._supervisor.notices import NoticeRelay
from stallwatch._supervisor.run import Run
from stallwatch._supervisor.stream import Items, LaterItems, Stream
from stallwatch._supervisor.supervisor import Supervisor
from stallwatch._workers.isolated.function import Isolated
from stallwatch._workers.process.command import Command, CommandResult

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_END: Any = object()


class BlockingSupervisor:
    """A `Supervisor` without `await`. Safe from any thread, and across a fork.

    It starts an event loop in a thread on first use. Leaving `with` shuts it down.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        messages: Messages = None,
    ) -> None:
        settings = Settings() if settings is None else settings
        # A wrong argument is refused now, and files are found now, not at the first request.
        Supervisor(settings, on_event=on_event, messages=messages)
        templates = dict(configured_templates(settings) + read_templates(messages))
        store = store_location(settings)
        store = os.path.abspath(store) if store and "://" not in store else store
        settings = settings.model_copy(update={"store": store, "message_file": None})
        self._make = partial(Supervisor, settings, on_event=on_event, messages=templates)
        self._closed = False
        self._hostings: dict[int, Hosting] = {}
        """By process id. A forked child shares nothing with its parent, not even a mutex."""

    @overload
    def run(self, agent: Command, **options: Unpack[RunOptions]) -> Outcome[CommandResult]: ...
    @overload
    def run(
        self,
        agent: Isolated[Callable[[*Ts], Awaitable[T]]],
        *args: *Ts,
        **options: Unpack[RunOptions],
    ) -> Outcome[T]: ...
    @overload
    def run(
        self, agent: Isolated[Callable[[*Ts], T]], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...
    @overload
    def run(
        self, agent: Callable[[*Ts], Awaitable[T]], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...
    @overload
    def run(
        self, agent: Callable[[*Ts], T], *args: *Ts, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...
    def run(  # type: ignore[misc]
        self, agent: Any, *args: Any, **options: Unpack[RunOptions]
    ) -> Outcome[Any]:
        """As `Supervisor.run`. `notify` is called in this thread, and Ctrl-C cancels the run."""
        check_names("run", options)
        relay = NoticeRelay(options)
        with self._use() as hosted:
            run = hosted.supervisor.run
            return hosted.call(lambda: run(agent, *args, **relay.options), relay.inbox)

    @overload
    def stream(self, agent: Command, **options: Unpack[RunOptions]) -> "BlockingStream[str]": ...
    @overload
    def stream(
        self, agent: Callable[[*Ts], LaterItems[T]], *args: *Ts, **options: Unpack[RunOptions]
    ) -> "BlockingStream[T]": ...
    @overload
    def stream(
        self, agent: Callable[[*Ts], Items[T]], *args: *Ts, **options: Unpack[RunOptions]
    ) -> "BlockingStream[T]": ...
    def stream(  # type: ignore[misc]
        self, agent: Any, *args: Any, **options: Unpack[RunOptions]
    ) -> "BlockingStream[Any]":
        """As `Supervisor.stream`, for `with` and `for`. `notify` is called between items."""
        check_names("stream", options)
        relay = NoticeRelay(options)
        return BlockingStream(self._use, lambda s: s.stream(agent, *args, **relay.options), relay)

    def cancel(self, session: str | Lease) -> bool:
        """As `Supervisor.cancel`."""
        return self._call(lambda supervisor: supervisor.cancel(session))

    def runs(self, session: str | Lease | None = None) -> list[Run[Any]]:
        """As `Supervisor.runs`."""
        with self._use() as hosted:
            return hosted.supervisor.runs(session)

    def stats(self) -> Stats:
        """As `Supervisor.stats`."""
        with self._use() as hosted:
            stats = hosted.supervisor.stats()
        return replace(stats, accepting=False) if self._closed else stats

    @contextmanager
    def lock(self, session: str, *, if_busy: IfBusy = "queue") -> Iterator[Lease]:
        """As `Supervisor.lock`, for `with`."""
        with (
            self._use() as hosted,
            hosted.entered(hosted.supervisor.lock(session, if_busy=if_busy)) as lease,
            hosted.holding(lease),
        ):
            yield lease

    def record(self, session: str | Lease) -> SessionRecord | None:
        """As `Supervisor.record`."""
        return self._call(lambda supervisor: supervisor.record(session))

    def reap(self) -> list[SessionRecord]:
        """As `Supervisor.reap`."""
        return self._call(Supervisor.reap)

    def shutdown(self, drain: Duration = 0) -> None:
        """As `Supervisor.shutdown`. The loop's thread ends once nothing of any run is alive."""
        seconds_argument("drain", drain)

        def shut_down(supervisor: Supervisor) -> Awaitable[None]:
            self._closed = True
            return supervisor.shutdown(drain)

        self._call(shut_down)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()

    def _use(self) -> AbstractContextManager[Hosted]:
        pid = os.getpid()
        if pid not in self._hostings:  # Of two threads that both get here, the first one wins.
            self._hostings.setdefault(pid, Hosting(self._make, lambda: self._closed))
        return self._hostings[pid].use()

    def _call(self, method: Callable[[Supervisor], Awaitable[T]]) -> T:
        with self._use() as hosted:
            return hosted.call(partial(method, hosted.supervisor))


class BlockingStream(Generic[T_co]):
    """From `BlockingSupervisor.stream`. `with` starts its run, and `for` gives the items."""

    def __init__(
        self,
        use: Callable[[], AbstractContextManager[Hosted]],
        make: Callable[[Supervisor], Stream[T_co]],
        relay: NoticeRelay,
    ) -> None:
        self._use, self._make, self._inbox = use, make, relay.inbox
        self._stream: Stream[T_co] | None = None
        self._block: ExitStack | None = None

    @property
    def run(self) -> Run[Any]:
        """As `Stream.run`."""
        return self._entered().run

    @property
    def outcome(self) -> Outcome[Any]:
        """As `Stream.outcome`."""
        return self._entered().outcome

    def __enter__(self) -> Self:
        if self._stream is not None:
            raise RuntimeError("a stream can be entered only once; call stream() again")
        with ExitStack() as block:
            hosted = self._hosted = block.enter_context(self._use())
            self._stream = block.enter_context(hosted.entered(self._make(hosted.supervisor)))
            self._block = block.pop_all()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        block, self._block = self._block, None
        if block is not None:
            block.__exit__(*exc_info)

    def __iter__(self) -> Self:
        self._entered()
        if self._block is None:
            raise RuntimeError("this stream's block has ended; iterate inside `with`")
        return self

    def __next__(self) -> T_co:
        stream = self._entered()
        if self._block is None:
            raise StopIteration
        try:
            item: T_co = self._hosted.call(lambda: anext(stream, _END), self._inbox)
        except KeyboardInterrupt:
            stream.run.cancel()
            raise
        if item is _END:
            raise StopIteration
        return item

    def _entered(self) -> Stream[T_co]:
        if self._stream is None:
            raise RuntimeError(
                "this stream has not been entered; use `with supervisor.stream(...) as stream`"
            )
        return self._stream

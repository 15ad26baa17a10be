"""What the runner and a worker know of each other.

The runner calls `start` once. As soon as the run has a final state, whichever that is, it calls
`stop` once, and it builds the outcome when `stopped` is true. It may skip `stop` if that is true
already. Everything happens on the event loop unless it says otherwise, and nothing may block it.
"""

from abc import ABC, abstractmethod
from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import Context
from typing import Any, Protocol

from stallwatch._core.lifecycle import Liveness, Reason
from stallwatch._core.limits import Limits


class Signs(Protocol):
    """The part of the tracker that a worker reports to on its agent's behalf."""

    def touch(self, description: str = "") -> None: ...
    def keepalive(self, description: str = "") -> None: ...
    def ready(self) -> None: ...
    def api_call(self, name: str = "") -> AbstractContextManager[object]: ...
    def tool(self, name: str) -> AbstractContextManager[object]: ...


class Host(Protocol):
    """The runner, as its worker sees it."""

    @property
    def loop(self) -> AbstractEventLoop: ...

    @property
    def limits(self) -> Limits: ...

    @property
    def tracker(self) -> Signs:
        """Entering a span on it raises `Interrupted` once the run has been interrupted."""

    def settle(self, reason: Reason | None) -> bool:
        """The agent has finished by itself: None if it completed, else `ERROR` or `EXITED`.

        Safe from any thread. False, and ignored, if the run already has a final state. On the
        loop, `Worker.stop` is called before this returns.
        """

    def changed(self) -> None:
        """The worker's `stopped` or `liveness` has changed. Call it for a late exit too."""

    def call_out(self, callback: Callable[..., object], *args: object) -> None:
        """Call a gateway's callback soon, in order, under the rules for events."""

    def post(self, callback: Callable[..., object], *args: object) -> bool:
        """Call back on the loop, from any thread. False if the loop is closed."""

    def expect_thread(self, begun: Callable[[], bool]) -> None:
        """A thread was handed the agent. A manual clock lets it begin before time moves."""


class Stoppable(ABC):
    """Something that has to end with a run."""

    __slots__ = ("liveness", "stopped")

    abandonable = False
    """Whether this cannot be forced, so that the runner gives up on it after `interrupt_grace`."""

    patience = 0.5
    """The real seconds that a manual clock allows for the stop, before its time moves on."""

    def __init__(self) -> None:
        self.liveness = Liveness.LIVE
        self.stopped = False
        """The stop is over: the exit was seen, or waiting for it was given up."""

    @abstractmethod
    def stop(self) -> None:
        """Begin to stop. Unless `abandonable`, turn `stopped` true within the `stop_budget`."""


class Worker(Stoppable):
    """One execution of an agent."""

    __slots__ = ("error", "value")

    handshake = False
    """Whether only `Signs.ready` ends the run's `starting` state."""

    def __init__(self) -> None:
        super().__init__()
        self.value: Any = None
        """The outcome's `value` if the run completed, else its `partial`."""
        self.error: BaseException | None = None

    @abstractmethod
    def start(self, host: Host, context: Context) -> None:
        """Begin to execute. `context` has the caller's variables and the run's tracker."""

    @abstractmethod
    def stack(self) -> str:
        """Where the agent is now. Called from any thread, before `stop`; quick, never raises."""

"""All that a tracker knows of its run."""

from collections.abc import Callable
from types import FrameType
from typing import Literal, Protocol

from stallwatch._core.pauses import Credit
from stallwatch._tracking.followed import FollowedAgent
from stallwatch._tracking.interrupt import Interrupt
from stallwatch._tracking.spans import Span
from stallwatch._tracking.steps import Steps


class ActivitySink(Protocol):
    """Whoever supervises the agent. It hears only what cannot wait until it next reads the log.

    These are called in the agent's thread, with no lock held.
    """

    def on_loop(self) -> bool:
        """Whether the caller is on the supervisor's event loop."""

    def span_changed(self, span: Span) -> None:
        """A span has opened or closed in a way that can bring a deadline nearer."""

    def watch_steps(self) -> Steps | None:
        """The run's steps, which are kept from the first call of this on, if it can cut any."""

    def look_by(self, when: float) -> None:
        """Have the log read by then. This one may be called under the lock."""

    def pauses(self) -> Credit:
        """Those of the supervisor, up to this moment. This one is called under the lock."""

    def announce(self, kind: Literal["waiting", "resumed"]) -> None:
        """The first wait has begun; or the last has ended, or a silence that had its warning.

        This one is called under the lock, so that the events of several threads keep their order.
        """

    def follow(self, followed: FollowedAgent) -> None: ...

    def adopt(self, process: object) -> None: ...

    def hold_process(self, process: object, scope: Interrupt | None = None) -> Callable[[], object]:
        """Adopt it until the function that this gives is called, once, or `scope` is cut."""

    def trace_process(self, pid: int) -> None:
        """If this process is being stopped, see that its descendants are known. It may block."""

    def begin_job(self, caller: FrameType) -> Callable[[], None]:
        """This frame, in a pool's thread, is about to call a job. Gives the way to say it ended."""

    def call_hook(self, callback: Callable[[], object]) -> None:
        """Call an `on_interrupt` callback in this thread."""

"""Agent objects that keep their own account of activity.

Their methods may need a lock that the hung agent holds, so both are called in threads.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf, isfinite
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from stallwatch._core.lifecycle import Liveness, Reason, State
from stallwatch._core.limits import Plan
from stallwatch._core.text import as_text
from stallwatch._runtime.stopping import ThreadHook, call_hook
from stallwatch._system.log import log

if TYPE_CHECKING:
    from stallwatch._runtime.runner import Runner


class Followable(Protocol):
    def get_activity_summary(self) -> object: ...
    def interrupt(self, reason: str, /) -> object: ...


class Seen(NamedTuple):
    """What the last summary said."""

    active_at: float = -inf
    description: str = ""
    tool: str | None = None
    api_call_count: int = 0
    max_iterations: int | None = None


class Follower:
    def __init__(self, agent: Followable, counts_as: str) -> None:
        if counts_as not in ("progress", "keepalive"):
            raise ValueError(f"counts_as must be 'progress' or 'keepalive', not {counts_as!r}")
        for method in ("get_activity_summary", "interrupt"):
            if not callable(getattr(agent, method, None)):
                raise TypeError(f"cannot follow a {type(agent).__name__}: it has no {method}()")
        if inspect.iscoroutinefunction(agent.get_activity_summary):
            raise TypeError("get_activity_summary() is read in a thread, so it cannot be async")
        self.agent = agent
        self.is_progress = counts_as == "progress"
        self.seen = Seen()  # Replaced whole by the one thread that is reading.
        self.reading = False  # The loop's own.
        self._complained = False

    def read(self, runner: "Runner") -> None:
        """Take a summary. One that cannot be had or understood is no sign of life."""
        try:
            summary = self.agent.get_activity_summary()
            self.seen = self._understand(summary, runner)
            if _get(summary, "seconds_since_activity", ...) is ...:
                raise LookupError("the summary has no seconds_since_activity")
        except BaseException as error:
            if not self._complained:
                self._complained = True
                log("warning", "summary_failed", run_id=runner.id, error=error)

    def _understand(self, summary: object, runner: "Runner") -> Seen:
        get = partial(_get, summary)
        active_at, idle = self.seen.active_at, get("seconds_since_activity")
        if isinstance(idle, Real) and not isinstance(idle, bool) and isfinite(idle):
            active_at = max(active_at, runner.engine.clock.now() - max(float(idle), 0.0))
        tool = get("current_tool")
        return Seen(
            active_at,
            as_text(get("last_activity_desc") or ""),
            as_text(tool) if tool else None,
            _count(get("api_call_count")),
            _count(get("max_iterations")) or None,
        )

    def interrupter(self, runner: "Runner") -> Callable[[], object]:
        """A function that interrupts the agent, unless it has returned by then.

        Such an agent keeps an interrupt, so one that came after its turn would kill the next.
        """
        worker, text = runner.worker, _control_string(runner)

        def interrupt() -> object:
            running = worker is not None and worker.liveness is Liveness.LIVE
            return self.agent.interrupt(text) if running else None

        return interrupt

    def interrupt_late(self, runner: "Runner") -> None:
        """For an agent that appeared after the interrupt. Whoever follows it is about to run it."""
        interrupt = partial(self.agent.interrupt, _control_string(runner))
        if runner.engine.on_loop():
            ThreadHook(runner, interrupt).stop()
        else:
            call_hook(runner, interrupt)


def _control_string(runner: "Runner") -> str:
    """A followed agent takes any text but these three for the user's next message."""
    if runner.state is State.TIMED_OUT:
        return "Execution timed out (inactivity)"
    return "Gateway shutting down" if runner.reason is Reason.SHUTDOWN else "Stop requested"


def _get(summary: object, key: str, default: object = None) -> Any:
    if isinstance(summary, Mapping):
        return summary.get(key, default)
    return getattr(summary, key, default)


def _count(value: object) -> int:
    return value if isinstance(value, int) and 0 < value < 10**9 else 0


def sample_period(plan: Plan) -> float:
    """How often summaries are read when nothing is due, to keep `Run.activity` current."""
    return min((plan.shortest_silence or inf) / 4, 5.0)


class Refresh:
    """Reads every summary, then calls `then` on the loop: early if some read takes too long."""

    def __init__(
        self, runner: "Runner", followers: Sequence[Follower], then: Callable[[], None]
    ) -> None:
        self._runner = runner
        self._then: Callable[[], None] | None = then
        self._unread = {follower for follower in followers if not follower.reading}
        clock = runner.engine.clock
        patience = min(sample_period(runner.plan), 1.0) if self._unread else 0.0
        self._timer = clock.call_at(clock.now() + patience, self._finish)
        clock.expect(lambda: not self._unread, patience=1.0)
        for follower in list(self._unread):
            self._start(follower)

    def cancel(self) -> None:
        self._then = None
        self._timer.cancel()

    def _start(self, follower: Follower) -> None:
        runner = self._runner

        def report() -> None:
            runner.post(self._read, follower)

        follower.reading = True
        try:
            runner.engine.pool.submit(lambda: follower.read(runner), report)
        except RuntimeError:  # Out of threads. The next look tries again.
            report()

    def _read(self, follower: Follower) -> None:
        follower.reading = False
        self._unread.discard(follower)
        if not self._unread:
            self._finish()

    def _finish(self) -> None:
        then = self._then
        self.cancel()
        if then is not None:
            then()

"""Activity from hermes-agent's `AIAgent`, for the length of one turn."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from stallwatch.integrations._hermes_listener import Listener
from stallwatch.integrations._shared import in_run

__all__ = ["instrument"]

_Agent = TypeVar("_Agent")


@contextmanager
def instrument(agent: _Agent) -> Iterator[_Agent]:
    """Report a turn to the current run: `with instrument(agent): agent.run_conversation(text)`.

    Deltas, steps and tools are progress, also those of a subagent that the turn waits for. The
    agent's own activity clock, which it keeps touching while it hangs, is only a sign of life.
    The callbacks that the agent has on entry are still called, and are put back on exit. The run
    can interrupt the agent only inside the block.
    """
    if not all(hasattr(agent, name) for name in ("get_activity_summary", "clear_interrupt")):
        raise TypeError(f"instrument() takes hermes-agent's AIAgent, not {type(agent).__name__}")
    with reported_turn(agent, stream=True):
        yield agent


@contextmanager
def reported_turn(agent: Any, *, stream: bool) -> Iterator[None]:
    """Without `stream`, the agent does not learn that anyone reads its text as it comes."""
    tracker = in_run()
    if tracker is None or Listener.reports_to(agent, tracker):
        yield
        return
    tracker.checkpoint()
    turn, listener = _Turn(agent), Listener(agent, tracker, stream=stream)
    try:
        tracker.follow(turn, counts_as="keepalive")
        yield
    finally:
        turn.end()
        listener.close()


class _Turn:
    """Stands between the tracker and the agent, which outlives the turn and has others."""

    def __init__(self, agent: Any) -> None:
        self._agent = agent
        # `interrupt` and `end` come from different threads. An interrupt that landed after the
        # end would stay set, and stop the agent's next turn.
        self._lock = threading.Lock()
        self._ended = self._interrupted = False

    def get_activity_summary(self) -> Any:
        return {} if self._ended else self._agent.get_activity_summary()

    def interrupt(self, reason: str) -> None:
        with self._lock:
            if not self._ended:
                self._interrupted = True
                self._agent.interrupt(reason)

    def end(self) -> None:
        with self._lock:
            self._ended = True
            if self._interrupted:
                self._agent.clear_interrupt()

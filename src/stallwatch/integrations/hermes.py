"""Activity from hermes-agent's `AIAgent`, for the length of one turn."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from stallwatch._tracking.tracker import Tracker
from stallwatch.integrations._shared import STREAMING, OpenSpans, in_run

__all__ = ["instrument"]

_Agent = TypeVar("_Agent")


@contextmanager
def instrument(agent: _Agent) -> Iterator[_Agent]:
    """Report a turn to the current run: `with instrument(agent): agent.run_conversation(text)`.

    Deltas, steps and tools are progress. The agent's own activity clock, which it keeps touching
    while it hangs, is only a sign of life. The callbacks that the agent has on entry are still
    called, and are put back on exit. The run can interrupt the agent only inside the block.
    """
    if not all(hasattr(agent, name) for name in ("get_activity_summary", "clear_interrupt")):
        raise TypeError(f"instrument() takes hermes-agent's AIAgent, not {type(agent).__name__}")
    tracker = in_run()
    if tracker is None:
        yield agent
        return
    tracker.checkpoint()
    turn = _Turn(agent, tracker)
    try:
        tracker.follow(turn, counts_as="keepalive")
        yield agent
    finally:
        turn.end()


class _NotShown(Exception):
    """Hermes takes a delta callback that returns as proof that the person has seen the text, and
    then tells the gateway not to send it. It ignores a callback that raises.
    """


class _Chained:
    """A callback of ours, which is given the gateway's and must call it."""

    def __init__(self, ours: Callable[..., Any], theirs: Any) -> None:
        self._ours = ours
        # An abandoned turn may have left its own in place.
        self.theirs: Any = theirs.theirs if isinstance(theirs, _Chained) else theirs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ours(self.theirs, *args, **kwargs)


class _Turn:
    """Stands between the tracker and the agent, which outlives the turn and has others.

    Hermes calls back from threads of its own, so the tracker is kept here and not looked up.
    """

    def __init__(self, agent: Any, tracker: Tracker) -> None:
        self._agent = agent
        self._tracker = tracker
        self._spans = OpenSpans.of(tracker)
        self._tools: set[object] = set()
        # `interrupt` and `end` come from different threads. An interrupt that landed after the
        # end would stay set, and stop the agent's next turn.
        self._lock = threading.Lock()
        self._ended = self._interrupted = False

        ours: dict[str, Callable[..., Any]] = {
            "stream_delta_callback": self._on_text,
            "reasoning_callback": self._on_delta,
            "tool_gen_callback": self._on_delta,
            "step_callback": self._on_step,
            "tool_start_callback": self._on_tool_start,
            "tool_complete_callback": self._on_tool_complete,
        }
        if agent.clarify_callback is not None:  # its presence tells Hermes that it may ask
            ours["clarify_callback"] = self._on_question
        self._chained = {name: _Chained(ours[name], getattr(agent, name)) for name in ours}
        for name, callback in self._chained.items():
            setattr(agent, name, callback)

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
        for name, callback in self._chained.items():
            if getattr(self._agent, name) is callback:
                setattr(self._agent, name, callback.theirs)
        self._close_tools()

    def _close_tools(self) -> None:
        while self._tools:
            self._spans.close((self, self._tools.pop()))

    def _on_text(self, theirs: Any, text: str | None) -> None:
        self._on_delta(theirs, text)
        if theirs is None:
            raise _NotShown

    def _on_delta(self, theirs: Any, text: str | None) -> None:
        if text:
            self._tracker.touch(STREAMING)
        if theirs is not None:
            theirs(text)

    def _on_step(self, theirs: Any, *args: Any) -> None:
        self._close_tools()
        self._tracker.touch("calling the model")
        if theirs is not None:
            theirs(*args)

    def _on_tool_start(self, theirs: Any, call_id: str, name: str, *args: Any) -> None:
        self._spans.open((self, call_id), self._tracker.tool(name))
        self._tools.add(call_id)
        if theirs is not None:
            theirs(call_id, name, *args)

    def _on_tool_complete(self, theirs: Any, call_id: str, *args: Any) -> None:
        self._spans.close((self, call_id))
        if theirs is not None:
            theirs(call_id, *args)

    def _on_question(self, theirs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._tracker.waiting("an answer to a question"):
            return theirs(*args, **kwargs)

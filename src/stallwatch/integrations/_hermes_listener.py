"""Hears one hermes-agent `AIAgent` through its callbacks, and the subagents that it waits for."""

from collections.abc import Callable
from typing import Any

from stallwatch._tracking.repeats import Source
from stallwatch._tracking.tracker import Tracker, report_step
from stallwatch.integrations._shared import STREAMING, OpenSpans

# The method that gets each delta before Hermes strips the reasoning in <think> tags from it.
_RAW_TEXT = "_fire_stream_delta"


class _NotShown(Exception):
    """Hermes takes a delta callback that returns as proof that the person has seen the text, and
    then tells the gateway not to send it. It ignores a callback that raises.
    """


class _Chained:
    """A callback of ours, which is given the gateway's and must call it."""

    def __init__(self, ours: Callable[..., Any], theirs: Any, tracker: Tracker) -> None:
        self._ours = ours
        # An abandoned turn may have left its own in place.
        self.theirs: Any = theirs.theirs if isinstance(theirs, _Chained) else theirs
        self.tracker = tracker

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ours(self.theirs, *args, **kwargs)


class _Subagents(list[Any]):
    """Stands in for an agent's list of the subagents that it is waiting for, and hears each.

    Hermes adds a subagent before it runs, and removes one that has ended or that it has sent to
    the background, whose work must not hide a hang of its parent's.
    """

    def __init__(self, listen: Callable[[Any], "Listener"]) -> None:
        super().__init__()
        self._listen = listen
        self._listeners: dict[int, Listener] = {}

    def append(self, subagent: Any) -> None:
        self._listeners[id(subagent)] = self._listen(subagent)
        super().append(subagent)

    def remove(self, subagent: Any) -> None:
        self._close(id(subagent))
        super().remove(subagent)

    def close(self) -> None:
        for key in list(self._listeners):
            self._close(key)

    def _close(self, key: int) -> None:
        if listener := self._listeners.pop(key, None):
            listener.close()


class Listener:
    """Reports an agent's work until `close`, which puts the agent back as it was.

    Hermes calls back from threads of its own, so the tracker is kept here and not looked up.
    """

    def __init__(self, agent: Any, tracker: Tracker, *, stream: bool) -> None:
        self._agent = agent
        self._tracker = tracker
        self._spans = OpenSpans.of(tracker)
        self._tools: set[object] = set()

        ours: dict[str, Callable[..., Any]] = {
            _RAW_TEXT: self._on_delta,
            "reasoning_callback": self._on_delta,
            "tool_gen_callback": self._on_delta,
            "step_callback": self._on_step,
            "tool_start_callback": self._on_tool_start,
            "tool_complete_callback": self._on_tool_complete,
        }
        if stream:  # With some providers, its presence tells Hermes to stream.
            ours["stream_delta_callback"] = self._on_text
        if getattr(agent, "clarify_callback", None):  # Its presence tells Hermes that it may ask.
            ours["clarify_callback"] = self._on_question
        self._chained = {
            name: _Chained(callback, getattr(agent, name), tracker)
            for name, callback in ours.items()
            if hasattr(agent, name)
        }
        self._methods = {_RAW_TEXT} - vars(agent).keys()  # These belong to the agent's class.
        for name, callback in self._chained.items():
            setattr(agent, name, callback)

        self._subagents = _Subagents(lambda subagent: Listener(subagent, tracker, stream=False))
        if hasattr(agent, "_active_children_lock"):
            with agent._active_children_lock:
                self._subagents.extend(agent._active_children)
                agent._active_children = self._subagents

    @staticmethod
    def reports_to(agent: Any, tracker: Tracker) -> bool:
        """Whether the agent already has a listener for that run."""
        callback = getattr(agent, "step_callback", None)
        return isinstance(callback, _Chained) and callback.tracker is tracker

    def close(self) -> None:
        agent = self._agent
        for name, callback in self._chained.items():
            if getattr(agent, name) is not callback:
                continue
            if name in self._methods:
                delattr(agent, name)
            else:
                setattr(agent, name, callback.theirs)
        if getattr(agent, "_active_children", None) is self._subagents:
            with agent._active_children_lock:
                agent._active_children = list(self._subagents)
        self._subagents.close()
        self._close_tools()

    def _close_tools(self) -> None:
        for call_id in list(self._tools):
            self._tools.discard(call_id)
            self._spans.close((id(self), call_id))

    def _on_text(self, theirs: Any, text: str | None) -> None:
        self._on_delta(theirs, text)
        if theirs is None:
            raise _NotShown

    def _on_delta(self, theirs: Any, text: str | None, *args: Any, **kwargs: Any) -> Any:
        if text:
            self._tracker.touch(STREAMING)
        return None if theirs is None else theirs(text, *args, **kwargs)

    def _on_step(self, theirs: Any, *args: Any) -> None:
        self._close_tools()
        self._tracker.touch("calling the model")
        if theirs is not None:
            theirs(*args)

    def _on_tool_start(self, theirs: Any, call_id: str, name: str, *args: Any) -> None:
        self._spans.open_tool((id(self), call_id), name)
        self._tools.add(call_id)
        if theirs is not None:
            theirs(call_id, name, *args)

    def _on_tool_complete(self, theirs: Any, call_id: str, *args: Any) -> None:
        self._spans.close((id(self), call_id))
        if len(args) >= 3:  # The tool's name, its arguments and its result.
            report_step(self._tracker, Source.FRAMEWORK, *args[:3])
        if theirs is not None:
            theirs(call_id, *args)

    def _on_question(self, theirs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._tracker.waiting("an answer to a question"):
            return theirs(*args, **kwargs)

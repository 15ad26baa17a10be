"""hermes-agent: each turn of an `AIAgent` is heard through its callbacks, with its subagents."""

import importlib
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType
from typing import Any, TypeVar

from stallwatch._hooks import hermes_tools
from stallwatch._hooks.frameworks import STREAMING, Call, CallFailed
from stallwatch._patching import Patches, contain_faults, in_run, outside_any_run, working_for_run
from stallwatch._tracking.tracker import Tracker

_Agent = TypeVar("_Agent")

# The method that gets each delta before Hermes strips the reasoning in <think> tags from it.
_RAW_TEXT = "_fire_stream_delta"


def install(module: ModuleType, patches: Patches) -> None:
    if module.__name__ == "tools.async_delegation":
        for name in ("dispatch_async_delegation", "dispatch_async_delegation_batch"):
            patches.wrap(module, name, _dispatch_outside_the_run)
        return
    if module.__name__ == "tools.approval":  # The first asks in a chat, the second at a terminal.
        for name in ("_await_gateway_decision", "prompt_dangerous_approval"):
            patches.wrap(module, name, _await_approval, only_in_run=True)
        return
    # `AIAgent.run_conversation` looks this up for each turn. Its own module is `run_agent`, which
    # is also a likely name for a script of the user's.
    patches.wrap(module, "run_conversation", _run_conversation)
    registry = importlib.import_module("tools.registry").ToolRegistry
    patches.wrap(registry, "dispatch", hermes_tools.dispatch)


def _run_conversation(run: Any, _: object, args: Any, kwargs: Any) -> Any:
    if working_for_run() is None:
        return run(*args, **kwargs)
    with ExitStack() as turn:
        with contain_faults("hermes"):
            if not _is_hermes_own(args[0]):
                turn.enter_context(_reported_turn(args[0], stream=False))
        return run(*args, **kwargs)


def _dispatch_outside_the_run(dispatch: Any, _: object, args: Any, kwargs: Any) -> Any:
    """A background subagent outlives the turn. As a job of the run, it would be stopped with it."""
    return outside_any_run(dispatch)(*args, **kwargs)


def _await_approval(ask: Any, _: object, args: Any, kwargs: Any) -> Any:
    tracker = working_for_run()
    with tracker.waiting("approval of a command") if tracker else nullcontext():
        return ask(*args, **kwargs)


def _is_hermes_own(agent: object) -> bool:
    """Whether Hermes started this agent itself, with a copy of the turn's context.

    A subagent is heard through its parent for as long as the parent waits for it. In the
    background it outlives the turn, as a review does, so the run must not follow or stop it.
    """
    is_review = getattr(agent, "_memory_write_origin", None) == "background_review"
    return is_review or bool(getattr(agent, "_delegate_depth", 0))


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
    with _reported_turn(agent, stream=True):
        yield agent


@contextmanager
def _reported_turn(agent: Any, *, stream: bool) -> Iterator[None]:
    """Without `stream`, the agent does not learn that anyone reads its text as it comes."""
    tracker = in_run()
    if tracker is None or _Listener.reports_to(agent, tracker):
        yield
        return
    tracker.checkpoint()
    turn, listener = _Turn(agent), _Listener(agent, tracker, stream=stream)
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

    def __init__(self, listen: Callable[[Any], "_Listener"]) -> None:
        super().__init__()
        self._listen = listen
        self._listeners: dict[int, _Listener] = {}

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


class _Listener:
    """Reports an agent's work until `close`, which puts the agent back as it was.

    Hermes calls back from threads of its own, so the tracker is kept here and not looked up.
    """

    def __init__(self, agent: Any, tracker: Tracker, *, stream: bool) -> None:
        self._agent = agent
        self._tracker = tracker
        self._tools: dict[object, Call] = {}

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

        self._subagents = _Subagents(lambda subagent: _Listener(subagent, tracker, stream=False))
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
        tools, self._tools = self._tools, {}
        for call in list(tools.values()):
            call.end()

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
        if earlier := self._tools.get(call_id):
            earlier.end(CallFailed())
        self._tools[call_id] = hermes_tools.begin(self._tracker, self._agent, name)
        if theirs is not None:
            theirs(call_id, name, *args)

    def _on_tool_complete(self, theirs: Any, call_id: str, *args: Any) -> None:
        if call := self._tools.pop(call_id, None):
            call.end()
            if len(args) >= 3 and self._tracker.counts_repeats:
                _name, arguments, result = args[:3]
                call.span.tool_result(arguments, hermes_tools.without_counters(result))
        if theirs is not None:
            theirs(call_id, *args)

    def _on_question(self, theirs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._tracker.waiting("an answer to a question"):
            return theirs(*args, **kwargs)

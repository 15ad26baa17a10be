"""The callback handler that reports LangChain's model calls and tools, and LangGraph's nodes.

`stallwatch.instrument()` loads this in the middle of LangChain's own import, so it can import
only the part of LangChain that the callback managers need themselves.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from uuid import UUID

from langchain_core.callbacks.base import BaseCallbackHandler

from stallwatch._core.steps import Stalled
from stallwatch._tracking.tracker import Tracker, counts_repeats, current
from stallwatch.integrations._shared import OpenSpans, in_run, report_delta

# These name a piece of a reply, and come with every delta, however empty it is.
_LABELS = frozenset({"role", "type", "index", "id", "call_id", "format", "phase", "status"})
_WRITTEN = frozenset({"text", "thinking", "reasoning", "reasoning_content", "summary", "args"})


class _Handler(BaseCallbackHandler):
    """Keeps no state, so one serves every run. It may be told the same thing twice.

    It must never have `tap_output_iter`, which makes LangChain stream every model call.
    """

    run_inline = True  # not in the loop's executor, which hung tools may have filled

    @property
    def raise_error(self) -> bool:  # type: ignore[override]
        """LangChain asks while it handles a callback's error. Only a cut may reach the agent."""
        return isinstance(sys.exception(), Stalled)

    def on_llm_start(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        if tracker := in_run():
            spans = OpenSpans.of(tracker)
            if run_id not in spans:
                spans.open(run_id, spans.model_call())

    on_chat_model_start = on_llm_start

    def on_llm_new_token(
        self, token: object, *, chunk: Any = None, run_id: UUID, **kwargs: Any
    ) -> None:
        if tracker := in_run():
            message = getattr(chunk, "message", None)
            calls = getattr(message, "tool_call_chunks", None)
            extras = getattr(message, "additional_kwargs", None)  # where reasoning often is
            count = (getattr(message, "usage_metadata", None) or {}).get("output_tokens")
            rose = count and OpenSpans.of(tracker).count_tokens(run_id, count)
            report_delta(tracker, rose or _has_content([token, calls, extras]))
            if counts_repeats(tracker):
                for which, text in _written([token, calls, extras]):
                    OpenSpans.of(tracker).judge(run_id, which, text)

    def on_stream_event(self, event: Any, **kwargs: Any) -> None:
        report_delta(current(), _has_content([event.get("delta"), event.get("content")]))
        if counts_repeats(tracker := current()):
            for which, text in _written(event.get("delta")):
                OpenSpans.of(tracker).judge(kwargs.get("run_id"), which, text)

    def on_tool_start(self, serialized: Any, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        if tracker := in_run():
            spans = OpenSpans.of(tracker)
            if run_id not in spans:
                name = (serialized or {}).get("name") or kwargs.get("name") or "tool"
                spans.open_tool(run_id, name)
                spans.begin_step(run_id, name, kwargs.get("inputs") or args)

    on_retriever_start = on_tool_start

    def on_llm_end(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        OpenSpans.close_current(run_id)

    on_retriever_end = on_llm_end

    def on_tool_end(self, output: object = None, *, run_id: UUID, **kwargs: Any) -> None:
        is_message = hasattr(output, "tool_call_id")
        OpenSpans.end_step(run_id, getattr(output, "content", output) if is_message else output)
        self.on_llm_end(run_id=run_id)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        OpenSpans.close_current(run_id, error if _is_failure(error) else None)

    on_retriever_error = on_llm_error

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if _is_failure(error):
            OpenSpans.end_step(run_id, error)
        self.on_llm_error(error, run_id=run_id)

    def on_chain_start(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        name = kwargs.get("name")
        tracker = in_run()
        if tracker and _is_node(name, kwargs.get("tags") or (), kwargs.get("metadata") or {}):
            tracker.checkpoint()
            tracker.keepalive(f"running the node {name}")
            spans = OpenSpans.of(tracker)
            if run_id not in spans:
                spans.open(run_id, _Node(tracker, name))

    on_chain_end = on_llm_end
    on_chain_error = on_llm_error

    def on_custom_event(self, name: str, *args: Any, **kwargs: Any) -> None:
        current().touch(f"sent the event {name}")


def _has_content(value: object) -> bool:
    if isinstance(value, dict):
        return any(_has_content(item) for key, item in value.items() if key not in _LABELS)
    if isinstance(value, list):
        return any(map(_has_content, value))
    return bool(value) and value is not True  # A number may count tokens that are hidden.


def _written(value: object, path: str = "") -> Iterator[tuple[str, str]]:
    """The texts in a delta that the model wrote, each after the place where it was found."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list):
        for place, item in enumerate(value):
            yield from _written(item, f"{path}.{place}")
    elif isinstance(value, dict) and "result" not in str(value.get("type")):
        for key in _WRITTEN & value.keys():
            yield from _written(value[key], f"{path}.{key}")


class _Node:
    """A node is no span of the run's: only how it ends is reported."""

    def __init__(self, tracker: Tracker, name: object) -> None:
        self._tracker = tracker
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._tracker.touch(f"the node {self._name} finished")
        else:
            self._tracker.keepalive(f"the node {self._name} failed")


def _is_node(name: object, tags: Sequence[str], metadata: Mapping[str, Any]) -> bool:
    """Whether a chain is a graph's node, or a `@task`.

    The chains inside a node, and the hidden node that takes a graph's input, finish anew in every
    attempt of a retry loop that gets nowhere.
    """
    if "langsmith:hidden" in tags:
        return False
    if any(tag.startswith("graph:step:") for tag in tags):
        return True
    path = metadata.get("langgraph_path") or (None,)  # A task's ends in True.
    return path[-1] is True and name == metadata.get("langgraph_node")


def _is_failure(error: BaseException) -> bool:
    """A reader that has had enough of a stream is none. Nor is what LangGraph raises to steer:
    an interrupt that asks for approval, a command to the parent graph, or a drain.
    """
    steering = getattr(sys.modules.get("langgraph.errors"), "GraphBubbleUp", ())
    return not isinstance(error, (GeneratorExit, steering))


HANDLER = _Handler()

"""LangChain: a callback handler reports model calls, tools and LangGraph's nodes.

`instrument()` loads this in the middle of LangChain's own import, so at the top it can import only
the part of LangChain that the callback managers need themselves.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar, cast
from uuid import UUID
from weakref import WeakKeyDictionary, WeakValueDictionary

from langchain_core.callbacks.base import BaseCallbackHandler, BaseCallbackManager, Callbacks

from stallwatch._core.errors import Stalled
from stallwatch._hooks import langchain_questions, langchain_tools
from stallwatch._hooks.frameworks import Call, end_call, find, report_delta
from stallwatch._hooks.langgraph import hear_graph, runtime_config
from stallwatch._patching import Patches, contain_faults, in_run, working_for_run
from stallwatch._tracking.tracker import Tracker, current

if TYPE_CHECKING:
    from langchain_core.runnables import Runnable, RunnableConfig

_Runnable = TypeVar("_Runnable", bound="Runnable[Any, Any]")

# These name a piece of a reply, and come with every delta, however empty it is.
_LABELS = frozenset({"role", "type", "index", "id", "call_id", "format", "phase", "status"})
_WRITTEN = frozenset({"text", "thinking", "reasoning", "reasoning_content", "summary", "args"})

# The name of each node that is under way, and the id of the saved thread that its graph is on.
_nodes: WeakKeyDictionary[Tracker, dict[UUID, tuple[object, str]]] = WeakKeyDictionary()
_last_on_thread: WeakValueDictionary[str, Tracker] = WeakValueDictionary()


def install(module: ModuleType, patches: Patches) -> None:
    wrap = partial(patches.wrap, only_in_run=True)
    match module.__name__.rpartition(".")[2]:
        case "manager":
            patches.wrap(module.CallbackManager, "configure", _configure)
            patches.wrap(module.AsyncCallbackManager, "configure", _configure)
        case "chat_models":
            wrap(module.BaseChatModel, "_convert_input", langchain_tools.convert_input)
        case "chat_agent_executor":
            wrap(module, "_validate_chat_history", langchain_tools.validate_history)
        case "base":
            wrap(module.BaseTool, "run", langchain_tools.run_tool)
            wrap(module.BaseTool, "arun", langchain_tools.arun_tool)
        case "simple":
            wrap(module.Tool, "ainvoke", langchain_tools.await_tool)
        case "structured":
            wrap(module.StructuredTool, "ainvoke", langchain_tools.await_tool)


def _configure(configure: Any, _: object, args: Any, kwargs: Any) -> Any:
    manager = configure(*args, **kwargs)  # Always a new one, so no manager of the user's changes.
    if working_for_run():
        with contain_faults("langchain"):
            manager.add_handler(_HANDLER)  # It adds no handler that it already has.
    return manager


def instrument(runnable: _Runnable) -> _Runnable:
    """A copy of `runnable` that reports to the current run: `agent = instrument(agent)`.

    It takes a compiled graph, an agent, a chain, a model or a tool, and covers all that runs
    inside it. Your own callbacks are called as before. Deltas are seen when the model streams.
    """
    from langchain_core.language_models import BaseLanguageModel
    from langchain_core.runnables import Runnable, RunnableBinding
    from langchain_core.tools import BaseTool

    if isinstance(runnable, BaseLanguageModel | BaseTool):
        # Bound with `with_config`, the handler would be lost by `bind_tools` and its like.
        copy = runnable.model_copy(update={"callbacks": _with_handler(runnable.callbacks)})
        return cast(_Runnable, copy)
    if not isinstance(runnable, Runnable):
        raise TypeError(
            "instrument() takes a Runnable, such as a compiled graph, "
            f"not {type(runnable).__name__}"
        )
    bound = runnable.with_config()
    if not isinstance(bound, RunnableBinding):  # a graph, which stays one and adds callbacks
        graph = bound.with_config(callbacks=[_HANDLER])
        if _uses_langgraph():
            hear_graph(graph)
        return cast(_Runnable, graph)
    # A binding's callbacks are replaced by the next `with_config`. Its factories are kept.
    factories = [*bound.config_factories, _added_config]
    return cast(_Runnable, bound.model_copy(update={"config_factories": factories}))


def _uses_langgraph() -> bool:
    return "langgraph.pregel" in sys.modules


def _added_config(config: "RunnableConfig") -> "RunnableConfig":
    if not _uses_langgraph():
        return {"callbacks": [_HANDLER]}
    return {"callbacks": [_HANDLER], "configurable": runtime_config(config)}


def _with_handler(callbacks: Callbacks) -> Callbacks:
    if isinstance(callbacks, BaseCallbackManager):
        manager = callbacks.copy()
        manager.add_handler(_HANDLER)
        return manager
    return [*(handler for handler in callbacks or () if handler is not _HANDLER), _HANDLER]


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
        if (tracker := in_run()) and not find(run_id):
            Call.of_model(tracker).keep(tracker, run_id)

    on_chat_model_start = on_llm_start

    def on_llm_new_token(
        self, token: object, *, chunk: Any = None, run_id: UUID, **kwargs: Any
    ) -> None:
        message, call = getattr(chunk, "message", None), find(run_id)
        tools = getattr(message, "tool_call_chunks", None)
        extras = getattr(message, "additional_kwargs", None)  # where reasoning often is
        count = (getattr(message, "usage_metadata", None) or {}).get("output_tokens") or 0
        has_risen = call is not None and count > call.tokens
        if call is not None and has_risen:
            call.tokens = count
        report_delta(current(), has_risen or _has_content([token, tools, extras]))
        _judge_text(call, [token, tools, extras])

    def on_stream_event(self, event: Any, **kwargs: Any) -> None:
        report_delta(current(), _has_content([event.get("delta"), event.get("content")]))
        _judge_text(find(kwargs.get("run_id")), event.get("delta"))

    def on_tool_start(self, serialized: Any, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        if (tracker := in_run()) and not find(run_id):
            name = (serialized or {}).get("name") or kwargs.get("name") or "tool"
            call = langchain_tools.claim_call() or Call.of_tool(tracker, name)
            call.arguments = kwargs.get("inputs") or args
            call.keep(tracker, run_id).end_with_task()

    on_retriever_start = on_tool_start

    def on_llm_end(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        end_call(run_id)

    on_retriever_end = on_llm_end

    def on_tool_end(self, output: object = None, *, run_id: UUID, **kwargs: Any) -> None:
        if call := find(run_id):
            is_message = hasattr(output, "tool_call_id")
            result = getattr(output, "content", output) if is_message else output
            call.span.tool_result(call.arguments, result)
            call.end()

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        end_call(run_id, error if _is_failure(error) else None)

    on_retriever_error = on_llm_error

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if _is_failure(error) and (call := find(run_id)):
            call.span.tool_result(call.arguments, error)
        self.on_llm_error(error, run_id=run_id)

    def on_chain_start(
        self, serialized: object, inputs: object, *, run_id: UUID, **kwargs: Any
    ) -> None:
        """A node is no span of the run's: only how it begins and ends is reported."""
        name, metadata, tracker = kwargs.get("name"), kwargs.get("metadata") or {}, in_run()
        if tracker and _is_node(name, kwargs.get("tags") or (), metadata):
            tracker.checkpoint()
            tracker.keepalive(f"running the node {name}")
            thread = str(metadata.get("thread_id", id(tracker)))
            _nodes.setdefault(tracker, {})[run_id] = (name, thread)
            _last_on_thread[thread] = tracker
            langchain_questions.note_state(inputs)

    def on_chain_end(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        if node := _nodes.get(tracker := current(), {}).pop(run_id, None):
            name, thread = node
            if _last_on_thread.get(thread) is not tracker and tracker.interrupted:
                # This graph was left behind. Its next checkpoint would hide the turns since.
                tracker.checkpoint()
            tracker.touch(f"the node {name} finished")

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if not _is_failure(error):
            self.on_chain_end(run_id=run_id)
        elif node := _nodes.get(current(), {}).pop(run_id, None):
            current().keepalive(f"the node {node[0]} failed")
        elif kwargs.get("parent_run_id") is None:
            langchain_questions.graph_failed()

    def on_custom_event(self, name: str, *args: Any, **kwargs: Any) -> None:
        current().touch(f"sent the event {name}")


def _judge_text(call: Call | None, delta: object) -> None:
    """Raise `Stalled` if a reply repeats itself, and no request is there to be cut for that."""
    if call is not None and current().counts_repeats:
        for part, text in _written(delta):
            call.span.wrote(part, text)
        call.span.check()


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


_HANDLER = _Handler()

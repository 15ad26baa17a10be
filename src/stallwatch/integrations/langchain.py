"""Activity from LangChain and LangGraph: model calls, their deltas, tools and retrievers."""

from typing import Any, TypeVar, cast
from uuid import UUID

from stallwatch._tracking.tracker import current
from stallwatch.integrations._shared import OpenSpans, in_run, needs_extra, report_delta

with needs_extra("langchain", "langchain-core"):
    from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager, Callbacks
    from langchain_core.language_models import BaseLanguageModel
    from langchain_core.runnables import Runnable, RunnableBinding
    from langchain_core.tools import BaseTool

__all__ = ["instrument"]

_Runnable = TypeVar("_Runnable", bound=Runnable[Any, Any])


def instrument(runnable: _Runnable) -> _Runnable:
    """A copy of `runnable` that reports to the current run: `agent = instrument(agent)`.

    It takes a compiled graph, an agent, a chain, a model or a tool, and covers all that runs
    inside it. Your own callbacks are called as before. Deltas are seen when the model streams.
    """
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
    if not isinstance(bound, RunnableBinding):  # a graph, which keeps its type and adds callbacks
        return cast(_Runnable, bound.with_config(callbacks=[_HANDLER]))
    # A binding's callbacks are replaced by the next `with_config`. Its factories are kept.
    factories = [*bound.config_factories, lambda config: {"callbacks": [_HANDLER]}]
    return cast(_Runnable, bound.model_copy(update={"config_factories": factories}))


def _with_handler(callbacks: Callbacks) -> Callbacks:
    if isinstance(callbacks, BaseCallbackManager):
        manager = callbacks.copy()
        manager.add_handler(_HANDLER)
        return manager
    return [*(handler for handler in callbacks or () if handler is not _HANDLER), _HANDLER]


class _Handler(BaseCallbackHandler):
    """Keeps no state, so one serves every run. It may be told the same thing twice."""

    run_inline = True  # not in the loop's executor, which hung tools may have filled

    def on_llm_start(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        if tracker := in_run():
            spans = OpenSpans.of(tracker)
            if run_id not in spans:
                spans.open(run_id, spans.model_call())

    on_chat_model_start = on_llm_start

    def on_llm_new_token(self, token: object, *, chunk: Any = None, **kwargs: Any) -> None:
        message = getattr(chunk, "message", None)
        calls = getattr(message, "tool_call_chunks", ())
        extras = getattr(message, "additional_kwargs", {})  # where reasoning often is
        calling = any(call.get("name") or call.get("args") for call in calls)
        report_delta(current(), token or calling or any(extras.values()))

    def on_stream_event(self, event: Any, **kwargs: Any) -> None:
        delta = event.get("delta") or {}
        report_delta(current(), any(value for key, value in delta.items() if key != "type"))

    def on_tool_start(self, serialized: Any, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        if tracker := in_run():
            spans = OpenSpans.of(tracker)
            if run_id not in spans:
                name = (serialized or {}).get("name") or kwargs.get("name") or "tool"
                spans.open_in_task(run_id, tracker.tool(name))  # cancelling may call no hook

    on_retriever_start = on_tool_start

    def on_llm_end(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        OpenSpans.close_current(run_id)

    on_tool_end = on_retriever_end = on_llm_end

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        # GeneratorExit is a reader that has had enough of a stream.
        OpenSpans.close_current(run_id, None if isinstance(error, GeneratorExit) else error)

    on_tool_error = on_retriever_error = on_llm_error


_HANDLER = _Handler()

"""Activity from LangChain and LangGraph: model calls, deltas, tools, retrievers and nodes."""

import sys
from typing import Any, TypeVar, cast

from stallwatch.integrations._shared import needs_extra

with needs_extra("langchain", "langchain-core"):
    from langchain_core.callbacks import BaseCallbackManager, Callbacks
    from langchain_core.language_models import BaseLanguageModel
    from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig
    from langchain_core.tools import BaseTool

    from stallwatch.integrations._langchain_handler import HANDLER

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
    if not isinstance(bound, RunnableBinding):  # a graph, which stays one and adds callbacks
        graph = bound.with_config(callbacks=[HANDLER])
        if _uses_langgraph():
            from stallwatch.integrations._langgraph_config import hear_graph

            hear_graph(graph)
        return cast(_Runnable, graph)
    # A binding's callbacks are replaced by the next `with_config`. Its factories are kept.
    factories = [*bound.config_factories, _added_config]
    return cast(_Runnable, bound.model_copy(update={"config_factories": factories}))


def _uses_langgraph() -> bool:
    return "langgraph.pregel" in sys.modules


def _added_config(config: RunnableConfig) -> RunnableConfig:
    if not _uses_langgraph():
        return {"callbacks": [HANDLER]}
    from stallwatch.integrations._langgraph_config import runtime_config

    return {"callbacks": [HANDLER], "configurable": runtime_config(config)}


def _with_handler(callbacks: Callbacks) -> Callbacks:
    if isinstance(callbacks, BaseCallbackManager):
        manager = callbacks.copy()
        manager.add_handler(HANDLER)
        return manager
    return [*(handler for handler in callbacks or () if handler is not HANDLER), HANDLER]

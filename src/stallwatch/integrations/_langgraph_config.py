"""Giving the nodes of one graph a `Runtime` that reports, with no change to LangGraph itself.

LangGraph derives each node's runtime from the one in the config, by `merge` and then `override`.
"""

import dataclasses
import functools
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph._internal._config import ensure_config
from langgraph._internal._constants import CONFIG_KEY_RUNTIME
from langgraph.pregel import Pregel
from langgraph.runtime import Runtime

from stallwatch.integrations._langgraph_runtime import reporting
from stallwatch.integrations._shared import in_run


class _HeardRuntime(Runtime[Any]):
    """Whatever is derived from this is one too, so it reaches every node of every subgraph."""

    __slots__ = ()

    @classmethod
    def like(cls, runtime: object) -> "_HeardRuntime":
        # A server may have put an object in the config that has only some of the fields.
        names = [field.name for field in dataclasses.fields(cls) if hasattr(runtime, field.name)]
        return cls(**{name: getattr(runtime, name) for name in names})

    def merge(self, other: Runtime[Any]) -> Runtime[Any]:
        return self.like(super().merge(other))

    def override(self, **overrides: Any) -> Runtime[Any]:
        runtime: Runtime[Any] = reporting(super().override(**overrides))
        return runtime


def runtime_config(*configs: RunnableConfig | None) -> dict[str, Any]:
    """What to add to `configurable`, so that graphs which run under these configs are heard."""
    if in_run() is None:
        return {}
    inherited = ensure_config(*configs)["configurable"].get(CONFIG_KEY_RUNTIME)
    return {CONFIG_KEY_RUNTIME: _HeardRuntime.like(inherited)}


def hear_graph(graph: object) -> None:
    """Make our own copy of a graph pass that config to each of its runs.

    It cannot be bound once: it would hide the runtime of an outer graph that calls this one.
    """
    if isinstance(graph, Pregel) and not isinstance(graph, _HeardGraph):
        graph.__class__ = _heard_type(type(graph))


class _HeardGraph(Pregel[Any, Any, Any, Any]):
    """Every other way to run a graph goes through these two."""

    def stream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return super().stream(input, self._heard(config), **kwargs)

    def astream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return super().astream(input, self._heard(config), **kwargs)

    def _heard(self, config: RunnableConfig | None) -> RunnableConfig | None:
        if not (added := runtime_config(self.config, config)):
            return config
        config = config or {}
        return {**config, "configurable": {**(config.get("configurable") or {}), **added}}


@functools.cache
def _heard_type(graph_type: type) -> type:
    return type(graph_type.__name__, (_HeardGraph, graph_type), {})

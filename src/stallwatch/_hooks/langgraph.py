"""LangGraph: a node's stream writes and heartbeats, of which no callback handler is told.

Both are functions on the node's `Runtime`, which LangGraph derives from the one in the config, by
`merge` and then `override`. The hook of LangChain hears the nodes themselves.

`instrument()` loads this in the middle of LangGraph's own import, so the classes that build on
LangGraph's are made only when they are first needed.
"""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stallwatch._patching import Patches, contain_faults, in_run, working_for_run
from stallwatch._tracking.tracker import Tracker

_DESCRIPTIONS = {"stream_writer": "a node wrote to the stream", "heartbeat": "a node's heartbeat"}


def install(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module.Runtime, "override", _override)


def _override(override: Any, _: object, args: Any, kwargs: Any) -> Any:
    runtime = override(*args, **kwargs)
    if working_for_run():
        with contain_faults("langgraph"):
            runtime = _reporting(runtime)
    return runtime


class _Reporting:
    """A writer or a heartbeat. It keeps its tracker, since a node may hand it to any thread."""

    def __init__(self, function: Callable[..., Any], tracker: Tracker, description: str) -> None:
        self._function = function
        self._description = description
        self.tracker = tracker

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and (args[0] is None or (isinstance(args[0], str) and not args[0])):
            self.tracker.keepalive(self._description)
        else:
            self.tracker.touch(self._description)
        return self._function(*args, **kwargs)


def _reporting(runtime: Any) -> Any:
    """`runtime`, with a writer and a heartbeat that report to the current run, if there is one."""
    if (tracker := in_run()) is None:
        return runtime
    changes: dict[str, Any] = {}
    for name, description in _DESCRIPTIONS.items():
        function = getattr(runtime, name, None)
        reports = isinstance(function, _Reporting) and function.tracker is tracker
        if function is not None and not reports:
            changes[name] = _Reporting(function, tracker, description)
    return dataclasses.replace(runtime, **changes) if changes else runtime


# For one graph, with no change to LangGraph itself.


def runtime_config(*configs: Any) -> dict[str, Any]:
    """What to add to `configurable`, so that graphs which run under these configs are heard."""
    from langgraph._internal._config import ensure_config
    from langgraph._internal._constants import CONFIG_KEY_RUNTIME

    if in_run() is None:
        return {}
    inherited = ensure_config(*configs)["configurable"].get(CONFIG_KEY_RUNTIME)
    return {CONFIG_KEY_RUNTIME: _heard_runtime(inherited)}


def hear_graph(graph: object) -> None:
    """Make our own copy of a graph pass that config to each of its runs.

    It cannot be bound once: it would hide the runtime of an outer graph that calls this one.
    """
    from langgraph.pregel import Pregel

    if isinstance(graph, Pregel) and not hasattr(graph, "_is_heard"):
        graph.__class__ = _heard_graph_type(type(graph))


@functools.cache
def _heard_graph_type(graph_type: Any) -> type:
    """Every other way to run a graph goes through these two."""

    def stream(self: Any, input: Any, config: Any = None, **kwargs: Any) -> Any:
        return graph_type.stream(self, input, _heard_config(self, config), **kwargs)

    def astream(self: Any, input: Any, config: Any = None, **kwargs: Any) -> Any:
        return graph_type.astream(self, input, _heard_config(self, config), **kwargs)

    members = {"stream": stream, "astream": astream, "_is_heard": True}
    return type(graph_type.__name__, (graph_type,), members)


@functools.cache
def _heard_runtime_type() -> type:
    from langgraph.runtime import Runtime

    class HeardRuntime(Runtime[Any]):
        """Whatever is derived from this is one too, so it reaches every node of every subgraph."""

        __slots__ = ()

        def merge(self, other: Any) -> Any:
            return _heard_runtime(super().merge(other))

        def override(self, **overrides: Any) -> Any:
            return _reporting(super().override(**overrides))

    return HeardRuntime


def _heard_runtime(like: object) -> Any:
    # A server may have put an object in the config that has only some of the fields.
    names = [field.name for field in dataclasses.fields(_heard_runtime_type())]
    return _heard_runtime_type()(
        **{name: getattr(like, name) for name in names if hasattr(like, name)}
    )


def _heard_config(graph: Any, config: Any) -> Any:
    if not (added := runtime_config(graph.config, config)):
        return config
    config = config or {}
    return {**config, "configurable": {**(config.get("configurable") or {}), **added}}

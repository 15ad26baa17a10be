"""LangGraph: a node's stream writes and heartbeats. The LangChain layer hears the nodes."""

from types import ModuleType
from typing import Any

from stallwatch._instrument.patches import Patches
from stallwatch._system.hook_faults import contain_faults
from stallwatch.integrations._langgraph_runtime import reporting
from stallwatch.integrations._shared import working_for_run


def install(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module.Runtime, "override", _override)


def _override(override: Any, _: object, args: Any, kwargs: Any) -> Any:
    runtime = override(*args, **kwargs)
    if working_for_run():
        with contain_faults("langgraph"):
            runtime = reporting(runtime)
    return runtime

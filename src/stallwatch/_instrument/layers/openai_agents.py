"""The OpenAI Agents SDK: in a run, the integration's hooks go around the caller's own."""

import sys
from types import ModuleType
from typing import Any

from stallwatch._instrument.patches import Patches
from stallwatch._system.hook_faults import contain_faults
from stallwatch.integrations._shared import ToolBlock, cuts_tools, working_for_run
from stallwatch.integrations.openai_agents import instrument


def install(module: ModuleType, patches: Patches) -> None:
    # Every way to run an agent, as a tool too, gets its hooks from this one function.
    patches.wrap(module, "validate_run_hooks", _validate)
    invoker = getattr(sys.modules.get("agents.tool"), "_FailureHandlingFunctionToolInvoker", None)
    if invoker is not None:  # It calls every function tool.
        patches.wrap(invoker, "__call__", _invoke)


def _invoke(invoke: Any, _: object, args: Any, kwargs: Any) -> Any:
    async def cuttable() -> Any:
        with ToolBlock(getattr(args[0], "tool_name", "")) as block:
            return await invoke(*args, **kwargs)
        return block.error

    return cuttable() if args and cuts_tools() else invoke(*args, **kwargs)


def _validate(validate: Any, _: object, args: Any, kwargs: Any) -> Any:
    hooks = validate(*args, **kwargs)
    if working_for_run():
        with contain_faults("openai_agents"):
            hooks = instrument(hooks)
    return hooks

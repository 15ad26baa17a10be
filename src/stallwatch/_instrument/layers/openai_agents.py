"""The OpenAI Agents SDK: in a run, the integration's hooks go around the caller's own."""

import asyncio
import sys
from types import ModuleType
from typing import Any

from stallwatch._core.errors import Interrupted
from stallwatch._instrument.patches import Patches
from stallwatch._system.hook_faults import contain_faults
from stallwatch._tracking.tracker import current, log_of
from stallwatch.integrations._shared import CallFailed, OpenSpans, ToolBlock, working_for_run
from stallwatch.integrations.openai_agents import instrument


def install(module: ModuleType, patches: Patches) -> None:
    # Every way to run an agent, as a tool too, gets its hooks from this one function.
    patches.wrap(module, "validate_run_hooks", _validate)
    invoker = getattr(sys.modules.get("agents.tool"), "_FailureHandlingFunctionToolInvoker", None)
    if invoker is not None:  # It calls every function tool.
        patches.wrap(invoker, "__call__", _invoke, only_in_run=True)


async def _invoke(invoke: Any, invoker: object, args: Any, kwargs: Any) -> Any:
    if not args:
        return await invoke(*args, **kwargs)
    try:
        with ToolBlock(getattr(args[0], "tool_name", "")) as block:
            result = await invoke(*args, **kwargs)
    except Interrupted as error:
        # On the supervisor's loop the agent is being cancelled. A tool's thread can be quicker,
        # and the SDK would report that to the loop as a fatal error.
        if (sink := log_of(current()).sink) and sink.on_loop() and current().interrupted:
            raise asyncio.CancelledError from error
        raise
    if not block.error:
        return result
    # The tool was cut. Its end hook will see only a result, so its span is closed here.
    key = (id(args[0]), id(getattr(invoker, "_function_tool", None)))
    OpenSpans.close_current(key, CallFailed())
    return block.error


def _validate(validate: Any, _: object, args: Any, kwargs: Any) -> Any:
    hooks = validate(*args, **kwargs)
    if working_for_run():
        with contain_faults("openai_agents"):
            hooks = instrument(hooks)
    return hooks

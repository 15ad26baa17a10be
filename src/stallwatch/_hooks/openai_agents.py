"""The OpenAI Agents SDK: hooks of ours, around the caller's own, report model calls and tools."""

import asyncio
from types import ModuleType
from typing import Any

from agents.lifecycle import RunHooks, RunHooksBase
from agents.tool import FunctionTool, _FailureHandlingFunctionToolInvoker

from stallwatch._core.errors import Interrupted
from stallwatch._formats.fingerprints import UNKNOWN
from stallwatch._formats.model.history import parsed
from stallwatch._hooks.frameworks import Call, end_call, find
from stallwatch._hooks.notes import notes_among, take_notes
from stallwatch._patching import Patches, contain_faults, in_run, working_for_run
from stallwatch._tracking.tracker import current


def install(module: ModuleType, patches: Patches) -> None:
    # Every way to run an agent, as a tool too, gets its hooks from this one function.
    patches.wrap(module, "validate_run_hooks", _validate)
    # This calls every function tool.
    patches.wrap(_FailureHandlingFunctionToolInvoker, "__call__", _invoke, only_in_run=True)


async def _invoke(invoke: Any, invoker: object, args: Any, kwargs: Any) -> Any:
    """A tool that is cut answers with an error."""
    call = find((id(args[0]), id(getattr(invoker, "_function_tool", None)))) if args else None
    if call is None:
        return await invoke(*args, **kwargs)
    tracker = current()
    try:
        with call:
            result = await invoke(*args, **kwargs)
    except Interrupted as error:
        # The agent is being cancelled. A tool's thread can be quicker, and the SDK would report
        # that to the loop as a fatal error.
        if tracker.interrupted:
            raise asyncio.CancelledError from error
        raise
    return call.error or result


def _validate(validate: Any, _: object, args: Any, kwargs: Any) -> Any:
    hooks = validate(*args, **kwargs)
    if working_for_run():
        with contain_faults("openai_agents"):
            hooks = instrument(hooks)
    return hooks


def instrument(hooks: RunHooks[Any] | None = None) -> RunHooks[Any]:
    """Hooks that report to the current run: `Runner.run(agent, text, hooks=instrument())`.

    Your own `hooks`, if given, are called as before. The SDK has no hook for deltas: they
    come from `stallwatch.instrument()`, or a client given to `stallwatch.integrations.http`.
    """
    if hooks is None:
        hooks = RunHooksBase()
    if not isinstance(hooks, RunHooksBase):
        raise TypeError(
            f"instrument() takes RunHooks or nothing, not {type(hooks).__name__}: "
            "write Runner.run(agent, text, hooks=instrument())"
        )
    return hooks if isinstance(hooks, _Hooks) else _Hooks(hooks)


class _Hooks(RunHooksBase[Any, Any]):
    """The SDK skips the end hook of a call that fails or is cancelled, so a span also ends with
    the task that made the call. These are plain methods that return an awaitable, because the
    SDK calls a hook in that task, and awaits it in another.
    """

    def __init__(self, theirs: RunHooks[Any]) -> None:
        self._theirs = theirs
        for name in dir(RunHooksBase):
            if name.startswith("on_") and name not in vars(_Hooks):
                setattr(self, name, getattr(theirs, name))

    def on_llm_start(self, context: Any, agent: Any, system_prompt: Any, input_items: Any) -> Any:
        if tracker := in_run():
            Call.of_model(tracker).keep(tracker, asyncio.current_task()).end_with_task()
            with contain_faults("openai_agents"):
                _add_notes(input_items)
        return self._theirs.on_llm_start(context, agent, system_prompt, input_items)

    def on_llm_end(self, *args: Any, **kwargs: Any) -> Any:
        end_call(asyncio.current_task())
        return self._theirs.on_llm_end(*args, **kwargs)

    def on_tool_start(self, context: Any, agent: Any, tool: Any) -> Any:
        if tracker := in_run():
            call = Call.of_tool(tracker, tool.name).keep(tracker, (id(context), id(tool)))
            # The end hook is also skipped when an agent that is used as a tool asks for approval.
            call.end_with_task(is_own_task=isinstance(tool, FunctionTool))
        return self._theirs.on_tool_start(context, agent, tool)

    def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> Any:
        if call := find((id(context), id(tool))):
            call.end()
            if current().counts_repeats:
                # The hooks of a computer or a shell are not told the arguments, so none repeats.
                call.span.tool_result(parsed(getattr(context, "tool_arguments", UNKNOWN)), result)
            if not getattr(tool, "output_json_schema", None):  # Text would not fit its schema.
                take_notes(getattr(context, "tool_call_id", None))
        return self._theirs.on_tool_end(context, agent, tool, result)


def _add_notes(items: list[Any]) -> None:
    """The list is made for this one request, but its items are the history's."""
    ids = (
        item["call_id"] if item.get("type") == "function_call_output" else None for item in items
    )
    for place, note in notes_among(ids):
        output = items[place]["output"]
        added = note if isinstance(output, str) else [{"type": "input_text", "text": note}]
        items[place] = {**items[place], "output": output + added}

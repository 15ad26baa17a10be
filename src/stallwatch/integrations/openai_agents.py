"""Activity from the OpenAI Agents SDK: its model calls and its tools."""

import asyncio
from typing import Any

from stallwatch._core.fingerprints import UNKNOWN
from stallwatch._formats.model.history import parsed
from stallwatch._tracking.repeats import Source
from stallwatch._tracking.tracker import counts_repeats, current, report_step
from stallwatch.integrations._shared import OpenSpans, in_run, needs_extra

with needs_extra("openai-agents", "openai-agents"):
    from agents.lifecycle import RunHooks, RunHooksBase
    from agents.tool import FunctionTool

__all__ = ["instrument"]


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

    def on_llm_start(self, *args: Any, **kwargs: Any) -> Any:
        if tracker := in_run():
            spans = OpenSpans.of(tracker)
            spans.open_in_task(asyncio.current_task(), spans.model_call())
        return self._theirs.on_llm_start(*args, **kwargs)

    def on_llm_end(self, *args: Any, **kwargs: Any) -> Any:
        OpenSpans.close_current(asyncio.current_task())
        return self._theirs.on_llm_end(*args, **kwargs)

    def on_tool_start(self, context: Any, agent: Any, tool: Any) -> Any:
        if tracker := in_run():
            # The end hook is also skipped when an agent that is used as a tool asks for approval.
            key, own_task = (id(context), id(tool)), isinstance(tool, FunctionTool)
            OpenSpans.of(tracker).open_tool(key, tool.name, own_task=own_task)
        return self._theirs.on_tool_start(context, agent, tool)

    def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> Any:
        OpenSpans.close_current((id(context), id(tool)))
        if counts_repeats(tracker := current()):
            # The hooks of a computer or a shell are not told the arguments, so none is a repeat.
            arguments = parsed(getattr(context, "tool_arguments", UNKNOWN))
            report_step(tracker, Source.FRAMEWORK, tool.name, arguments, result)
        return self._theirs.on_tool_end(context, agent, tool, result)

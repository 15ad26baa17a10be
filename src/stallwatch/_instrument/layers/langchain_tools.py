"""LangChain's tools: one that a model asked for is cut if it stalls, and answers with an error."""

from types import ModuleType
from typing import Any

from stallwatch._instrument.patches import Patches
from stallwatch.integrations._shared import ToolBlock, cuts_tools


def install(module: ModuleType, patches: Patches) -> None:
    def failure(block: ToolBlock, name: str, call_id: str) -> Any:
        return module.ToolMessage(block.error, name=name, tool_call_id=call_id, status="error")

    def run(wrapped: Any, tool: Any, args: Any, kwargs: Any) -> Any:
        if not (cuts_tools() and kwargs.get("tool_call_id")):
            return wrapped(*args, **kwargs)
        with ToolBlock(tool.name) as block:
            result = wrapped(*args, **kwargs)
        return failure(block, tool.name, kwargs["tool_call_id"]) if block.error else result

    def arun(wrapped: Any, tool: Any, args: Any, kwargs: Any) -> Any:
        async def cuttable() -> Any:
            with ToolBlock(tool.name) as block:
                result = await wrapped(*args, **kwargs)
            return failure(block, tool.name, kwargs["tool_call_id"]) if block.error else result

        is_cuttable = cuts_tools() and kwargs.get("tool_call_id")
        return cuttable() if is_cuttable else wrapped(*args, **kwargs)

    patches.wrap(module.BaseTool, "run", run)
    patches.wrap(module.BaseTool, "arun", arun)

"""Pydantic AI: in a run, each run of an agent gets the capability that turns no streaming on."""

import inspect
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from stallwatch._instrument.patches import Patches
from stallwatch.integrations._shared import working_for_run
from stallwatch.integrations.pydantic_ai import CAPABILITY_ID, Spans


def install(module: ModuleType, patches: Patches) -> None:
    if "capabilities" not in inspect.signature(module.Agent.iter).parameters:
        raise TypeError("Agent.iter() takes no capabilities")
    patches.wrap(module.Agent, "iter", _iter)  # Every way to run an agent goes through it.


def _iter(iterate: Any, _: object, args: Any, kwargs: Any) -> Any:
    if working_for_run():
        kwargs = {**kwargs, "capabilities": [*(kwargs.get("capabilities") or ()), _SpareSpans()]}
    return iterate(*args, **kwargs)


@dataclass
class _SpareSpans(Spans):
    """Stands back if the agent has the integration's capability.

    Under the same id it would replace that one, and the agent would stop streaming.
    """

    id: str | None = f"{CAPABILITY_ID}-spare"

    async def wrap_model_request(self, ctx: Any, **call: Any) -> Any:
        if CAPABILITY_ID in ctx.capabilities:
            return await call["handler"](call["request_context"])
        return await super().wrap_model_request(ctx, **call)

    async def wrap_tool_execute(self, ctx: Any, **call: Any) -> Any:
        if CAPABILITY_ID in ctx.capabilities:
            return await call["handler"](call["args"])
        return await super().wrap_tool_execute(ctx, **call)

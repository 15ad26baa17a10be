"""Activity from a Pydantic AI agent: its model requests, their deltas, and its tools."""

from dataclasses import dataclass
from typing import Any

from stallwatch._tracking.tracker import current
from stallwatch.integrations._shared import OpenSpans, in_run, needs_extra, report_delta

with needs_extra("pydantic-ai", "pydantic-ai"):
    from pydantic_ai import RunContext
    from pydantic_ai.capabilities import (
        AbstractCapability,
        WrapModelRequestHandler,
        WrapToolExecuteHandler,
    )
    from pydantic_ai.messages import (
        AgentStreamEvent,
        ModelResponse,
        PartDeltaEvent,
        PartStartEvent,
        ToolCallPart,
    )
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.tools import ToolDefinition

__all__ = ["instrument"]

_CONTENT_FIELDS = ("content", "content_delta", "tool_name", "tool_name_delta", "args_delta")


def instrument(*, stream: bool = True) -> AbstractCapability[Any]:
    """A capability that reports to the current run: `Agent(..., capabilities=[instrument()])`.

    Pydantic AI shows deltas only by streaming, so inside a run every model request is streamed.
    For a model that cannot stream, pass `stream=False` and do without deltas.
    """
    return _Stallwatch(stream=stream)


@dataclass
class _Stallwatch(AbstractCapability[Any]):
    """Has no hooks itself, since merely having one changes how an agent runs."""

    stream: bool = True
    id: str | None = "stallwatch"  # so that giving it twice counts nothing twice

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        if in_run() is None:
            return self
        return _SpansAndDeltas(id=self.id) if self.stream else _Spans(id=self.id)


@dataclass
class _Spans(AbstractCapability[Any]):
    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> ModelResponse:
        with OpenSpans.of(current()).model_call():
            return await handler(request_context)

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        with current().tool(call.tool_name):
            return await handler(args)


@dataclass
class _SpansAndDeltas(_Spans):
    async def on_event(self, ctx: RunContext[Any], *, event: AgentStreamEvent) -> None:
        if isinstance(event, PartDeltaEvent | PartStartEvent):
            part = event.delta if isinstance(event, PartDeltaEvent) else event.part
            report_delta(current(), any(getattr(part, field, None) for field in _CONTENT_FIELDS))

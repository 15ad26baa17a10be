"""Activity from a Pydantic AI agent: its model requests, their deltas, and its tools."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from stallwatch._formats.model.runaway import RunawayWatch
from stallwatch._tracking.repeats import Source
from stallwatch._tracking.tracker import counts_repeats, current, report_step
from stallwatch.integrations._shared import (
    OpenSpans,
    ToolBlock,
    in_run,
    judge_reply,
    needs_extra,
    report_delta,
)

with needs_extra("pydantic-ai", "pydantic-ai"):
    from pydantic_ai import RunContext
    from pydantic_ai.capabilities import (
        AbstractCapability,
        WrapModelRequestHandler,
        WrapToolExecuteHandler,
    )
    from pydantic_ai.exceptions import (
        ApprovalRequired,
        CallDeferred,
        SkipModelRequest,
        SkipToolExecution,
        ToolFailed,
    )
    from pydantic_ai.messages import (
        AgentStreamEvent,
        ModelResponse,
        PartDeltaEvent,
        PartStartEvent,
        ThinkingPartDelta,
        ToolCallPart,
    )
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.tools import ToolDefinition

__all__ = ["instrument"]

CAPABILITY_ID = "stallwatch"
_CONTENT_FIELDS = (
    *("content", "signature", "tool_name", "transcript", "audio"),
    *("content_delta", "signature_delta", "tool_name_delta", "args_delta"),
    *("transcript_delta", "audio_chunk"),
)
# Pydantic AI raises these to ask for approval, or to hand a result over by another way.
_NOT_FAILURES = (ApprovalRequired, CallDeferred, SkipModelRequest, SkipToolExecution)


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
    id: str | None = CAPABILITY_ID  # so that giving it twice counts nothing twice

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        if in_run() is None:
            return self
        return _SpansAndDeltas(id=self.id) if self.stream else Spans(id=self.id)


@dataclass
class Spans(AbstractCapability[Any]):
    """Reports model requests and tools, and leaves the requests as they are."""

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> ModelResponse:
        spans, key = OpenSpans.of(current()), object()
        spans.open(key, spans.model_call())
        with _closing(spans, key):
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
        spans, key = OpenSpans.of(current()), object()
        report = partial(report_step, spans.tracker, Source.FRAMEWORK, call.tool_name, args)
        try:
            with ToolBlock(call.tool_name) as block:
                spans.open_tool(key, call.tool_name)
                with _closing(spans, key):
                    result = await handler(args)
            if block.error:
                raise ToolFailed(block.error)
        except Exception as error:
            if not isinstance(error, _NOT_FAILURES):
                report(error)
            raise
        report(result)
        return result


@contextmanager
def _closing(spans: OpenSpans, key: object) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        spans.close(key, None if isinstance(error, _NOT_FAILURES) else error)
        raise
    spans.close(key)


@dataclass
class _SpansAndDeltas(Spans):
    _watch: RunawayWatch = field(default_factory=RunawayWatch)

    async def on_event(self, ctx: RunContext[Any], *, event: AgentStreamEvent) -> None:
        if isinstance(event, PartDeltaEvent | PartStartEvent):
            part = event.delta if isinstance(event, PartDeltaEvent) else event.part
            report_delta(current(), _shows_work(part))
            if counts_repeats(tracker := current()):
                if isinstance(event, PartStartEvent):
                    self._watch = RunawayWatch()
                text = getattr(part, "content_delta", None) or getattr(part, "args_delta", None)
                judge_reply(tracker, self._watch, str(event.index), text)


def _shows_work(part: object) -> bool:
    if any(getattr(part, name, None) for name in _CONTENT_FIELDS):
        return True
    # Pydantic AI drops the token count from a delta of hidden thinking, which leaves it empty.
    # Only the request's own bytes tell the two apart. If nobody reads those, it may be work.
    return isinstance(part, ThinkingPartDelta) and not OpenSpans.of(current()).is_carried

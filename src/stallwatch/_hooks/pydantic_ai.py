"""Pydantic AI: a capability reports an agent's model requests, their deltas, and its tools."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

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
    ModelMessage,
    ModelRequest,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    ThinkingPartDelta,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.tools import ToolDefinition

from stallwatch._hooks.frameworks import Call, report_delta
from stallwatch._hooks.notes import notes_among, take_notes
from stallwatch._patching import Patches, contain_faults, in_run, working_for_run
from stallwatch._tracking.span import Span
from stallwatch._tracking.tracker import current

_ID = "stallwatch"
# Under the same id, that of `instrument()` would replace the integration's, which streams.
_SPARE_ID = "stallwatch-spare"
_CONTENT_FIELDS = (
    *("content", "signature", "tool_name", "transcript", "audio"),
    *("content_delta", "signature_delta", "tool_name_delta", "args_delta"),
    *("transcript_delta", "audio_chunk"),
)
# Pydantic AI raises these to ask for approval, or to hand a result over by another way.
_NOT_FAILURES = (ApprovalRequired, CallDeferred, SkipModelRequest, SkipToolExecution)


def install(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module.Agent, "iter", _iter)  # Every way to run an agent goes through it.


def _iter(iterate: Any, _: object, args: Any, kwargs: Any) -> Any:
    """In a run, each run of an agent gets the capability that turns no streaming on."""
    if working_for_run():
        kwargs = {
            **kwargs,
            "capabilities": [*(kwargs.get("capabilities") or ()), _Spans(id=_SPARE_ID)],
        }
    return iterate(*args, **kwargs)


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
    id: str | None = _ID  # so that giving it twice counts nothing twice

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        if in_run() is None:
            return self
        return _SpansAndDeltas(id=self.id) if self.stream else _Spans(id=self.id)


@dataclass
class _Spans(AbstractCapability[Any]):
    """Reports model requests and tools, and turns no streaming on."""

    _model_call: Span | None = None

    def _stands_back(self, ctx: RunContext[Any]) -> bool:
        return self.id == _SPARE_ID and _ID in ctx.capabilities

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> ModelResponse:
        if self._stands_back(ctx):
            return await handler(request_context)
        with contain_faults("pydantic_ai"):
            if (noted := _with_notes(request_context.messages)) is not request_context.messages:
                request_context = replace(request_context, messages=noted)
        self._model_call = Call.of_model(current()).span
        with _ending(self._model_call):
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
        if self._stands_back(ctx):
            return await handler(args)
        tool = Call.of_tool(current(), call.tool_name)
        try:
            with tool, _ending(tool.span):
                result = await handler(args)
            if tool.error:
                raise ToolFailed(tool.error)
        except Exception as error:
            if not isinstance(error, _NOT_FAILURES):
                tool.span.tool_result(args, error)
                take_notes(call.tool_call_id)
            raise
        tool.span.tool_result(args, result)
        take_notes(call.tool_call_id)
        return result


def _with_notes(messages: list[ModelMessage]) -> list[ModelMessage]:
    parts: list[tuple[int, Any]] = [
        (at, part)
        for at, request in enumerate(messages)
        if isinstance(request, ModelRequest)
        for part in request.parts
    ]
    for place, note in notes_among(getattr(part, "tool_call_id", None) for _, part in parts):
        at, part = parts[place]
        if type(part) is ToolReturnPart:
            text = part.model_response_str(wrap_if_error=False) + note
            noted = replace(part, content=[text, *part.files] if part.files else text)
        elif isinstance(part.content, str):
            noted = replace(part, content=part.content + note)
        else:  # Its content has a type of its own, which text would break.
            continue
        message: Any = messages[at]
        message = replace(
            message, parts=[noted if each is part else each for each in message.parts]
        )
        messages = [*messages[:at], message, *messages[at + 1 :]]
    return messages


@contextmanager
def _ending(span: Span) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        span.end(None if isinstance(error, _NOT_FAILURES) else error)
        raise
    span.end()


@dataclass
class _SpansAndDeltas(_Spans):
    async def on_event(self, ctx: RunContext[Any], *, event: AgentStreamEvent) -> None:
        if isinstance(event, PartDeltaEvent | PartStartEvent) and (span := self._model_call):
            part = event.delta if isinstance(event, PartDeltaEvent) else event.part
            report_delta(current(), _shows_work(part, span))
            text = getattr(part, "content_delta", None) or getattr(part, "args_delta", None)
            span.wrote(str(event.index), text)
            span.check()


def _shows_work(part: object, span: Span) -> bool:
    if any(getattr(part, name, None) for name in _CONTENT_FIELDS):
        return True
    # Pydantic AI drops the token count from a delta of hidden thinking, which leaves it empty.
    # Only the request's own bytes tell the two apart. If nobody reads those, it may be work.
    return isinstance(part, ThinkingPartDelta) and not span.is_carried

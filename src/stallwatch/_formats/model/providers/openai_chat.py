"""OpenAI's chat and text completions, with what vLLM, llama.cpp and OpenRouter add to them."""

from stallwatch._formats.model.providers import llama_cpp
from stallwatch._formats.model.providers.base import (
    Content,
    Event,
    Meaning,
    content_of,
    dig,
    objects,
    text_after,
)

_TEXT = text_after(rb'"delta": ?\{[^}]{0,120}?"content')
_IN_BLOCK = text_after(rb'"delta": ?\{[^}]{0,120}?"(?:reasoning|reasoning_content|arguments)')
_COMPLETION = text_after(rb'"text')
_BLOCKS = ("tool_calls", "function_call", "reasoning", "reasoning_content", "reasoning_details")
_FIELDS = frozenset({"delta", "message", "text", "finish_reason"})


def read(kind: str, event: Event) -> Meaning | None:
    if not isinstance(event.get("choices"), list):
        return None
    choices = objects(event["choices"])
    if event["choices"] and all(_FIELDS.isdisjoint(choice) for choice in choices):
        return None
    messages = [choice.get("delta") or choice.get("message") for choice in choices]
    calls = [call for message in messages for call in objects(dig(message, "tool_calls"))]
    reasons = [choice.get("finish_reason") for choice in choices]
    texts = [choice.get("text") for choice in choices]
    in_block = _in_block(messages[-1]) if messages else None
    return Meaning(
        content=Content.REAL if any(map(_has_tokens, choices)) else content_of(messages, texts),
        ended=any(reasons),
        failed="error" in reasons or any(choice.get("error") for choice in choices),
        counts={"tokens": dig(event, "usage", "completion_tokens"), **llama_cpp.counts(event)},
        tools=[
            *(dig(call, "function", "name") or dig(call, "custom", "name") for call in calls),
            *(dig(message, "function_call", "name") for message in messages),
        ],
        in_block=in_block,
        shortcut=_COMPLETION
        if any(texts)
        else {True: _IN_BLOCK, False: _TEXT, None: None}[in_block],
    )


def _in_block(delta: object) -> bool | None:
    """This format announces no blocks, so one lasts until the answer's text or the end."""
    if dig(delta, "content"):
        return False
    return True if any(dig(delta, key) for key in _BLOCKS) else None


def _has_tokens(choice: Event) -> bool:
    """A server that holds text back, to parse a tool call, may still list the new tokens."""
    return bool(choice.get("token_ids") or dig(choice, "logprobs", "content"))

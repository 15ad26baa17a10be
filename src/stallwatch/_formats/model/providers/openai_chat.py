"""OpenAI's chat and text completions, with what vLLM, llama.cpp and OpenRouter add to them."""

import re

from stallwatch._formats.model.providers import llama_cpp
from stallwatch._formats.model.providers.base import Event, Meaning, dig, has_value, objects

_DELTA = re.compile(
    rb'"delta": ?\{[^}]{0,120}?"(?:content|reasoning|reasoning_content|arguments)": ?"[^"]'
)
_COMPLETION = re.compile(rb'"text": ?"[^"]')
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
    is_completion = any(choice.get("text") for choice in choices)
    return Meaning(
        content=is_completion or has_value(messages) or any(map(_has_tokens, choices)),
        ended=any(reasons),
        failed="error" in reasons or any(choice.get("error") for choice in choices),
        counts={"tokens": dig(event, "usage", "completion_tokens"), **llama_cpp.counts(event)},
        tools=[
            *(dig(call, "function", "name") or dig(call, "custom", "name") for call in calls),
            *(dig(message, "function_call", "name") for message in messages),
        ],
        shortcut=_COMPLETION if is_completion else _DELTA,
    )


def _has_tokens(choice: Event) -> bool:
    """A server that holds text back, to parse a tool call, may still list the new tokens."""
    return bool(choice.get("token_ids") or dig(choice, "logprobs", "content"))

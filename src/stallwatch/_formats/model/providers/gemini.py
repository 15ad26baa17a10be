"""Gemini's `generateContent`, streamed or not, which is the same on Vertex AI."""

from stallwatch._formats.model.providers.base import (
    Event,
    Meaning,
    content_of,
    dig,
    objects,
    text_after,
)

_TEXT = text_after(rb'"parts": ?\[\s*\{\s*"text')
_COUNTS = ("candidatesTokenCount", "thoughtsTokenCount", "toolUsePromptTokenCount")


def read(kind: str, event: Event) -> Meaning | None:
    candidates = objects(event.get("candidates"))
    if not (
        event.get("candidates") == []
        or any("content" in candidate or "finishReason" in candidate for candidate in candidates)
        or "usageMetadata" in event
        or "promptFeedback" in event
    ):
        return None
    parts = [part for each in candidates for part in objects(dig(each, "content", "parts"))]
    reasons = [candidate.get("finishReason") for candidate in candidates]
    return Meaning(
        content=content_of(parts),
        ended=any(reasons) or bool(dig(event, "promptFeedback", "blockReason")),
        counts={name: dig(event, "usageMetadata", name) for name in _COUNTS},
        tools=[dig(part, "functionCall", "name") for part in parts],
        shortcut=_TEXT,
    )

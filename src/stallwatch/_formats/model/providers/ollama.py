"""Ollama's `/api/chat` and `/api/generate`."""

from stallwatch._formats.model.providers.base import (
    Event,
    Meaning,
    content_of,
    dig,
    objects,
    text_after,
)

_CHAT = text_after(rb'"content(?:": ?"", ?"thinking)?')
_GENERATE = text_after(rb'"response(?:": ?"", ?"thinking)?')


def read(kind: str, event: Event) -> Meaning | None:
    is_chat = isinstance(event.get("message"), dict)
    is_generation = isinstance(event.get("response"), str)
    if not isinstance(event.get("done"), bool) or not (is_chat or is_generation):
        return None
    calls = objects(dig(event, "message", "tool_calls"))
    return Meaning(
        content=content_of(
            *map(event.get, ("message", "response", "thinking", "image", "logprobs"))
        ),
        ended=event["done"],
        counts={"tokens": event.get("eval_count"), "image steps": event.get("completed")},
        tools=[dig(call, "function", "name") for call in calls],
        shortcut=_CHAT if is_chat else _GENERATE,
    )

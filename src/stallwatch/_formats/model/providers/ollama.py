"""Ollama's `/api/chat` and `/api/generate`."""

import re

from stallwatch._formats.model.providers.base import Event, Meaning, dig, has_value, objects

_CHAT = re.compile(rb'"content": ?"(?:", ?"thinking": ?")?[^"]')
_GENERATE = re.compile(rb'"response": ?"(?:", ?"thinking": ?")?[^"]')


def read(kind: str, event: Event) -> Meaning | None:
    is_chat = isinstance(event.get("message"), dict)
    if not isinstance(event.get("done"), bool) or not (is_chat or "response" in event):
        return None
    calls = objects(dig(event, "message", "tool_calls"))
    return Meaning(
        content=has_value(
            *map(event.get, ("message", "response", "thinking", "image", "logprobs"))
        ),
        ended=event["done"],
        counts={"tokens": event.get("eval_count"), "image steps": event.get("completed")},
        tools=[dig(call, "function", "name") for call in calls],
        shortcut=_CHAT if is_chat else _GENERATE,
    )

"""Each provider's rules for the events of a reply, whatever framing they came in.

A provider is a function of an event's kind and its JSON object. It gives the event's meaning, or
None for an event that is not its own. The kind is the object's `type`, or else the name that the
framing gave the event.
"""

import json

from stallwatch._formats.model.providers import (
    anthropic,
    bedrock,
    gemini,
    gemini_interactions,
    llama_cpp,
    ollama,
    openai_chat,
    openai_responses,
)
from stallwatch._formats.model.providers.base import Meaning, content_of, dig

PROVIDERS = (
    openai_chat.read,
    openai_responses.read,
    anthropic.read,
    gemini.read,
    gemini_interactions.read,
    ollama.read,
    bedrock.read,
    llama_cpp.read,
)
_KEEPALIVES = frozenset({"ping", "pong", "heartbeat", "keepalive", "keep-alive", "keep_alive"})


def parse_event(text: str) -> object:
    """What the text says if it is JSON, and else the text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text.strip()


def meaning_of(event: object, name: str = "") -> Meaning | None:
    """What an event means by itself, or None if that depends on whether it is new."""
    kind = event.get("type", name) if isinstance(event, dict) else event
    kind = kind if isinstance(kind, str) else name
    # The last of these is vLLM's.
    if kind == "error" or dig(event, "error") or dig(event, "object") == "error":
        return Meaning(failed=True, is_models=False)
    if kind.lower() in _KEEPALIVES or name.lower() in _KEEPALIVES:
        return Meaning(is_models=False)
    if isinstance(event, dict):
        for read in PROVIDERS:
            if (meaning := read(kind, event)) is not None:
                return meaning
        # In any format, a delta or a token adds to those before it, even if it equals them.
        for delta in (event.get("delta"), dig(event, "token", "text")):
            if isinstance(delta, str | dict):
                return Meaning(content=content_of(delta), is_models=False)
    return None if content_of(event) and event != "[DONE]" else Meaning(is_models=False)

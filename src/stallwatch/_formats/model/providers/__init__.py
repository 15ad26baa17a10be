"""Each provider's rules for the events of a reply, whatever framing they came in.

A provider is a function of an event's kind and its JSON object. It gives the event's meaning, or
None for an event that is not its own. The kind is the object's `type`, or else the name that the
framing gave the event.
"""

from stallwatch._formats.model.providers import (
    anthropic,
    bedrock,
    gemini,
    llama_cpp,
    ollama,
    openai_chat,
    openai_responses,
)

PROVIDERS = (
    openai_chat.read,
    openai_responses.read,
    anthropic.read,
    gemini.read,
    ollama.read,
    bedrock.read,
    llama_cpp.read,
)

"""Activity from the OpenAI Agents SDK: its model calls and its tools."""

from stallwatch._patching import needs_extra

with needs_extra("openai-agents", "openai-agents"):
    import agents  # noqa: F401

    from stallwatch._hooks.openai_agents import instrument

__all__ = ["instrument"]

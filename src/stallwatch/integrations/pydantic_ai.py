"""Activity from a Pydantic AI agent: its model requests, their deltas, and its tools."""

from stallwatch._patching import needs_extra

with needs_extra("pydantic-ai", "pydantic-ai"):
    import pydantic_ai  # noqa: F401

    from stallwatch._hooks.pydantic_ai import instrument

__all__ = ["instrument"]

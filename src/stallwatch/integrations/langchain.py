"""Activity from LangChain and LangGraph: model calls, deltas, tools, retrievers and nodes."""

from stallwatch._patching import needs_extra

with needs_extra("langchain", "langchain-core"):
    import langchain_core  # noqa: F401

    from stallwatch._hooks.langchain import instrument

__all__ = ["instrument"]

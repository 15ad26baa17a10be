"""Activity from the requests of an openai, anthropic, httpx2 or httpx client."""

from stallwatch._hooks.http.httpx import instrument

__all__ = ["instrument"]

"""Activity from hermes-agent's `AIAgent`, for the length of one turn."""

from stallwatch._hooks.hermes import instrument

__all__ = ["instrument"]

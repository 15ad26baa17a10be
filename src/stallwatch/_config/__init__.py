"""`Settings` and its sources."""

from .settings import Settings, origins

__all__ = ["Settings", "origins"]

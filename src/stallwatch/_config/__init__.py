"""`Settings` and its sources."""

from .settings import Settings, origins, store_location

__all__ = ["Settings", "origins", "store_location"]

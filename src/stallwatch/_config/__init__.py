"""`Settings` and its sources."""

from stallwatch._config.settings import Settings, origins, store_location

__all__ = ["Settings", "origins", "store_location"]

"""`Settings` and its sources."""

from stallwatch._config.settings import Settings, configured_templates, origins, store_location
from stallwatch._config.templates import Messages, read_templates

__all__ = [
    "Messages",
    "Settings",
    "configured_templates",
    "origins",
    "read_templates",
    "store_location",
]

"""The protocols that a `Command` can speak, by name."""

from .acp import Acp
from .base import Parser
from .opencode import Opencode
from .pi import Pi
from .plain import Plain

PROTOCOLS: dict[str, type[Parser]] = {"plain": Plain, "pi": Pi, "acp": Acp, "opencode": Opencode}

"""The protocols that a `Command` can speak, by name."""

from stallwatch._formats.protocols.acp import Acp
from stallwatch._formats.protocols.base import Parser
from stallwatch._formats.protocols.claude import Claude
from stallwatch._formats.protocols.codex import Codex
from stallwatch._formats.protocols.opencode import Opencode
from stallwatch._formats.protocols.pi import Pi
from stallwatch._formats.protocols.plain import Plain

PROTOCOLS: dict[str, type[Parser]] = {
    "plain": Plain,
    "pi": Pi,
    "acp": Acp,
    "opencode": Opencode,
    "claude": Claude,
    "codex": Codex,
}

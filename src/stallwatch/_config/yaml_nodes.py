"""PyYAML's nodes for a file, within limits, and with errors that quote none of the file.

Nothing is constructed, so `0600` stays text and a gateway's own tags need no meaning here.
"""

import re
from typing import Any, NoReturn

import yaml

from stallwatch._config.files import UNREADABLE, line_at
from stallwatch._core.errors import ConfigError

_MAX_DEPTH = 200
_MAX_NODES = 1_000_000  # With aliases expanded: one for each byte of the largest file allowed.
_QUOTE_A_PATTERN = "a name that starts with * must be in quotes"
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
# libyaml's complaints are fixed text. Those of the pure Python parser quote what it found.
_QUOTED_INPUT = re.compile(r""",? but (?:found|got) .*|(?<=character|ag handle) ['"].*['"]""")


class _Composer(yaml.composer.Composer, yaml.resolver.BaseResolver):
    """Adds the limits. libyaml only parses, as its own composer can overflow the C stack."""

    def __init__(self, text: str, path: str) -> None:
        yaml.composer.Composer.__init__(self)
        yaml.resolver.BaseResolver.__init__(self)
        parser = _LOADER(text)
        self.check_event, self.get_event = parser.check_event, parser.get_event
        self.peek_event, self.path, self.depth, self.size = parser.peek_event, path, 0, 0
        self.sizes: dict[object, int] = {}  # Of the nodes that are complete.

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, size_before = self.peek_event(), self.size
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets a name be used again; PyYAML does not.
            self.size += 1
        elif event.anchor not in self.anchors:
            why = f"an alias (*) with no anchor (&) before it; {_QUOTE_A_PATTERN}"
            self.refuse(event, f"not valid YAML: {why}")
        elif self.anchors[event.anchor] not in self.sizes:
            self.refuse(event, "an alias refers to something that contains it")
        else:
            self.size += self.sizes[self.anchors[event.anchor]]
        if self.size > _MAX_NODES:
            self.refuse(event, f"aliases expand to more than {_MAX_NODES:,} values")
        if self.depth == _MAX_DEPTH and isinstance(event, yaml.CollectionStartEvent):
            self.refuse(event, f"nested more than {_MAX_DEPTH} levels deep")
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        self.sizes[node] = self.size - size_before
        return node

    def refuse(self, event: Any, why: str) -> NoReturn:
        raise ConfigError(f"{self.path}, line {event.start_mark.line + 1}: {why}")


def documents(text: str, path: str) -> list[Any]:
    """The root node of each document in a file. Raises ConfigError."""
    # Two bytes of a comment in a code page can read as one of these, which YAML forbids.
    text = re.sub("[\x80-\x9f\ufffe\uffff]", UNREADABLE, text)
    if control := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = line_at(text, control.start())
        raise ConfigError(f"{path}, line {line}: not valid YAML: a control character")
    try:
        composer = _Composer(text, path)
        return list(iter(lambda: composer.check_node() and composer.get_node(), False))
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{path}, {_explain(error, text)}") from None
    except ConfigError:
        raise
    except (ValueError, OverflowError):  # From an escape that is no character.
        raise ConfigError(f"{path}: not valid YAML: an escape is out of range") from None


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    lines = text.removesuffix("\n").split("\n")
    line = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
    why = _QUOTED_INPUT.sub("", error.problem or "")
    if re.match(r" *\t", lines[line - 1]):
        why = "indented with a tab, where YAML needs spaces"
    elif lines[line - 1].startswith("```"):
        why = "a Markdown code fence, which is not part of the example that it surrounds"
    elif error.context == "while scanning an alias":
        why = _QUOTE_A_PATTERN
    elif error.context and error.context_mark and error.context_mark.line + 1 < line:
        why += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    return f"line {line}: not valid YAML: {why}"

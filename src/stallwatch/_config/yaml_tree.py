"""YAML as a tree of text with line numbers.

Nothing is constructed, so `0600` stays text and a gateway's own tags need no meaning here. The
tree is built from the parser's events, because PyYAML's composer has no bound on depth or on
what aliases expand to, and quotes the file in its errors.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import yaml

from stallwatch._config.files import line_at
from stallwatch._core.errors import ConfigError

_MAX_DEPTH = 200
_MAX_NODES = 1_000_000
"""With aliases expanded. About one for each byte of the largest file allowed."""

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
# libyaml's complaints are fixed text. Those of the pure Python parser quote what it found.
_QUOTED_INPUT = re.compile(r""",? but (?:found|got) .*|(?<=character|ag handle) ['"].*['"]""")


@dataclass(slots=True, eq=False)
class Node:
    """An alias is the very node that it refers to."""

    kind: Literal["text", "list", "mapping"]
    line: int
    tag: str | None = None
    text: str = ""
    several_lines: bool = False
    children: list["Node"] = field(default_factory=list)
    """A list's items, or a mapping's keys and values in turn."""
    size: int = 1

    @property
    def is_empty(self) -> bool:
        return self.kind == "text" and self.text.strip().lower() in ("", "~", "null")

    def pairs(self) -> list[tuple["Node", "Node"]]:
        """A mapping's keys and values as written, with duplicates and `<<`."""
        if self.kind != "mapping":
            return []
        return list(zip(self.children[::2], self.children[1::2], strict=True))


class _Refused(Exception):
    def __init__(self, line: int, why: str) -> None:
        super().__init__(f"line {line}: {why}")


def documents(text: str, path: str) -> list[Node]:
    """The root of each document in a file. Raises ConfigError."""
    try:
        if control := yaml.reader.Reader.NON_PRINTABLE.search(text):
            raise _Refused(line_at(text, control.start()), "not valid YAML: a control character")
        return list(_build(yaml.parse(text, Loader=_LOADER)))
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{path}, {_explain(error, text)}") from None
    except _Refused as error:
        raise ConfigError(f"{path}, {error}") from None
    except (ValueError, OverflowError):  # From an escape that is no character.
        raise ConfigError(f"{path}: not valid YAML: an escape is out of range") from None


def _build(events: Iterable[yaml.Event]) -> Iterator[Node]:
    anchors: dict[str | None, Node] = {}
    unclosed: list[Node] = []
    for event in events:
        line = event.start_mark.line + 1 if event.start_mark else 1
        if isinstance(event, yaml.CollectionStartEvent):
            if len(unclosed) == _MAX_DEPTH:
                raise _Refused(line, f"nested more than {_MAX_DEPTH} levels deep")
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            node = anchors[event.anchor] = Node("mapping" if is_mapping else "list", line)
            unclosed.append(node)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            node = unclosed.pop()
        elif isinstance(event, yaml.ScalarEvent):
            node = anchors[event.anchor] = Node("text", line, event.tag, event.value)
            node.several_lines = event.end_mark is not None and event.end_mark.line >= line
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise _Refused(line, "not valid YAML: an alias (*) with no anchor (&) before it")
            node = anchors[event.anchor]
            if node in unclosed:
                raise _Refused(line, "an alias refers to something that contains it")
        else:
            continue
        if not unclosed:
            yield node
            anchors.clear()
            continue
        parent = unclosed[-1]
        parent.children.append(node)
        parent.size += node.size
        if parent.size > _MAX_NODES:
            raise _Refused(line, f"aliases expand to more than {_MAX_NODES:,} values")


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    lines = text.removesuffix("\n").split("\n")
    line = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
    why = _QUOTED_INPUT.sub("", error.problem or "")
    if re.match(r" *\t", lines[line - 1]):
        why = "indented with a tab, where YAML needs spaces"
    elif lines[line - 1].startswith("```"):
        why = "a Markdown code fence, which is not part of the example that it surrounds"
    elif error.context and error.context_mark and error.context_mark.line + 1 < line:
        why += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    return f"line {line}: not valid YAML: {why}"

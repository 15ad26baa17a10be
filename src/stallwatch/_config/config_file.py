"""The `agent:` section of a gateway's YAML file."""

import re
from collections.abc import Collection, Iterator
from difflib import get_close_matches

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from stallwatch._config.entries import UNSET, Entry
from stallwatch._config.files import UNREADABLE, read_text
from stallwatch._config.names import SECTION, fold, is_unclear, nearest
from stallwatch._config.yaml_nodes import documents
from stallwatch._core.limits import Limits, Origin

_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:(?:str|int|float|bool|null)")
# What a page or a chat puts in place of the spaces that indent, or that follow a key.
_PASTED_SPACES = re.compile(r"(?m)(?:^|(?<=:))[ \xa0]+")
_DURATION = re.compile(r"\d|unlimited")


def read_config_file(path: str, known: Collection[str]) -> Iterator[Entry]:
    """Every `agent:` section of every document counts, later keys over earlier ones.

    Gives the keys that are `known`, and those whose meaning is unclear.
    """
    text = _PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), read_text(path))
    for root in documents(text, path):
        _expect_mapping(root, "the file", path, f"`{SECTION}:` with settings under it")
        sections = [(key, node) for key, node in _pairs(root) if fold(_text(key)) == SECTION]
        for key, section in sections:
            _expect_mapping(section, key.value, path, "indented lines like `idle_timeout: 30m`")
            yield from _read_section(section, f"{key.value}.", path, known)
        _warn_of_strays(root, [section for _, section in sections], path, known)


def read_pairs(text: str, path: str) -> Iterator[Entry]:
    """The top-level keys of a file that is all ours. Text keeps its spaces; no value is None."""
    for root in documents(text, path):
        _expect_mapping(root, "the file", path, "lines like `key: text`")
        for key, node in _pairs(root):
            entry = _entry(key, node, path)
            if entry.value is UNSET and not getattr(node, "style", None):  # Not in quotes.
                yield entry._replace(value=None)
            else:
                yield entry._replace(value=node.value if isinstance(_scalar(node), str) else ...)


def _expect_mapping(node: Node, name: str, path: str, example: str) -> None:
    if not isinstance(node, MappingNode) and not _is_empty(node):
        what = "a list" if isinstance(node, SequenceNode) else "a single value"
        entry = Entry(name, node, Origin("file", name, path), node.start_mark.line + 1)
        raise entry.error(f"is {what}: expected a mapping, such as {example}")


def _read_section(section: Node, prefix: str, path: str, known: Collection[str]) -> Iterator[Entry]:
    previous = None
    orphans_of = None  # A mapping of ours with nothing in it: its lines may have lost their indent.
    for key, node in _pairs(section):
        entry = _entry(key, node, path, prefix)
        is_digits = entry.name[:1].isdigit() and _is_empty(node)
        if entry.name in known:
            orphans_of = entry if entry.name.startswith("quiet_") and _is_empty(node) else None
            yield entry
        elif orphans_of and _DURATION.match(_text(node)):
            entry.warn("misplaced_key", belongs=f"indented under {orphans_of.origin.name}:")
        elif previous and previous.line == entry.line and is_digits:
            # Between braces, the comma of "1,800" ends the value and starts a key.
            yield previous._replace(value=f"{previous.value},{key.value}")
        elif meant := nearest(entry.name, known):
            entry.warn("unknown_key", did_you_mean=f"{SECTION}.{meant}")
        elif is_unclear(entry.name):
            yield entry
        previous = entry if entry.name in known else None


def _warn_of_strays(root: Node, sections: list[Node], path: str, known: Collection[str]) -> None:
    """Our keys outside the section, where they are unlikely to be the gateway's own."""
    indent_lost = any(map(_is_empty, sections))
    for key, node in _pairs(root):
        name = fold(_text(key))
        bare = name.removeprefix(f"{SECTION}.").lstrip(UNREADABLE)
        if bare in known:
            is_left_out = not sections and name in Limits.model_fields
            if indent_lost or is_left_out or bare != name or name.startswith("gateway_"):
                _entry(key, node, path).warn("misplaced_key", belongs=f"indented under {SECTION}:")
        elif not sections and get_close_matches(name, [SECTION], cutoff=0.8):
            if any(fold(_text(inner)) in known for inner, _ in _pairs(node)):
                _entry(key, node, path).warn("unknown_key", did_you_mean=SECTION)
        else:
            headings = ("stallwatch",) if sections else ("stallwatch", SECTION)
            for heading, block in [(key, node), *_pairs(node)]:
                if fold(_text(heading)) in headings:
                    _warn_of_stray_block(heading, block, path, known)


def _warn_of_stray_block(heading: Node, block: Node, path: str, known: Collection[str]) -> None:
    for key, node in _pairs(block):
        if (entry := _entry(key, node, path, f"{_text(heading)}.")).name in known:
            entry.warn("misplaced_key", belongs=f"directly under a top-level {SECTION}:")


def _entry(key: Node, node: Node, path: str, prefix: str = "") -> Entry:
    value, shown = _scalar(node), None
    if isinstance(node, MappingNode):
        value, shown = {_scalar(name): _scalar(item) for name, item in _pairs(node)}, "a mapping"
    elif isinstance(node, SequenceNode):
        value, shown = [_scalar(item) for item in node.value], "a list"
    elif not isinstance(value, str):
        shown = "a value with a custom tag"
    elif _is_empty(node):
        value = UNSET
    elif node.end_mark.line > node.start_mark.line:  # A quote left open takes in the next lines.
        shown = "text of several lines"
    origin = Origin("file", prefix + _text(key), path)
    return Entry(fold(_text(key)), value, origin, key.start_mark.line + 1, shown)


def _scalar(node: Node) -> object:
    """Text. Anything else becomes an object that every field refuses in its own words."""
    is_text = isinstance(node, ScalarNode) and _STANDARD_TAG.fullmatch(node.tag)
    return node.value.strip() if is_text else object()


def _text(node: Node) -> str:
    return node.value if isinstance(node, ScalarNode) else ""


def _is_empty(node: Node) -> bool:
    return isinstance(node, ScalarNode) and node.value.strip().lower() in ("", "~", "null")


def _pairs(mapping: Node) -> list[tuple[Node, Node]]:
    """A mapping's own pairs, after those that it takes from `<<` and does not override.

    PyYAML's own merge would not tell an override from a key that was written twice.
    """
    pairs: list[tuple[Node, Node]] = []
    taken: set[str] = set()
    seen: set[Node] = set()
    pending = [mapping]  # A stack, since a chain of merges can be longer than Python recurses.
    while pending:
        if (node := pending.pop()) in seen or not isinstance(node, MappingNode):
            continue
        seen.add(node)
        own = []
        for key, value in node.value:
            if key.value == "<<":
                pending += reversed(value.value) if isinstance(value, SequenceNode) else [value]
            elif fold(_text(key)) not in taken:
                own.append((key, value))
        taken.update(fold(_text(key)) for key, _ in own)
        pairs += reversed(own)
    return pairs[::-1]

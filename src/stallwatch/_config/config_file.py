"""The `agent:` section of a gateway's YAML file."""

import re
from collections.abc import Iterator
from difflib import get_close_matches

from pydantic_settings import BaseSettings

from stallwatch._config import names
from stallwatch._config.files import read_text
from stallwatch._config.names import SECTION, fold
from stallwatch._config.source import UNSET, Source, Written, describe, warn
from stallwatch._config.yaml_tree import Node, documents
from stallwatch._core.errors import ConfigError
from stallwatch._core.limits import Origin

_STANDARD_TAG = re.compile(r"!|tag:yaml\.org,2002:(?:str|int|float|bool|null)")
# What a page or a chat puts in place of the spaces that indent, or that follow a key.
_PASTED_SPACES = re.compile(r"(?m)(?:^|(?<=:))[ \xa0]+")


class ConfigFile(Source):
    """Every `agent:` section of every document counts, later keys over earlier ones."""

    def __init__(self, settings_cls: type[BaseSettings], path: str) -> None:
        super().__init__(settings_cls, names.keys(settings_cls.model_fields))
        self.path = path

    def read(self) -> Iterator[Written]:
        text = _PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), read_text(self.path))
        for root in documents(text, self.path):
            self._expect_mapping(root, "the file", f"`{SECTION}:` with settings under it")
            pairs = _merged_pairs(root)
            sections = [(key, value) for key, value in pairs if fold(key.text) == SECTION]
            for key, section in sections:
                self._expect_mapping(section, key.text, "indented lines like `idle_timeout: 30m`")
                yield from self._read_section(key.text, section)
            self._warn_of_strays(pairs, [section for _, section in sections])

    def _expect_mapping(self, node: Node, name: str, example: str) -> None:
        if node.kind != "mapping" and not node.is_empty:
            where = describe(Origin("file", name, self.path), node.line)
            what = "a list" if node.kind == "list" else "a single value"
            raise ConfigError(f"{where} is {what}: expected a mapping, such as {example}")

    def _read_section(self, section_name: str, section: Node) -> Iterator[Written]:
        previous = None
        for key, value in _merged_pairs(section):
            name = fold(key.text)
            origin = Origin("file", f"{section_name}.{key.text}", self.path)
            if name in self.names:
                previous = _written(name, value, origin, key.line)
                yield previous
                continue
            if previous and previous.line == key.line and name[:1].isdigit() and value.is_empty:
                # Between braces, the comma of "1,800" ends the value and starts a key.
                yield previous._replace(value=f"{previous.value},{key.text}")
            elif meant := names.nearest(name, self.names):
                warn("unknown_key", origin, key.line, did_you_mean=f"{SECTION}.{meant}")
            previous = None

    def _warn_of_strays(self, pairs: list[tuple[Node, Node]], sections: list[Node]) -> None:
        """Our keys outside the section, where they are unlikely to be the gateway's own."""
        indent_lost = any(section.is_empty for section in sections)
        for key, value in pairs:
            name, origin = fold(key.text), Origin("file", key.text, self.path)
            bare = name.removeprefix(f"{SECTION}.")
            if bare in self.names:
                if indent_lost or bare != name or name.startswith("gateway_"):
                    warn("misplaced_key", origin, key.line, belongs=f"indented under {SECTION}:")
            elif (
                not sections
                and any(fold(inner.text) in self.names for inner, _ in value.pairs())
                and get_close_matches(name, [SECTION], cutoff=0.8)
            ):
                warn("unknown_key", origin, key.line, did_you_mean=SECTION)


def _written(name: str, node: Node, origin: Origin, line: int) -> Written:
    """No field takes a `Node`, so one that is passed on fails with that field's accepted forms."""
    if node.kind != "text":
        return Written(name, node, origin, line, f"a {node.kind}")
    if node.tag is not None and not _STANDARD_TAG.fullmatch(node.tag):
        return Written(name, node, origin, line, "a value with a custom tag")
    # A quote left open takes in the lines after it.
    what = "text of several lines" if node.several_lines else None
    return Written(name, UNSET if node.is_empty else node.text.strip(), origin, line, what)


def _merged_pairs(mapping: Node) -> list[tuple[Node, Node]]:
    """A mapping's own pairs, after those that it takes from `<<` and does not override."""
    pairs: list[tuple[Node, Node]] = []
    taken: set[str] = set()
    seen: set[Node] = set()
    pending = [mapping]  # A stack, since a chain of merges can be longer than Python recurses.
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        own = []
        for key, value in node.pairs():
            if key.text == "<<":
                pending += reversed(value.children) if value.kind == "list" else [value]
            elif fold(key.text) not in taken:
                own.append((key, value))
        taken.update(fold(key.text) for key, _ in own)
        pairs += reversed(own)
    return pairs[::-1]

"""A gateway's own words for the chat, from a mapping or a YAML file, checked before any is used."""

import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import TypeAlias

from stallwatch._config.config_file import read_pairs
from stallwatch._config.files import UNREADABLE, read_text
from stallwatch._config.names import fold
from stallwatch._core.catalogue import Templates
from stallwatch._core.english import ENGLISH
from stallwatch._core.errors import ConfigError
from stallwatch._core.limits import shown

Messages: TypeAlias = Mapping[str, str] | str | os.PathLike[str] | None

_BRACES = re.compile(r"\{\{|\}\}|\{[^{}]*\}|[{}]")
_WHOLE_MESSAGES = ("ended_", "notice_", "summary_")


def placeholders(template: str) -> list[str]:
    """With their braces. A brace that stands alone is among them, and so is refused."""
    return [found for found in _BRACES.findall(template) if found not in ("{{", "}}")]


def read_templates(messages: Messages) -> Templates:
    """Raises ConfigError."""
    if messages is None:
        return ()
    if isinstance(messages, Mapping):
        return tuple(_checked("messages", key, template) for key, template in messages.items())
    if not isinstance(messages, str | os.PathLike):
        raise TypeError(f"messages must be a mapping or a path, not {type(messages).__name__}")
    if not (path := os.path.expanduser(os.fsdecode(messages))):
        raise ConfigError("messages is '': expected a file name")
    return _parsed(read_text(path), path)


@lru_cache(maxsize=64)  # Each run may name a file, and parsing costs far more than reading.
def _parsed(text: str, path: str) -> Templates:
    templates: dict[str, str] = {}
    lines: dict[str, int | None] = {}
    for entry in read_pairs(text, path):
        where = f"{path}, line {entry.line}"
        if UNREADABLE in f"{entry.name}{entry.value}":
            raise ConfigError(f"{where}: the text is not UTF-8: save the file as UTF-8")
        template = ENGLISH.get(entry.name) if entry.value is None else entry.value
        key, template = _checked(where, entry.name, template)
        if templates.get(key, template) != template:
            entry.warn("duplicate", ignored_line=lines[key])
        if entry.value is not None:
            templates[key], lines[key] = template, entry.line
    return tuple(templates.items())


def _checked(where: str, key: object, template: object) -> tuple[str, str]:
    if not isinstance(key, str) or key not in ENGLISH:
        meant = get_close_matches(fold(str(key)[:80]), ENGLISH, n=1, cutoff=0.8)
        advice = f"did you mean {meant[0]}?" if meant else "`stallwatch messages` lists them"
        raise ConfigError(f"{where}: no message has the key {shown(key)}; {advice}")
    if not isinstance(template, str):
        raise ConfigError(f"{where}: {key} must be text (in YAML, put it in quotes)")
    if key.startswith(_WHOLE_MESSAGES) and not template.strip():
        raise ConfigError(f"{where}: {key} is a whole message, so it cannot be empty")
    known = placeholders(ENGLISH[key])
    for found in placeholders(template):
        if found not in known:
            advice = f"it has {', '.join(known) or 'none'}; write {{{{ or }}}} for a brace"
            raise ConfigError(f"{where}: {key} has no placeholder {shown(found)}; {advice}")
    return key, template

"""The environment and `.env`, which use the same names."""

import io
import os
import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping

from dotenv.parser import parse_stream
from dotenv.variables import parse_variables

from stallwatch._config.entries import UNSET, Entry
from stallwatch._config.files import line_at, read_text
from stallwatch._config.names import PREFIX, fold, is_unclear, nearest_variable
from stallwatch._core.limits import Origin, shown

_MAX_EXPANSION = 4096
_ONLY_A_COMMENT = re.compile(r"[^=]*=[ \t]+#")  # Older python-dotenv takes it for the value.
_ASSIGNED_NAME = re.compile(r"(?im)^[ \t]*(?:export[ \t]+|set[ \t]+|\$env:)?([\w-]+)")
_NOT_ASSIGNED = "expected NAME=value, with every quote closed here and on the lines above"


def read_environment(variables: Mapping[str, str | None], known: Collection[str]) -> list[Entry]:
    # Upper case comes last, and so wins over another spelling of the same name.
    pairs = sorted(variables.items(), reverse=True)
    return _ours((_entry(Origin("environment", name), text or "") for name, text in pairs), known)


def read_dotenv(path: str, known: Collection[str]) -> list[Entry]:
    """`dotenv_values` would give no lines, drop a broken one, and expand without a limit."""
    if os.path.isfile(path):
        return _ours(_assignments(path, known), known)
    if os.path.lexists(path) and not os.path.isdir(path):  # A directory is a virtual environment.
        _entry(Origin("dotenv", ".env", path), "").warn("not_a_file")
    return []


def _entry(origin: Origin, text: str, line: int | None = None, raw: str | None = None) -> Entry:
    return Entry(fold(origin.name), text.strip() or UNSET, origin, line, raw and _shown(raw))


def _ours(entries: Iterable[Entry], known: Collection[str]) -> list[Entry]:
    ours = []
    for entry in entries:
        if entry.name in known:
            ours.append(entry)
        elif meant := nearest_variable(entry.name, known):
            entry.warn("unknown_key", did_you_mean=meant.upper())
        elif entry.name.startswith(PREFIX) and is_unclear(entry.name.removeprefix(PREFIX)):
            entry.warn_of_unclear_name("STALLWATCH_IDLE_TIMEOUT", "STALLWATCH_TOTAL_TIMEOUT")
    return ours


def _assignments(path: str, known: Collection[str]) -> Iterator[Entry]:
    defined: dict[str, str] = {}
    scope = ChainMap(os.environ.copy(), defined)
    for key, value, (text, line), broken in parse_stream(io.StringIO(read_text(path))):
        if broken or (key or "").lower().startswith("$env:"):
            # Text that is not `NAME=value` is the gateway's business, unless it loses a setting.
            for found in _ASSIGNED_NAME.finditer(text):
                if fold(found[1]) in known:
                    line += line_at(text, found.start()) - 1
                    lost = _entry(Origin("dotenv", found[1], path), "", line)
                    raise lost.error(f"cannot be read: {_NOT_ASSIGNED}")
        if key is not None:
            line += line_at(text, len(text) - len(text.lstrip())) - 1
            raw = "" if _ONLY_A_COMMENT.match(text) else (value or "").strip()
            defined[key] = _expand(raw, scope)
            yield _entry(Origin("dotenv", key, path), defined[key], line, raw)


def _shown(raw: str) -> str:
    """Unexpanded, and without what an open quote or a lost line break took from other lines."""
    if "\n" in raw:
        return "text of several lines"
    start, equals, _ = raw.partition("=")
    return shown(f"{start}=..." if equals else raw)


def _expand(value: str, scope: Mapping[str, str]) -> str:
    """Fill in `${NAME}` and `${NAME:-default}`. Cut short, as each line can double the last."""
    if "${" not in value:
        return value
    expanded = ""
    for atom in parse_variables(value[:_MAX_EXPANSION]):
        expanded += atom.resolve(scope)[: _MAX_EXPANSION - len(expanded)]
    return expanded

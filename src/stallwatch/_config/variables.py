"""The environment and `.env`, which use the same names."""

import io
import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping

from dotenv.parser import parse_stream
from dotenv.variables import parse_variables
from pydantic_settings import BaseSettings

from stallwatch._config import names
from stallwatch._config.files import line_at, read_text
from stallwatch._config.source import UNSET, Source, Written, describe, warn
from stallwatch._core.errors import ConfigError
from stallwatch._core.limits import Origin, shown

_MAX_EXPANSION = 4096
_ONLY_A_COMMENT = re.compile(r"[^=]*=[ \t]+#")  # Older python-dotenv takes it for the value.
_ASSIGNED_NAME = re.compile(r"(?im)^[ \t]*(?:export[ \t]+|set[ \t]+|\$env:)?([\w-]+)")


class _Variables(Source):
    def __init__(self, settings_cls: type[BaseSettings]) -> None:
        super().__init__(settings_cls, names.variables(settings_cls.model_fields))

    def _is_ours(self, origin: Origin, line: int | None = None) -> bool:
        """Warns of a near miss."""
        name = names.fold(origin.name)
        if name in self.names:
            return True
        if meant := names.nearest_variable(name, self.names):
            warn("unknown_key", origin, line, did_you_mean=meant.upper())
        return False


class Environment(_Variables):
    """The variables of this process."""

    def read(self) -> Iterator[Written]:
        # Upper case comes last, and so wins over another spelling of the same name.
        for name, value in sorted(os.environ.copy().items(), reverse=True):
            origin = Origin("environment", name)
            if self._is_ours(origin):
                yield Written(names.fold(name), value.strip() or UNSET, origin)


class DotEnv(_Variables):
    """A `.env` file, if there is one. It is never copied into the environment."""

    def __init__(self, settings_cls: type[BaseSettings], path: str) -> None:
        super().__init__(settings_cls)
        self.path = path

    def read(self) -> Iterator[Written]:
        if not os.path.isfile(self.path):
            # A directory of this name is a virtual environment, and nothing to remark on.
            if os.path.lexists(self.path) and not os.path.isdir(self.path):
                warn("not_a_file", Origin("dotenv", ".env", self.path), None)
            return
        defined: dict[str, str] = {}
        scope = ChainMap(os.environ.copy(), defined)
        for binding in parse_stream(io.StringIO(read_text(self.path))):
            text, line = binding.original
            if binding.error or (binding.key or "").lower().startswith("$env:"):
                self._refuse_if_ours(text, line)
            if binding.key is None:
                continue
            line += line_at(text, len(text) - len(text.lstrip())) - 1
            raw = "" if _ONLY_A_COMMENT.match(text) else (binding.value or "").strip()
            value = defined[binding.key] = _expand(raw, scope)
            origin = Origin("dotenv", binding.key, self.path)
            if self._is_ours(origin, line):
                name = names.fold(binding.key)
                yield Written(name, value.strip() or UNSET, origin, line, _shown(raw))

    def _refuse_if_ours(self, text: str, first_line: int) -> None:
        """Text that is not `NAME=value` is the gateway's business, unless it loses a setting."""
        for found in _ASSIGNED_NAME.finditer(text):
            if names.fold(found[1]) in self.names:
                line = first_line + line_at(text, found.start()) - 1
                where = describe(Origin("dotenv", found[1], self.path), line)
                raise ConfigError(
                    f"{where} cannot be read: expected NAME=value, "
                    "with every quote closed here and on the lines above"
                )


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

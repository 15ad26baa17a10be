"""What all sources share: choosing between names, checking values, and wording what is wrong.

A gateway's files hold its secrets. Only the value of one of our own settings is ever shown.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource

from stallwatch._config.names import Target, fold, nearest
from stallwatch._core.durations import parse_duration
from stallwatch._core.errors import ConfigError
from stallwatch._core.limits import Origin, shown
from stallwatch._core.text import one_line
from stallwatch._system.log import log


@dataclass(frozen=True)
class Entry:
    """A checked value on its way through pydantic-settings' merge."""

    value: object
    origin: Origin


class Written(NamedTuple):
    """A value as someone wrote it, under one of our names."""

    name: str
    """Folded."""
    value: object
    origin: Origin
    line: int | None = None
    shown: str | None = None
    """What an error says in place of the value, if that could hold another setting's text."""


UNSET = object()
"""The value of a name that is there but empty."""


class Source(PydanticBaseSettingsSource):
    """Gives an `Entry` for each field that it sets."""

    def __init__(self, settings_cls: type[BaseSettings], names: Mapping[str, Target]) -> None:
        super().__init__(settings_cls)
        self.names = names

    @abstractmethod
    def read(self) -> Iterable[Written]:
        """What is written under our names. Of two with one name, the later counts."""

    def __call__(self) -> dict[str, Any]:
        latest: dict[str, Written] = {}
        for written in self.read():
            earlier = latest.get(written.name, written)
            if earlier.value not in (written.value, UNSET):
                warn("duplicate", written.origin, written.line, ignored_line=earlier.line)
            latest[written.name] = written
        entries: dict[str, Entry] = {}
        for name, target in self.names.items():
            if name in latest and latest[name].value is not UNSET:
                entries.setdefault(target.field, self._check(latest[name], target))
        return entries

    def get_field_value(self, field: FieldInfo, field_name: str) -> tuple[Any, str, bool]:
        return self().get(field_name), field_name, False

    def _check(self, written: Written, target: Target) -> Entry:
        value = written.value
        try:
            if target.unit is not None:
                value = parse_duration(value, unit=target.unit)
            value = _adapter(self.settings_cls, target.field).validate_python(value)
        except ValidationError as error:
            why = error.errors()[0]["msg"].removeprefix("Value error, ")
        except ValueError as error:
            why = str(error)
        else:
            return Entry(value, written.origin)
        what = written.shown or shown(written.value)
        raise ConfigError(f"{describe(written.origin, written.line)} is {what}: {why}")


class Arguments(Source):
    """The keyword arguments of `Settings` and `Settings.load`."""

    def __init__(self, settings_cls: type[BaseSettings], arguments: Mapping[str, object]) -> None:
        super().__init__(settings_cls, {name: Target(name) for name in settings_cls.model_fields})
        self.arguments = arguments

    def read(self) -> Iterator[Written]:
        for name, value in self.arguments.items():
            if name not in self.names:
                meant = nearest(fold(name), self.names)
                help = f"did you mean {meant}?" if meant else f"it has {', '.join(self.names)}"
                raise ConfigError(f"Settings has no field {shown(name)}; {help}")
            yield Written(name, value, Origin("argument", name))


@cache
def _adapter(settings_cls: type[BaseSettings], field: str) -> TypeAdapter[Any]:
    return TypeAdapter(settings_cls.model_fields[field].rebuild_annotation())


def describe(origin: Origin, line: int | None) -> str:
    """The start of an error about one name: "config.yaml, line 3: agent.max_turns"."""
    name = one_line(origin.name)
    if origin.kind == "argument":
        return f"Settings argument {name}"
    if origin.kind == "environment":
        return f"The environment variable {name}"
    return f"{origin.path}, line {line}: {name}"


def warn(problem: str, origin: Origin, line: int | None, **fields: object) -> None:
    """Log `stallwatch.config.<problem>` about one name."""
    facts = {"key": one_line(origin.name), "source": origin.path or origin.kind, "line": line}
    known = {name: fact for name, fact in (facts | fields).items() if fact is not None}
    log("warning", f"config.{problem}", **known)

"""What all sources share: choosing between names, checking values, and wording what is wrong.

A gateway's files hold its secrets. Only the value of one of our own settings is ever shown.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError

from stallwatch._config.files import UNREADABLE
from stallwatch._config.names import SECTION, Target
from stallwatch._core.durations import parse_duration
from stallwatch._core.errors import ConfigError
from stallwatch._core.limits import Origin, shown
from stallwatch._core.text import one_line
from stallwatch._system.log import log

UNSET = object()  # The value of a name that is there but empty.


class Entry(NamedTuple):
    """A value under a folded name, and the place where it was written."""

    name: str
    value: object
    origin: Origin
    line: int | None = None
    shown: str | None = None  # What an error says instead, if the value could hold other text.

    def error(self, problem: str) -> ConfigError:
        place = {"argument": "Settings argument", "environment": "The environment variable"}
        where = place.get(self.origin.kind, f"{self.origin.path}, line {self.line}:")
        return ConfigError(f"{where} {one_line(self.origin.name)} {problem}")

    def place(self, prefix: str = "") -> dict[str, object]:
        """The fields of a warning that say where this is."""
        source = self.origin.path or self.origin.kind
        facts = {"key": self.origin.name, "source": source, "line": self.line}
        return {prefix + name: fact for name, fact in facts.items() if fact is not None}

    def warn(self, problem: str, **facts: object) -> None:
        log("warning", f"config.{problem}", **self.place(), **facts)

    def warn_of_unclear_name(self, idle: str, total: str) -> None:
        hint = f"Write {idle} for the longest silence, or {total} for the longest turn."
        self.warn("unclear_key", hint=hint)


def by_field(
    model: type[BaseModel], names: Mapping[str, Target], written: Iterable[Entry]
) -> dict[str, Entry]:
    """The checked entry for each field that one source sets. `names` has the strongest first."""
    latest: dict[str, Entry] = {}
    for entry in (entry for entry in written if entry.name in names):
        earlier = latest.get(entry.name, entry)
        if earlier.value not in (entry.value, UNSET):
            entry.warn("duplicate", **({"ignored_line": earlier.line} if earlier.line else {}))
        latest[entry.name] = entry
    entries: dict[str, Entry] = {}
    for name, target in names.items():
        if name not in latest or (entry := latest[name]).value is UNSET:
            continue
        if target.may_be_the_gateways:  # Then a value that we cannot read must not stop it.
            try:
                entries.setdefault(target.field, _checked(model, entry, target))
            except ConfigError:
                hint = f"Write a duration such as 30m, here or as {SECTION}.{target.field}."
                entry.warn("not_a_duration", hint=hint)
        elif entry.origin.path is None or UNREADABLE not in str(entry.value):
            entries.setdefault(target.field, _checked(model, entry, target))
        elif target.field == "retry_hint":  # A spoilt sentence is no reason not to start.
            entry.warn("not_utf8")
        else:
            raise entry.error("is not UTF-8: save the file as UTF-8")
    return entries


def _checked(model: type[BaseModel], entry: Entry, target: Target) -> Entry:
    try:
        value = parse_duration(entry.value, unit=target.unit) if target.unit else entry.value
        return entry._replace(value=_adapter(model, target.field).validate_python(value))
    except ValidationError as error:
        why = error.errors()[0]["msg"].removeprefix("Value error, ")
    except ValueError as error:
        why = str(error)
    raise entry.error(f"is {entry.shown or shown(entry.value)}: {why}")


@cache
def _adapter(model: type[BaseModel], field: str) -> TypeAdapter[Any]:
    return TypeAdapter(model.model_fields[field].rebuild_annotation())

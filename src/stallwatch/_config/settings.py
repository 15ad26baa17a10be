"""A supervisor's settings, and where each came from."""

import math
import os
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Annotated, Any, Self, Unpack

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator
from pydantic_settings import BaseSettings, InitSettingsSource, SettingsConfigDict

from stallwatch._config import names
from stallwatch._config.config_file import read_config_file
from stallwatch._config.entries import UNSET, Entry, by_field
from stallwatch._config.templates import read_templates
from stallwatch._config.variables import read_dotenv, read_environment
from stallwatch._core.catalogue import Templates
from stallwatch._core.durations import OFF_WORDS, Duration, parse_duration
from stallwatch._core.english import ENGLISH
from stallwatch._core.errors import ConfigError
from stallwatch._core.limits import ON, Count, Limits, LimitValues, Origin, Seconds, Switch, shown

# pydantic-settings asks the class for its sources, so `load` cannot hand it the path directly.
_loading: ContextVar[str | None] = ContextVar("stallwatch_config_path", default=None)


def _parse_hint(value: object) -> str:
    if value is None or value is False:
        return ""
    if not isinstance(value, str):
        raise ValueError("expected text, or off for none")
    return "" if value.strip().lower() in OFF_WORDS else value.strip()


def _parse_location(expected: str, value: object) -> str | None:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value in (None, 0):
        return None
    if not isinstance(value, str) or value.strip().lower() in ON:  # "yes" names no file.
        raise ValueError(f"expected {expected}, or off for none")
    return None if value.strip().lower() in {"", "0", *OFF_WORDS} else value


def _parse_store(value: object) -> str | None:
    return _parse_location("the path of a SQLite file, a redis:// URL", value)


def _parse_message_file(value: object) -> str | None:
    return _parse_location("the path of a YAML file", value)


def _parse_lease(value: object) -> float:
    if (seconds := parse_duration(value)) is None:
        raise ValueError("expected a duration such as 30s; a lease cannot be without limit")
    return seconds


class SettingValues(LimitValues, total=False):
    """What the constructor takes, which is more than the fields read as."""

    max_concurrent: int | str | None
    max_queued: int | str | None
    max_abandoned: int | str | None
    retry_hint: str | None
    config_hint: bool | str
    message_file: str | os.PathLike[str] | None
    store: str | os.PathLike[str] | None
    store_prefix: str
    lease_timeout: Duration
    record_retention: Duration


@dataclass
class _Provenance:
    """Left out of comparisons: settings with equal values are equal, wherever they were read."""

    entries: dict[str, Entry] = field(default_factory=dict, compare=False)
    path: str | None = field(default=None, compare=False)


class Settings(Limits, BaseSettings):
    """The limits that a supervisor's runs inherit, and the settings of the supervisor itself.

    `Settings(...)` reads its arguments, then the environment (`STALLWATCH_<FIELD>`).
    `Settings.load(path, ...)` also reads a config file. Both raise `ConfigError`.
    """

    # With `case_sensitive`, variables reach us as they were written. Their case is still ignored.
    model_config = SettingsConfigDict(frozen=True, extra="forbid", case_sensitive=True)

    max_concurrent: Count = None
    max_queued: Count = 10_000
    max_abandoned: Count = 256
    retry_hint: Annotated[str, BeforeValidator(_parse_hint)] = ENGLISH["retry_hint"]
    config_hint: Switch = True
    message_file: Annotated[str | None, BeforeValidator(_parse_message_file)] = None
    # Not in the repr, as a URL may have a password.
    store: Annotated[str | None, BeforeValidator(_parse_store)] = Field(default=None, repr=False)
    store_prefix: str = "stallwatch"
    lease_timeout: Annotated[float, BeforeValidator(_parse_lease)] = 30.0
    record_retention: Seconds = 30 * 86400.0

    _provenance: _Provenance = PrivateAttr(default_factory=_Provenance)

    def __init__(self, /, **arguments: Unpack[SettingValues]) -> None:
        try:
            checked: dict[str, Any] = _check_arguments(type(self), arguments)
            super().__init__(**checked)
        except ConfigError as error:
            message = str(error)
        else:
            self._provenance.path = _loading.get()
            _warn_of_late_warning(self)
            configured_templates(self)  # So that a mistake in that file shows now.
            return
        # Raised afresh, because the parsers' exceptions and frames hold the text of files that
        # are full of a gateway's secrets, and error reporters print both.
        raise ConfigError(message)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **arguments: Unpack[SettingValues]) -> Self:
        """Read the arguments, the environment, `.env` beside `path`, and its `agent:` section.

        The first of these to set a field wins. The config file must exist; `.env` need not.
        """
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ConfigError(f"The config file's path is {shown(path)}: expected a file name")
        token = _loading.set(os.path.expanduser(os.fsdecode(path)))
        try:
            return cls(**arguments)
        finally:
            _loading.reset(token)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: Any,
        env_settings: Any,
        dotenv_settings: Any,
        file_secret_settings: Any,
    ) -> tuple[Any, ...]:
        """pydantic-settings' hook: the sources that it merges, strongest first."""
        keys, variables = names.keys(cls.model_fields), names.variables(cls.model_fields)
        found = [by_field(cls, variables, read_environment(env_settings.env_vars, variables))]
        if (path := _loading.get()) is not None:
            dotenv = os.path.join(os.path.dirname(path), ".env")
            found.append(by_field(cls, variables, read_dotenv(dotenv, variables)))
            written = list(read_config_file(path, keys))
            found.append(by_field(cls, keys, written))
            _warn_of_unclear_keys(written, set(init_settings.init_kwargs).union(*found))
            for name, entry in (found[1] | found[0]).items():
                if name in found[2] and name not in init_settings.init_kwargs:
                    _warn_if_hidden(found[2][name], by=entry)
        return init_settings, *(InitSettingsSource(cls, entries) for entries in found)

    @model_validator(mode="wrap")
    @classmethod
    def _keep_origins(cls, merged: object, validate: Callable[[object], Self]) -> Self:
        entries = {}
        if isinstance(merged, dict):
            entries = {name: entry for name, entry in merged.items() if isinstance(entry, Entry)}
            merged = merged | {name: entry.value for name, entry in entries.items()}
        settings = validate(merged)
        settings._provenance.entries.update(entries)
        return settings


def _check_arguments(model: type[Settings], arguments: Mapping[str, object]) -> dict[str, Entry]:
    fields = {name: names.Target(name) for name in model.model_fields}
    for name in arguments:
        if name not in fields:
            meant = names.nearest(names.fold(name), fields)
            help = f"did you mean {meant}?" if meant else f"it has {', '.join(fields)}"
            raise ConfigError(f"Settings has no field {shown(name)}; {help}")
    entries = (Entry(name, value, Origin("argument", name)) for name, value in arguments.items())
    return by_field(model, fields, entries)


def _warn_of_unclear_keys(written: list[Entry], fields_set: set[str]) -> None:
    """Beside a limit that is set by its own name, such a key is taken to be the gateway's."""
    limits = ("idle_timeout", "total_timeout")
    if fields_set.isdisjoint(limits):
        for entry in written:
            if names.is_unclear(entry.name) and entry.value is not UNSET:
                entry.warn_of_unclear_name(*(f"{names.SECTION}.{limit}" for limit in limits))


def _warn_if_hidden(hidden: Entry, *, by: Entry) -> None:
    new, old = by.value, hidden.value
    if new == old or (isinstance(new, float) and isinstance(old, float) and math.isclose(new, old)):
        return
    # Text is left out, as a URL may have a password.
    are_numbers = all(isinstance(value, int | float | None) for value in (new, old))
    values = {"value": new, "hidden_value": old} if are_numbers else {}
    by.warn("hidden_value", **hidden.place("hidden_"), **values)


def _warn_of_late_warning(settings: Settings) -> None:
    entry, limit = settings._provenance.entries.get("idle_warning"), settings.idle_timeout
    if entry and limit and (settings.idle_warning or 0) >= limit:
        entry.warn("late_warning", value=entry.value, idle_timeout=limit)


def origins(settings: Settings) -> Mapping[str, Origin]:
    """For every field, where it was set or, for a default, where an operator would set it."""
    entries, path = settings._provenance.entries, settings._provenance.path

    def origin(name: str) -> Origin:
        if name in entries and entries[name].value == getattr(settings, name):
            return entries[name].origin
        if name in settings.model_fields_set:  # By `model_copy(update=...)`.
            return Origin("argument", name)
        return Origin("default", name if path is None else f"{names.SECTION}.{name}", path)

    return {name: origin(name) for name in type(settings).model_fields}


def store_location(settings: Settings) -> str | None:
    """`store`, with a relative path from a file taken as beside that file.

    A gateway and the command line then share one store, wherever each of them is started.
    """
    if settings.store is None or re.match(r"\s*[\w+.-]{2,}:|:memory:", settings.store):
        return settings.store
    return _beside_its_source(settings, "store")


def configured_templates(settings: Settings) -> Templates:
    """What `message_file` holds. Raises ConfigError."""
    return read_templates(settings.message_file and _beside_its_source(settings, "message_file"))


def _beside_its_source(settings: Settings, name: str) -> str:
    folder = os.path.dirname(origins(settings)[name].path or "")
    path: str = os.path.expanduser(getattr(settings, name))
    return os.path.join(folder, path)

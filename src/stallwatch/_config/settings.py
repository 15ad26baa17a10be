"""A supervisor's settings, and where each came from."""

import os
import re
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Annotated, Any, Self, Unpack

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidatorFunctionWrapHandler,
    model_validator,
)
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from stallwatch._config.config_file import ConfigFile
from stallwatch._config.names import SECTION
from stallwatch._config.source import Arguments, Entry
from stallwatch._config.variables import DotEnv, Environment
from stallwatch._core.durations import OFF_WORDS, Duration, parse_duration
from stallwatch._core.errors import ConfigError
from stallwatch._core.limits import Count, Limits, LimitValues, Origin, Seconds, shown

_SWITCH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)

# pydantic-settings asks the class for its sources, so `load` cannot hand it the path directly.
_loading: ContextVar[str | None] = ContextVar("stallwatch_config_path", default=None)


def _parse_switch(value: object) -> bool:
    if isinstance(value, str | int) and (word := str(value).strip().lower()) in _SWITCH:
        return _SWITCH[word]
    raise ValueError("expected true, yes, on or 1, or false, no, off or 0")


def _parse_hint(value: object) -> str:
    if value is None or value is False:
        return ""
    if not isinstance(value, str):
        raise ValueError("expected text, or off for none")
    return "" if value.strip().lower() in OFF_WORDS else value.strip()


def _parse_store(value: object) -> str | None:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None or value is False:
        return None
    if not isinstance(value, str):
        raise ValueError("expected the path of a SQLite file, a redis:// URL, or off for none")
    return None if value.strip().lower() in {"", "none", *OFF_WORDS} else value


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

    model_config = SettingsConfigDict(frozen=True, extra="forbid")

    max_concurrent: Count = None
    max_queued: Count = 10_000
    max_abandoned: Count = 256
    retry_hint: Annotated[str, BeforeValidator(_parse_hint)] = (
        "Send your message again to retry, or use /reset to start a fresh session."
    )
    config_hint: Annotated[bool, BeforeValidator(_parse_switch)] = True
    # Not in the repr, as a URL may have a password.
    store: Annotated[str | None, BeforeValidator(_parse_store)] = Field(default=None, repr=False)
    store_prefix: str = "stallwatch"
    lease_timeout: Annotated[float, BeforeValidator(_parse_lease)] = 30.0
    record_retention: Seconds = 30 * 86400.0

    _provenance: _Provenance = PrivateAttr(default_factory=_Provenance)

    def __init__(self, /, **arguments: Unpack[SettingValues]) -> None:
        try:
            checked: dict[str, Any] = Arguments(type(self), arguments)()
            super().__init__(**checked)
        except ConfigError as error:
            message = str(error)
        else:
            self._provenance.path = _loading.get()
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
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """pydantic-settings' hook: the sources, strongest first."""
        sources = (init_settings, Environment(cls))
        if (path := _loading.get()) is None:
            return sources
        dotenv = os.path.join(os.path.dirname(path), ".env")
        return (*sources, DotEnv(cls, dotenv), ConfigFile(cls, path))

    @model_validator(mode="wrap")
    @classmethod
    def _keep_origins(cls, merged: object, validate: ValidatorFunctionWrapHandler) -> Self:
        entries = {}
        if isinstance(merged, dict):
            entries = {name: entry for name, entry in merged.items() if isinstance(entry, Entry)}
            merged = merged | {name: entry.value for name, entry in entries.items()}
        settings: Self = validate(merged)
        settings._provenance.entries.update(entries)
        return settings


def origins(settings: Settings) -> Mapping[str, Origin]:
    """For every field, where it was set or, for a default, where an operator would set it."""
    entries, path = settings._provenance.entries, settings._provenance.path

    def origin(name: str) -> Origin:
        if name in entries and entries[name].value == getattr(settings, name):
            return entries[name].origin
        if name in settings.model_fields_set:  # By `model_copy(update=...)`.
            return Origin("argument", name)
        return Origin("default", name if path is None else f"{SECTION}.{name}", path)

    return {name: origin(name) for name in type(settings).model_fields}


def store_location(settings: Settings) -> str | None:
    """`store`, with a relative path from a file taken as beside that file.

    A gateway and the command line then share one store, wherever each of them is started.
    """
    if settings.store is None or re.match(r"\s*[\w+.-]{2,}:|:memory:", settings.store):
        return settings.store
    folder = os.path.dirname(origins(settings)["store"].path or "")
    return os.path.join(folder, os.path.expanduser(settings.store))

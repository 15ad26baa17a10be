"""What a command works with: the settings, the store and a supervisor's engine."""

import asyncio
import os
from collections.abc import Callable

import platformdirs

from stallwatch._cli.console import Console
from stallwatch._cli.exits import Refusal
from stallwatch._cli.signals import Signals
from stallwatch._cli.text import quoted, setting_name
from stallwatch._config import Settings, origins
from stallwatch._core.outcome import Event
from stallwatch._sharing.sharing import Sharing
from stallwatch._store import ACTIVE, Row, Store
from stallwatch._supervisor.engine import Engine, configured_store
from stallwatch._system.services import Services

_DEFAULT_CONFIG = "config.yaml"


class Context:
    """Raises `ConfigError`. The store is not touched until a command asks for it."""

    def __init__(self, config: str | None, console: Console, signals: Signals) -> None:
        self.console, self.signals, self._config = console, signals, config
        self.config_file = config or _DEFAULT_CONFIG
        """Where an operator would put a setting. It need not exist."""
        if config is None and os.path.lexists(_DEFAULT_CONFIG):
            config = _DEFAULT_CONFIG
        self.settings = Settings() if config is None else Settings.load(config)
        self.origins = origins(self.settings)
        if self.origins["store"].kind == "default":
            folder = platformdirs.user_state_dir("stallwatch", appauthor=False)
            store = os.path.join(folder, "stallwatch.db")
            self.settings = self.settings.model_copy(update={"store": store})
        self.on_event: Callable[[Event], None] = lambda event: None
        self._engine: Engine | None = None

    async def aclose(self) -> None:
        if self._engine is not None:
            await self._engine.shutdown(0.0)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            store = configured_store(self.settings)
            self._engine = Engine(Services(), self.settings, store, lambda e: self.on_event(e))
            if self._engine.sharing is not None:  # A command touches only what it was asked about.
                self._engine.sharing.lookout.stop_sweeping()
        return self._engine

    @property
    def sharing(self) -> Sharing:
        if (sharing := self.engine.sharing) is None:
            setting = setting_name(self.origins["store"])
            raise Refusal(f"There are no records, as {setting} turns the store off.")
        return sharing

    @property
    def store(self) -> Store:
        return self.sharing.store

    async def last_run(self, session: str) -> Row | None:
        """The session's record, reaped first if that is due. Other sessions are left alone."""
        row = await self.store.records.latest(session)
        if row is None or row.state != ACTIVE:
            return row
        # This process must not exit between the SIGTERM and the SIGKILL of a run.
        with self.signals.handled_by(lambda _: None):
            await self.sharing.reap_one(row)
        if self.signals.received:
            raise asyncio.CancelledError
        return await self.store.records.latest(session)

    def unknown(self, session: str) -> Refusal:
        return Refusal(f"No session is named {quoted(session)}. See: {self.command('status')}")

    def command(self, *words: str, session: str | None = None) -> str:
        """A command line to suggest, which uses the same config file as this one."""
        config = [] if self._config is None else ["--config", self._config]
        name = [] if session is None else ["--", session] if session[:1] == "-" else [session]
        return " ".join(map(quoted, ["stallwatch", *words, *config, *name]))

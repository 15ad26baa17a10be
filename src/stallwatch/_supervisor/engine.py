"""A supervisor once it has an event loop: where the packages are wired together."""

import asyncio
import itertools
import os
from collections.abc import Mapping
from functools import lru_cache, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from stallwatch._config import Settings, origins, read_templates, store_location
from stallwatch._core.catalogue import Templates
from stallwatch._core.english import ENGLISH
from stallwatch._core.limits import CONFIRM_TIME, Plan, chosen
from stallwatch._core.stats import Stats
from stallwatch._run.blocked_loop import BlockedLoopJudge
from stallwatch._run.execution import Execution, execution_of
from stallwatch._run.log_lines import LogLines
from stallwatch._run.observers import (
    FOR_NOTIFY,
    FOR_NOTIFY_WHILE_OBSERVING,
    FOR_ON_EVENT,
    EventSender,
    NoticeSender,
    Observers,
)
from stallwatch._run.state import RunState
from stallwatch._sessions.lock import Lease, SessionLock, lock_of
from stallwatch._sessions.sessions import Sessions
from stallwatch._sessions.turn import Turn
from stallwatch._sessions.waiter import IfBusy
from stallwatch._store import Store, open_store
from stallwatch._supervisor.arguments import RunOptions, check_if_busy, check_options, session_name
from stallwatch._system.callbacks import Callback
from stallwatch._system.log import wait_for_the_log
from stallwatch._system.services import Services
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.tracker import belongs_to
from stallwatch._workers.base import Worker

if TYPE_CHECKING:
    from stallwatch._sharing.sharing import Sharing

_NO_METADATA: Mapping[str, Any] = MappingProxyType({})


def configured_store(settings: Settings) -> Store | None:
    location = store_location(settings)
    return open_store(location, settings.store_prefix) if location else None


class Engine:
    def __init__(
        self, services: Services, settings: Settings, store: Store | None, on_event: Callback | None
    ) -> None:
        self.services, self.settings = services, settings
        self.templates: Templates = ()
        self.pid = os.getpid()
        self.name = os.urandom(6).hex()
        self.observers = Observers(LogLines(services.clock))
        if on_event is not None:
            self.observers = self.observers.plus(EventSender(services, on_event, FOR_ON_EVENT))
        self.sharing: Sharing | None = None
        if store is not None:
            from stallwatch._sharing import sharing

            services.store_files = store.files
            self.sharing = sharing.Sharing(services, settings, store, self.name)
        self.sessions = Sessions(services, settings, on_event, self.sharing)
        services.monitor.while_blocked(BlockedLoopJudge(services, self.sessions.roster.runs))
        self._numbers = itertools.count(1)
        self._plan = lru_cache(maxsize=256)(partial(_make_plan, settings))

    def submit(self, worker: Worker, options: RunOptions, *, caller_waits: bool = False) -> Turn:
        if options:
            check_options(options)
        session, parent = options.get("session"), options.get("parent")
        if_busy = options.get("if_busy", "queue")
        name = None if session is None else session_name(session)
        lock = lock_of(session) if isinstance(session, Lease) else None
        if lock is not None and lock.room is not self.sessions.room:
            raise ValueError("the lease belongs to another Supervisor")
        if parent and (above := execution_of(parent)) and above.services is not self.services:
            raise ValueError("the parent belongs to another Supervisor")
        if caller_waits and name is not None and if_busy != "reject":
            self.sessions.refuse_deadlock(name, lock)
        return self.sessions.admit_run(self._new_run(worker, name, options), lock, parent, if_busy)

    def _new_run(self, worker: Worker, session: str | None, options: RunOptions) -> Execution:
        limits, metadata = options.get("limits"), options.get("metadata")
        overrides = () if limits is None else tuple(chosen(limits).items())
        messages = options.get("messages")
        templates = self.templates + (() if messages is None else read_templates(messages))
        plan, observers = self._plan(overrides, worker.handshake, templates), self.observers
        if (notify := options.get("notify")) is not None:
            kinds = FOR_NOTIFY_WHILE_OBSERVING if plan.limits.observe_only else FOR_NOTIFY
            observers = observers.plus(NoticeSender(self.services, notify, kinds))
        run_id = f"{self.name}-{next(self._numbers)}"
        journal = Journal(self.services.clock.now, plan.scope_limits, run_id, belongs_to)
        state, services = RunState(journal, worker.handshake), self.services
        pauses = services.monitor.pauses
        metadata = _NO_METADATA if metadata is None else dict(metadata)
        return Execution(
            services, run_id, session, plan, journal, state, worker, observers, pauses, metadata
        )

    def stats(self) -> Stats:
        roster = self.sessions.roster
        running, store_ok = roster.running, self.sharing is None or self.sharing.is_working
        queued = max(len(roster.unfinished) - running, 0)  # The loop may be between the two.
        return Stats(running, queued, len(roster.abandoned), self.sessions.is_accepting, store_ok)

    def request_lock(self, session: str, if_busy: IfBusy) -> SessionLock:
        if not isinstance(session, str):
            raise TypeError(f"session must be a str, not {type(session).__name__}")
        check_if_busy(if_busy)
        if if_busy != "reject":
            self.sessions.refuse_deadlock(session, None)
        return self.sessions.admit_lock(self._plan((), False, self.templates), session, if_busy)

    async def cancel(self, session: str) -> bool:
        inside = self.sessions.holds_caller(session)
        ended, runs = self.sessions.cancel(session)
        if self.sharing is not None:
            request = self.sharing.cancel_elsewhere(session)
            if not inside and (tickets := await asyncio.shield(request)):
                ended = True
                await self.sharing.wait_gone(session, tickets)
        for run in () if inside else runs:
            await run.wait()
        return ended

    async def shutdown(self, drain: float) -> None:
        now = self.services.real_clock.now
        due = now() + drain + self.settings.stop_budget
        self.sessions.close(drain)
        await self.sessions.empty.wait()
        wait_for_the_log()
        await self.services.callbacks.close(CONFIRM_TIME / 4)
        if self.sharing is not None:
            # A store that hangs may have used up most of the budget already.
            spare = max(due - now(), CONFIRM_TIME / 5)
            await self.sharing.close(min(spare, CONFIRM_TIME) / 2)


def _make_plan(
    settings: Settings,
    overrides: tuple[tuple[str, Any], ...],
    handshake: bool,
    templates: Templates,
) -> Plan:
    return Plan(
        settings,
        origins(settings),
        dict(overrides),
        handshake=handshake,
        templates=templates,
        retry_hint=None if settings.retry_hint == ENGLISH["retry_hint"] else settings.retry_hint,
        config_hint=settings.config_hint,
    )

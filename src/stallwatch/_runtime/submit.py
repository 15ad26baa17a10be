"""From the arguments of `run`, `start` and `lock` to a run or a lease on its way."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType, MappingProxyType
from typing import Any, TypedDict, get_args

from stallwatch._core.lifecycle import Reason
from stallwatch._core.limits import Limits
from stallwatch._core.outcome import Event
from stallwatch._runtime.admission import IfBusy
from stallwatch._runtime.children import Tie
from stallwatch._runtime.engine import Engine
from stallwatch._runtime.leases import Holder, Lease
from stallwatch._runtime.runner import Runner
from stallwatch._tracking.tracker import CURRENT, NO_TRACKER, Tracker
from stallwatch._workers.base import Worker
from stallwatch._workers.process import Command, ProcessWorker
from stallwatch._workers.task import TaskWorker
from stallwatch._workers.thread import ThreadWorker

_IF_BUSY = get_args(IfBusy)
_NO_METADATA: Mapping[str, Any] = MappingProxyType({})


class RunOptions(TypedDict, total=False):
    session: str | Lease | None
    limits: Limits | None
    notify: Callable[[Event], object] | None
    if_busy: IfBusy
    parent: Tracker | None
    metadata: Mapping[str, Any] | None


def submit(
    engine: Engine,
    agent: object,
    args: tuple[Any, ...],
    session: str | Lease | None,
    limits: Limits | None,
    notify: Callable[[Event], object] | None,
    if_busy: IfBusy,
    parent: Tracker | None,
    metadata: Mapping[str, Any] | None,
    *,
    caller_waits: bool,
) -> Runner:
    worker = _worker_for(engine, agent, args)
    _check_options(limits, notify, if_busy, parent, metadata)
    name = None if session is None else session_name(session)
    holder = session._holder if isinstance(session, Lease) else None
    above = None if parent is None else parent._runner
    for what, other in (("lease", holder), ("parent", above)):
        if other is not None and other.engine is not engine:
            raise ValueError(f"the {what} belongs to another Supervisor")
    if caller_waits and name is not None and if_busy != "reject":
        _refuse_deadlock(engine, name, holder)

    plan = engine.plan(limits, worker.handshake)
    copied = _NO_METADATA if metadata is None else dict(metadata)
    runner = Runner(engine, plan, worker, name, notify, copied)
    engine.runs[runner] = None
    is_child = parent is not None and parent is not NO_TRACKER
    if holder is not None and not holder.held:
        runner.end(Reason.EVICTED)
    elif engine.closed:
        runner.end(Reason.CLOSED)
    elif is_child and (above is None or not above.is_going):
        runner.end(Reason.PARENT)
    elif engine.abandoned and engine.too_many_abandoned():
        runner.end(Reason.OVERLOADED)
    else:
        runner.holder = holder
        runner.entry = engine.ledger.entry(runner) if engine.ledger else None
        if above is not None:
            runner.tie = Tie(above, runner)
        engine.admit(runner, holder.runs if holder else None, if_busy)
    return runner


def request_lease(engine: Engine, session: str, if_busy: IfBusy) -> Holder:
    if not isinstance(session, str):
        raise TypeError(f"session must be a str, not {type(session).__name__}")
    _check_options(None, None, if_busy, None, None)
    if if_busy != "reject":
        _refuse_deadlock(engine, session, None)
    holder = Holder(engine, session)
    if engine.closed:
        holder.end(Reason.CLOSED)
    else:
        engine.admit(holder, None, if_busy)
    return holder


def session_name(session: object) -> str:
    if isinstance(session, str):
        return session
    if isinstance(session, Lease):
        return session.session
    raise TypeError(f"session must be a str or a lease, not {type(session).__name__}")


def enclosing_runs(engine: Engine) -> list[Runner]:
    """The unfinished run that this is called in, and those it is a child of."""
    runs, runner = [], CURRENT.get()._runner
    while runner is not None and runner.engine is engine and runner.outcome is None:
        runs.append(runner)
        runner = runner.tie.parent if runner.tie else None
    return runs


def _refuse_deadlock(engine: Engine, session: str, lease: Holder | None) -> None:
    if (line := engine.sessions.get(session)) is None:
        return
    if any(run.session == session for run in enclosing_runs(engine)):
        raise RuntimeError(
            f"session {session!r} is held by the run that this is called in, so waiting for it "
            "would never end; leave `session` out, and pass parent=current() for a child run"
        )
    task = asyncio.current_task()
    if lease is None and any(isinstance(h, Holder) and h.task is task for h in line.holders):
        raise RuntimeError(
            f"session {session!r} is locked by this task, so waiting for it would never end; "
            "inside lock(), pass session=lease"
        )


def _worker_for(engine: Engine, agent: object, args: tuple[Any, ...]) -> Worker:
    if type(agent) is FunctionType and agent.__code__.co_flags & inspect.CO_COROUTINE:
        return TaskWorker(agent, args)  # The usual case, without the cost of all that follows.
    if isinstance(agent, Command):
        if args:
            raise TypeError("a Command takes no further arguments; put them in its argv")
        return ProcessWorker(agent)
    if isinstance(agent, Worker):  # The command line makes its own.
        return agent
    if inspect.iscoroutine(agent):
        if inspect.getcoroutinestate(agent) == inspect.CORO_CREATED:
            agent.close()
        raise TypeError("pass run(agent, *args), not the coroutine object agent(*args)")
    if not callable(agent):
        raise TypeError(f"agent must be a callable or a Command, not {type(agent).__name__}")
    target: Any = agent
    while isinstance(target, partial):
        target = target.func
    if not inspect.isroutine(target):
        target = type(target).__call__
    if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
        raise TypeError("agent is a generator function; pass a function that consumes it")
    if inspect.iscoroutinefunction(agent) or inspect.iscoroutinefunction(target):
        return TaskWorker(agent, args)
    return ThreadWorker(agent, args, engine.pool)


def _check_options(
    limits: object, notify: object, if_busy: object, parent: object, metadata: object
) -> None:
    if if_busy not in _IF_BUSY:
        raise ValueError(f"if_busy must be 'queue', 'reject' or 'replace', not {if_busy!r}")
    if limits is not None and not isinstance(limits, Limits):
        raise TypeError(f"limits must be a Limits, not {type(limits).__name__}")
    if notify is not None and not callable(notify):
        raise TypeError(f"notify must be callable, not {type(notify).__name__}")
    if parent is not None and not isinstance(parent, Tracker):
        raise TypeError(f"parent must be current() of the parent run, not {type(parent).__name__}")
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")

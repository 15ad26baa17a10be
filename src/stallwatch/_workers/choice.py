"""Which worker runs which kind of agent."""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from stallwatch._workers.base import Worker
from stallwatch._workers.buffer import ItemBuffer
from stallwatch._workers.command_stream import CommandStreamWorker
from stallwatch._workers.generator import GeneratorWorker
from stallwatch._workers.isolated.function import Isolated
from stallwatch._workers.isolated.worker import IsolatedWorker
from stallwatch._workers.process.command import Command
from stallwatch._workers.process.worker import ProcessWorker
from stallwatch._workers.task import TaskWorker
from stallwatch._workers.thread import ThreadWorker

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


def worker_for(agent: object, args: tuple[Any, ...]) -> Worker:
    if type(agent) is FunctionType:  # The usual cases, without the cost of all that follows.
        if (flags := agent.__code__.co_flags) & inspect.CO_COROUTINE:
            return TaskWorker(agent, args)
        if not flags & _GENERATOR and not vars(agent):  # An attribute may mark it as async.
            return ThreadWorker(agent, args)
    if isinstance(agent, Isolated):
        return IsolatedWorker(agent, args)
    _check(agent, args, "run")
    if isinstance(agent, Command):
        return ProcessWorker(agent)
    assert callable(agent)
    if _is(inspect.isgeneratorfunction, agent) or _is(inspect.isasyncgenfunction, agent):
        raise TypeError("agent is a generator function; use stream() to read its items")
    return (TaskWorker if _is(inspect.iscoroutinefunction, agent) else ThreadWorker)(agent, args)


def stream_worker_for(agent: object, args: tuple[Any, ...], buffer: ItemBuffer) -> Worker:
    if isinstance(agent, Isolated):
        raise TypeError("an Isolated function gives one value and cannot be streamed; use run()")
    _check(agent, args, "stream")
    if isinstance(agent, Command):
        return CommandStreamWorker(agent, buffer)
    assert callable(agent)
    is_async = _is(inspect.isasyncgenfunction, agent) or _is(inspect.iscoroutinefunction, agent)
    return GeneratorWorker(agent, args, buffer, is_async)


def _check(agent: object, args: tuple[Any, ...], method: str) -> None:
    if isinstance(agent, Command):
        if args:
            raise TypeError("a Command takes no further arguments; put them in its argv")
    elif inspect.iscoroutine(agent):
        if inspect.getcoroutinestate(agent) == inspect.CORO_CREATED:
            agent.close()
        raise TypeError(f"pass {method}(agent, *args), not the coroutine object agent(*args)")
    elif inspect.isgenerator(agent) or inspect.isasyncgen(agent):
        raise TypeError("pass stream(agent, *args), not the generator object agent(*args)")
    elif not callable(agent):
        raise TypeError(f"agent must be a callable or a Command, not {type(agent).__name__}")


def _is(kind: Callable[[Any], bool], agent: object) -> bool:
    """Whether the agent is of that kind, or the function behind a partial or an object is."""
    target = agent
    while isinstance(target, partial):
        target = target.func
    return kind(agent) or kind(target if inspect.isroutine(target) else type(target).__call__)

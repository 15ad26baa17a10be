"""Which worker runs which kind of agent."""

import inspect
from functools import partial
from types import FunctionType
from typing import Any

from stallwatch._workers.base import Worker
from stallwatch._workers.process.command import Command
from stallwatch._workers.process.worker import ProcessWorker
from stallwatch._workers.task import TaskWorker
from stallwatch._workers.thread import ThreadWorker


def worker_for(agent: object, args: tuple[Any, ...]) -> Worker:
    if type(agent) is FunctionType and agent.__code__.co_flags & inspect.CO_COROUTINE:
        return TaskWorker(agent, args)  # The usual case, without the cost of all that follows.
    if isinstance(agent, Command):
        if args:
            raise TypeError("a Command takes no further arguments; put them in its argv")
        return ProcessWorker(agent)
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
    return ThreadWorker(agent, args)

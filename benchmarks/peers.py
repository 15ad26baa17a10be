"""Each way to put a limit on an agent, behind one signature.

`await supervise(work)` returns, or raises TimeoutError. `work(touch)` is a plain function
or a coroutine function, and calls `touch()` when it makes progress. A peer that counts wall-clock
time ignores that.
"""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypedDict

import structlog

import stallwatch

from . import poll_loop

Touch = Callable[[], None]
Work = Callable[[Touch], Any]
Supervise = Callable[[Any], Awaitable[object]]


def filter_logging() -> None:
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))


def _ignore() -> None:
    pass


def _awaitable(work: Work, touch: Touch) -> Awaitable[object]:
    return work(touch) if inspect.iscoroutinefunction(work) else asyncio.to_thread(work, touch)


def with_stallwatch(limit: float) -> Supervise:
    supervisor = stallwatch.Supervisor(stallwatch.Settings(idle_timeout=limit))

    def touch() -> None:
        stallwatch.current().touch()

    async def supervise(work: Work | stallwatch.Command) -> object:
        if isinstance(work, stallwatch.Command):
            outcome = await supervisor.run(work)
        else:
            outcome = await supervisor.run(work, touch)
        if outcome.state == "timed_out":
            raise TimeoutError
        return outcome.value

    return supervise


def with_poll_loop(limit: float) -> Supervise:
    def supervise(work: Work) -> Awaitable[object]:
        def in_thread(activity: poll_loop.Activity) -> object:
            return work(activity.touch)

        async def in_task(activity: poll_loop.Activity) -> object:
            return await work(activity.touch)

        agent = in_task if inspect.iscoroutinefunction(work) else in_thread
        return poll_loop.supervise(agent, limit)

    return supervise


def with_wait_for(limit: float) -> Supervise:
    return lambda work: asyncio.wait_for(asyncio.ensure_future(_awaitable(work, _ignore)), limit)


class _GraphState(TypedDict):
    work: Any


def with_langgraph(limit: float) -> Supervise:
    from langgraph.errors import NodeTimeoutError
    from langgraph.graph import START, StateGraph
    from langgraph.runtime import Runtime
    from langgraph.types import TimeoutPolicy

    async def node(state: _GraphState, runtime: Runtime) -> None:
        await _awaitable(state["work"], runtime.heartbeat)

    builder = StateGraph(_GraphState).add_node(node, timeout=TimeoutPolicy(idle_timeout=limit))
    graph = builder.add_edge(START, "node").compile()

    async def supervise(work: Work) -> object:
        try:
            return await graph.ainvoke({"work": work})
        except NodeTimeoutError:
            raise TimeoutError from None

    return supervise


def with_pebble(limit: float) -> Supervise:
    import multiprocessing

    from pebble import concurrent

    in_process = concurrent.process(timeout=limit, context=multiprocessing.get_context("fork"))
    return lambda work: asyncio.wrap_future(in_process(work)(_ignore))


def with_func_timeout(limit: float) -> Supervise:
    from func_timeout import FunctionTimedOut, func_timeout

    callers = ThreadPoolExecutor(100)  # It blocks its caller, so each call needs a thread.

    def call(work: Work) -> object:
        try:
            return func_timeout(limit, work, (_ignore,))
        except FunctionTimedOut:
            raise TimeoutError from None

    return lambda work: asyncio.wrap_future(callers.submit(call, work))


class Peer(NamedTuple):
    make: Callable[[float], Supervise]
    kinds: tuple[str, ...]
    """The kinds of agent that it can run, the one that the fault matrix prefers first."""


PEERS = {
    "stallwatch": Peer(with_stallwatch, ("command", "sync", "async")),
    "poll loop": Peer(with_poll_loop, ("async", "sync")),
    "wait_for": Peer(with_wait_for, ("async", "sync")),
    "LangGraph": Peer(with_langgraph, ("async", "sync")),
    "Pebble": Peer(with_pebble, ("sync",)),
    "func-timeout": Peer(with_func_timeout, ("sync",)),
}

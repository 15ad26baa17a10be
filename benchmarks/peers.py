"""Each way to put a limit on an agent, behind one signature.

`await supervise(work)` returns, or raises TimeoutError. `work(touch)` is a plain function
or a coroutine function, and calls `touch()` when it makes progress. A peer that counts wall-clock
time ignores that. Each takes its limit, and perhaps options that suit it to one fault.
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
from .faults.agents import Touch

Work = Callable[[Touch], Any]
Supervise = Callable[[Any], Awaitable[object]]


def filter_logging() -> None:
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))


def _ignore() -> None:
    pass


def _awaitable(work: Work, touch: Touch) -> Awaitable[object]:
    return work(touch) if inspect.iscoroutinefunction(work) else asyncio.to_thread(work, touch)


def _to_its_end(work: Work, touch: Touch) -> object:
    """For a peer with no event loop. A coroutine gets one of its own."""
    return asyncio.run(work(touch)) if inspect.iscoroutinefunction(work) else work(touch)


def with_stallwatch(limit: float, *, isolated: bool = False, **settings: Any) -> Supervise:
    supervisor = stallwatch.Supervisor(stallwatch.Settings(idle_timeout=limit, **settings))

    def touch() -> None:
        stallwatch.current().touch()

    async def supervise(work: Work | stallwatch.Command) -> object:
        if isinstance(work, stallwatch.Command):
            outcome = await supervisor.run(work)
        else:
            outcome = await supervisor.run(stallwatch.Isolated(work) if isolated else work, touch)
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
    goes_on: bool


def with_langgraph(limit: float, *, attempts: int = 1, recursion_limit: int = 0) -> Supervise:
    """With a `recursion_limit`, the graph runs `work` again for as long as that gives True."""
    from langgraph.errors import GraphRecursionError, NodeTimeoutError
    from langgraph.graph import END, START, StateGraph
    from langgraph.runtime import Runtime
    from langgraph.types import RetryPolicy, TimeoutPolicy

    async def node(state: _GraphState, runtime: Runtime) -> dict[str, object]:
        return {"goes_on": await _awaitable(state["work"], runtime.heartbeat)}

    retry = RetryPolicy(initial_interval=0, jitter=False, max_attempts=attempts)
    builder = StateGraph(_GraphState).add_node(
        node, timeout=TimeoutPolicy(idle_timeout=limit), retry_policy=retry
    )
    if recursion_limit:
        builder.add_conditional_edges("node", lambda state: "node" if state["goes_on"] else END)
    graph = builder.add_edge(START, "node").compile()
    config: Any = {"recursion_limit": recursion_limit} if recursion_limit else None

    async def supervise(work: Work) -> object:
        try:
            return await graph.ainvoke({"work": work}, config)
        except (NodeTimeoutError, GraphRecursionError):
            raise TimeoutError from None

    return supervise


def with_pebble(limit: float) -> Supervise:
    import multiprocessing

    from pebble import concurrent

    in_process = concurrent.process(timeout=limit, context=multiprocessing.get_context("fork"))
    return lambda work: asyncio.wrap_future(in_process(_to_its_end)(work, _ignore))


def with_func_timeout(limit: float) -> Supervise:
    from func_timeout import FunctionTimedOut, func_timeout

    callers = ThreadPoolExecutor(100)  # It blocks its caller, so each call needs a thread.

    def call(work: Work) -> object:
        try:
            return func_timeout(limit, _to_its_end, (work, _ignore))
        except FunctionTimedOut:
            raise TimeoutError from None

    return lambda work: asyncio.wrap_future(callers.submit(call, work))


class Peer(NamedTuple):
    make: Callable[..., Supervise]
    kinds: tuple[str, ...]
    """The forms of agent that it can run, the one that suits it best first."""
    has_tasks: bool = True


PEERS = {
    "stallwatch": Peer(with_stallwatch, ("command", "sync", "async")),
    "poll loop": Peer(with_poll_loop, ("async", "sync")),
    "wait_for": Peer(with_wait_for, ("async", "sync")),
    "LangGraph": Peer(with_langgraph, ("step", "langchain", "async", "sync")),
    "Pebble": Peer(with_pebble, ("sync", "async"), has_tasks=False),
    "func-timeout": Peer(with_func_timeout, ("sync", "async"), has_tasks=False),
}

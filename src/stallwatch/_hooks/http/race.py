"""Asking again, and keeping the first request open. Whichever has content first is the reply.

An *attempt* is a library's way to send one request, hold its reply until there is content, and
give the response. If its exchange has lost by then, it closes the response and raises. The first
attempt is made where the caller is. Only a second one gets a task or a thread.
"""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import TypeVar

from stallwatch._hooks.http.exchange import Exchange
from stallwatch._patching import contain_faults, post, start_thread

R = TypeVar("R")


def first_reply(first: Exchange, attempt: Callable[[Exchange], R]) -> R:
    if not first.is_safe_to_repeat:
        return attempt(first)
    context, reply = copy_context(), Future[R]()

    def ask_again() -> None:
        # Without a socket to shut down, the caller could not be freed to take the second reply.
        if first.socket() is not None and (second := first.rival()) is not None:
            try:
                reply.set_result(context.run(attempt, second))
            except BaseException as error:
                reply.set_exception(error)

    def start() -> None:
        with contain_faults("http"):
            start_thread("hedge", ask_again)

    first.when_slow = start
    try:
        return attempt(first)
    except Exception:
        if not first.has_lost:
            raise
    return reply.result()


async def first_reply_async(
    first: Exchange,
    attempt: Callable[[Exchange], Awaitable[R]],
    close: Callable[[R], Awaitable[object]],
) -> R:
    caller = asyncio.current_task() if asyncio._get_running_loop() else None
    if caller is None or not first.is_safe_to_repeat:
        return await attempt(first)
    loop, context, cancels = caller.get_loop(), copy_context(), caller.cancelling()
    again: list[asyncio.Task[R]] = []

    async def ask(second: Exchange) -> R:
        return await attempt(second)

    def ask_again() -> None:
        if (second := first.rival()) is not None:
            # Not `create_task`: this is no work of the agent's, and must not begin eagerly.
            again.append(task := asyncio.Task(ask(second), loop=loop, context=context))
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
            first.give_up, second.give_up = caller.cancel, task.cancel

    first.when_slow = lambda: post(loop, ask_again)
    try:
        try:
            return await attempt(first)
        except (Exception, asyncio.CancelledError):
            if not first.has_lost:
                raise
            if caller.uncancel() > cancels:
                # Our cancellation may have replaced one of anyio's, which comes again at a wait.
                await asyncio.sleep(0)
                raise
        return await again[0]
    except BaseException:
        # The caller has been cancelled, and may have won a reply that it will not take.
        for task in again if first.has_lost else ():
            if not task.cancel() and not task.cancelled() and task.exception() is None:
                await close(task.result())
        raise

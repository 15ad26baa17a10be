"""MCP: a call of a tool is a tool span, and the server's notifications are its progress."""

import asyncio
import importlib
import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context, copy_context
from types import ModuleType
from typing import Any

from stallwatch._core.errors import Stalled
from stallwatch._hooks.frameworks import CallFailed, open_tools
from stallwatch._patching import Patches, contain_faults, in_run, working_for_run
from stallwatch._tracking.tracker import Tracker

# The error with which a server asks that the person first consent on a web page.
_URL_ELICITATION_REQUIRED = -32042

_cancellations: set[asyncio.Task[None]] = set()  # The loop itself holds a task only weakly.


def install(module: ModuleType, patches: Patches) -> None:
    if module.__name__.endswith("dispatcher"):
        patches.wrap(module.JSONRPCDispatcher, "send_raw_request", _send)
        patches.wrap(module.JSONRPCDispatcher, "notify", _send)
        return
    if "progress_callback" not in inspect.signature(module.ClientSession.call_tool).parameters:
        raise TypeError("ClientSession.call_tool() takes no progress_callback")
    patches.wrap(module.ClientSession, "call_tool", _call_tool)
    if hasattr(module.ClientSession, "_receive_loop"):  # MCP 2 cancels a request by itself.
        patches.wrap(module.ClientSession, "send_request", _send_request, only_in_run=True)


async def _send_request(send: Any, session: Any, args: Any, kwargs: Any) -> Any:
    request_id = session._request_id
    try:
        return await send(*args, **kwargs)
    except asyncio.CancelledError:
        with contain_faults("mcp"):
            # The protocol forbids it for this one request.
            if args[0].root.method != "initialize":
                _cancellations.add(task := Context().run(_cancel_soon, session, request_id))
                task.add_done_callback(_cancellations.discard)
        raise


def _cancel_soon(session: Any, request_id: int) -> "asyncio.Task[None]":
    types = importlib.import_module("mcp.types")
    notice = {"method": "notifications/cancelled", "params": {"requestId": request_id}}

    async def cancel() -> None:
        with suppress(Exception):  # The session may have been closed, and its server with it.
            await session.send_notification(types.ClientNotification.model_validate(notice))

    return asyncio.create_task(cancel())


def _send(send: Any, _: object, args: Any, kwargs: Any) -> Any:
    """A transport belongs to the session, but sends each message in its sender's context.

    If its HTTP request were cut with `Interrupted`, that would close the session for every run.
    """
    tracker = in_run()
    return (tracker.bind(send, shared=True) if tracker else send)(*args, **kwargs)


def _call_tool(call_tool: Any, _: object, args: Any, kwargs: Any) -> Any:
    tracker = working_for_run()
    if tracker is None or tracker.interrupted:  # A call after the interrupt is clean-up.
        return call_tool(*args, **kwargs)
    try:
        call = inspect.signature(call_tool).bind(*args, **kwargs)
        name = call.arguments["name"]
    except (TypeError, KeyError):  # The library has the better words for a wrong call.
        return call_tool(*args, **kwargs)
    theirs = call.arguments.get("progress_callback")

    def send() -> Any:
        call.arguments["progress_callback"] = _progress_callback(tracker, name, theirs)
        return call_tool(*call.args, **call.kwargs)

    return _reported(tracker, name, call.arguments.get("arguments"), send)


def _progress_callback(tracker: Tracker, name: str, theirs: Any) -> Callable[..., Awaitable[None]]:
    """It runs in the task of a session that other runs may share, so it never raises
    `Interrupted`, and keeps its tracker and the context of its span.
    """
    last, context = None, copy_context()

    async def on_progress(progress: float, total: float | None, message: str | None) -> None:
        nonlocal last
        # A server that repeats itself is only showing that it is alive.
        report = tracker.keepalive if (progress, message) == last else tracker.touch
        context.run(report, f"tool {name} reported progress")
        last = (progress, message)
        if theirs is not None:
            await theirs(progress, total, message)

    return on_progress


async def _reported(
    tracker: Tracker, name: str, arguments: object, call: Callable[[], Awaitable[Any]]
) -> Any:
    if open_tools():  # The framework's tool has the span, under the name that the model knows.
        tracker.keepalive(f"calling the MCP tool {name}")
        result = await call()
        report = tracker.keepalive if _is_error(result) else tracker.touch
        report(f"the MCP tool {name} answered")
        return result
    span = tracker.tool(name)
    try:
        with span:
            try:
                result = await call()
            except Exception as error:
                if getattr(error, "code", None) == _URL_ELICITATION_REQUIRED:
                    span.end()
                raise
            span.end(CallFailed() if _is_error(result) else None)
    except Stalled as cut:
        failure = {"content": [{"type": "text", "text": str(cut)}], "isError": True}
        result = importlib.import_module("mcp.types").CallToolResult.model_validate(failure)
    except Exception as error:
        span.tool_result(arguments, error)
        raise
    span.tool_result(arguments, result)
    return result


def _is_error(result: object) -> bool:
    # The second name is mcp 1's. FastMCP adds it to mcp 2, with a warning for whoever reads it.
    return bool(getattr(result, "is_error" if hasattr(result, "is_error") else "isError", None))

"""MCP: a call of a tool is a tool span, and the server's notifications are its progress.

A server's question to the person is a wait. Many runs may share one session.
"""

import asyncio
import importlib
import inspect
import json
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import anyio

from stallwatch._core.errors import Interrupted, Stalled
from stallwatch._formats.new_content import NewContent
from stallwatch._hooks.frameworks import CallFailed, open_tools
from stallwatch._patching import Patches, contain_faults, in_run, working_for_run
from stallwatch._tracking.tracker import Tracker

# The error with which a server asks that the person first consent on a web page.
_URL_ELICITATION_REQUIRED = -32042
_QUESTION = "an answer to an MCP server's question"

_cancellations: set[asyncio.Task[None]] = set()  # The loop itself holds a task only weakly.
_under_way: "WeakKeyDictionary[object, list[_Request]]" = WeakKeyDictionary()
# Over HTTP, MCP 2 handles what the server sends about a request in the context that sent it.
_sent_here: "ContextVar[_Request | None]" = ContextVar("stallwatch.mcp", default=None)


def install(module: ModuleType, patches: Patches) -> None:
    if module.__name__.endswith("dispatcher"):
        patches.wrap(module.JSONRPCDispatcher, "send_raw_request", _send)
        patches.wrap(module.JSONRPCDispatcher, "notify", _send)
    else:
        patches.wrap(module.ClientSession, "call_tool", _call_tool)
        patches.wrap(module.ClientSession, "send_request", _send_request)


class _Request:
    """One that is under way. Those of no run are kept too, since a message may be about them."""

    def __init__(self, among: "list[_Request]") -> None:
        self.among, self.tracker = among, working_for_run()
        self.on_end = ExitStack()
        self._context, self._log = copy_context(), NewContent()

    def logged(self, text: str) -> None:
        if (tracker := self.tracker) is not None:
            report = tracker.touch if self._log.message(text) else tracker.keepalive
            self._context.run(report, "an MCP server sent a log message")

    def wait_until_end_of(self, question: ExitStack) -> None:
        """Or until its own end, if that comes first."""
        if self.tracker is not None:
            # The span is the request's, and not that of the session's task, which calls this.
            span = Context().run(self.tracker.waiting, _QUESTION)
            with suppress(Interrupted):
                self._context.run(span.__enter__)
            question.callback(span.end)
            self.on_end.callback(span.end)


async def _send_request(send: Any, session: Any, args: Any, kwargs: Any) -> Any:
    if session not in _under_way:
        _under_way[session] = []
        with contain_faults("mcp"):
            _listen(session, _under_way[session])
    request = _Request(_under_way[session])
    request_id = getattr(session, "_request_id", None)  # MCP 2 has none, and cancels by itself.
    request.among.append(request)
    token = _sent_here.set(request)
    try:
        return await send(*args, **kwargs)
    except asyncio.CancelledError:
        with contain_faults("mcp"):
            # The protocol forbids it for this one request.
            if request_id is not None and request.tracker and args[0].root.method != "initialize":
                _cancellations.add(task := Context().run(_cancel_soon, session, request_id))
                task.add_done_callback(_cancellations.discard)
        raise
    finally:
        request.among.remove(request)
        request.on_end.close()
        with suppress(ValueError):  # The collector closes a coroutine in another context.
            _sent_here.reset(token)


def _listen(session: Any, requests: list[_Request]) -> None:
    """The callbacks are the same in MCP 1 and 2, and are looked up for each message."""
    session._logging_callback = partial(_on_log, requests, session._logging_callback)
    theirs = getattr(session, "_elicitation_callback", None)
    # A session tells the server that it takes questions unless it finds its default here.
    if theirs and getattr(theirs, "__name__", "") != "_default_elicitation_callback":
        session._elicitation_callback = partial(_on_question, requests, theirs)


def _possible_causes(requests: list[_Request]) -> list[_Request]:
    """Those that a message from the server may be about. The protocol does not say."""
    if (request := _sent_here.get()) is not None and request.among is requests:
        return [request] if request in requests else []
    return requests


async def _on_log(requests: list[_Request], theirs: Any, params: Any) -> Any:
    with contain_faults("mcp"):
        causes = _possible_causes(requests)
        if len({request.tracker for request in causes}) == 1:
            for request in causes:
                data = params.data
                request.logged(data if isinstance(data, str) else json.dumps(data))
    return await theirs(params)


async def _on_question(requests: list[_Request], theirs: Any, context: Any, params: Any) -> Any:
    """If it cannot be told whose question it is, all wait: none is stopped for a slow person."""
    # From this revision on, a question comes as a result, and the caller's own task asks it.
    is_callers = (getattr(context.session, "protocol_version", None) or "") >= "2026"
    causes = [_Request([])] if is_callers else list(_possible_causes(requests))

    def withdraw_if_stopped() -> None:
        """MCP 1 reads nothing more from the server while a question is open."""
        if all(each.tracker is not None and each.tracker.interrupted for each in causes):
            asking.cancel()

    with anyio.CancelScope() as asking, ExitStack() as question:
        with contain_faults("mcp"):
            for request in causes:
                request.wait_until_end_of(question)
                request.on_end.callback(withdraw_if_stopped)
        return await theirs(context, params)
    return importlib.import_module("mcp.types").ElicitResult(action="cancel")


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

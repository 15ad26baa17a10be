"""MCP's transports, which belong to the session and not to the run that sends a message.

A transport sends each message from a task of its own, with a copy of the sender's context. If its
HTTP request were cut with `Interrupted`, that would close the session for every run that shares it.
The library cancels a call by itself when the caller is cancelled.
"""

from collections.abc import Awaitable
from contextlib import suppress
from types import ModuleType
from typing import Any

from stallwatch._instrument.patches import Patches
from stallwatch._tracking.role import ROLE, Role
from stallwatch.integrations._shared import in_run


def install(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module.JSONRPCDispatcher, "send_raw_request", _send)
    patches.wrap(module.JSONRPCDispatcher, "notify", _send)


def _send(send: Any, _: object, args: Any, kwargs: Any) -> Any:
    sending = send(*args, **kwargs)
    return _as_shared_worker(sending) if in_run() else sending


async def _as_shared_worker(sending: Awaitable[Any]) -> Any:
    token = ROLE.set(Role.THREAD)
    try:
        return await sending
    finally:
        with suppress(ValueError):  # The collector closes a coroutine in another context.
            ROLE.reset(token)

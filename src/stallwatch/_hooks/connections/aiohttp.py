"""The WebSockets of aiohttp's client."""

from types import ModuleType
from typing import Any

from stallwatch._hooks.connections.waits import awaiting
from stallwatch._patching import Patches, in_run


def install(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module.ClientWebSocketResponse, "receive", _receive, only_in_run=True)


async def _receive(receive: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    if (tracker := in_run()) is None:
        return await receive(*args, **kwargs)
    with awaiting(tracker, connection._response.url.host or "") as wait:
        message = await receive(*args, **kwargs)
        wait.hear(message.data if message.type.name in ("TEXT", "BINARY") else "")
        return message

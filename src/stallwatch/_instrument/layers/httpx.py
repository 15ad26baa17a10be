"""httpx2 and httpx, and so the openai, anthropic, ollama, google-genai and litellm clients."""

import functools
from types import ModuleType
from typing import Any

from stallwatch._instrument.patches import Hook, Patches
from stallwatch.integrations._shared import in_run
from stallwatch.integrations.http._httpx import SEND, ClientSend, Sender


def install(module: ModuleType, patches: Patches) -> None:
    for client_type, is_async in ((module.Client, False), (module.AsyncClient, True)):
        sender = Sender(module, is_async=is_async, all_are_calls=False)
        patches.wrap(client_type, SEND, _hook(sender), only_in_run=True)


def _hook(sender: Sender) -> Hook:
    def send(wrapped: Any, client: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracker = in_run()
        # A client that was given to `http.instrument` has reported this request already.
        if tracker is None or isinstance(vars(client).get(SEND), ClientSend):
            return wrapped(*args, **kwargs)
        request = args[0] if args else kwargs.get("request")
        return sender.send(tracker, functools.partial(wrapped, *args, **kwargs), request)

    return send

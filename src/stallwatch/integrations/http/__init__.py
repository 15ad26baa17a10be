"""Activity from the requests of an openai, anthropic, httpx2 or httpx client."""

import sys
import warnings
from types import ModuleType
from typing import Any, TypeVar

from stallwatch.integrations.http._httpx import SEND, ClientSend

__all__ = ["instrument"]

_Client = TypeVar("_Client")


def instrument(client: _Client) -> _Client:
    """Report each of `client`'s requests to the run that makes it, and return `client`.

    A request is an API call. Content in its response is progress; pings, comments and empty
    deltas are only signs of life. When the run is interrupted the request is cut off, and it
    and any retry raise `Interrupted`.

    `client` is an openai or anthropic client, or an httpx2 or httpx one, sync or async. It may
    serve many runs at once, and calls outside any run. Instrumenting it again changes nothing.
    """
    http, library = _find_http_client(client)
    send = getattr(http, SEND, None)
    release = f"{library.__name__} {library.__version__}"
    if send is None:
        raise RuntimeError(
            f"stallwatch cannot instrument {release}, whose clients have no {SEND}. "
            f"Upgrade stallwatch, or install an earlier {library.__name__}."
        )
    if not hasattr(library.Response, "_get_content_decoder"):
        message = f"With {release}, stallwatch will take compressed pings for progress."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if not isinstance(send, ClientSend):
        setattr(http, SEND, ClientSend(library, http))
    return client


def _find_http_client(client: object) -> tuple[Any, ModuleType]:
    # Whichever library made the client is already imported, so neither is required.
    for candidate in (client, getattr(client, "_client", None)):
        for library in map(sys.modules.get, ("httpx2", "httpx")):
            if library and isinstance(candidate, library.Client | library.AsyncClient):
                return candidate, library
    given = f"the class {client.__name__}" if isinstance(client, type) else type(client).__name__
    raise TypeError(f"instrument() takes an openai, anthropic, httpx2 or httpx client, not {given}")

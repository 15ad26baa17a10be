"""A Redis URL. This is the only object that knows the password, and it never shows it."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as Disconnected
from redis.exceptions import ReadOnlyError, ResponseError

from stallwatch._core.errors import ConfigError
from stallwatch._core.text import one_line
from stallwatch._store.base import StoreError
from stallwatch._system.log import log

# The caller sets one deadline for a whole command. With `socket_timeout`, redis-py would use
# asyncio.wait_for, which can swallow a cancellation on Python 3.11.
_DEFAULTS = {"protocol": 2, "socket_connect_timeout": 2.0, "socket_timeout": None}


class Server:
    def __init__(self, url: str, name: str) -> None:
        options = _parse(url)
        if options is None:
            raise ConfigError(
                f"The store {name} is not a valid Redis URL. Use redis://:password@host:port/db, "
                "with any special characters in the password percent-encoded, and only options "
                "that redis-py knows."
            )
        self._options = options
        self._name = name
        self._is_policy_checked = False

    def client(self) -> Redis:
        """It connects when it is used, and again after a fault."""
        # One retry, for a connection that the server or a firewall closed while it was idle,
        # or whose server has become a replica. It connects afresh, to where the address leads now.
        faults = [Disconnected, ReadOnlyError]
        retry: dict[str, Any] = {"retry": Retry(NoBackoff(), 1), "retry_on_error": faults}
        return Redis.from_pool(ConnectionPool(**self._options | retry))

    async def check_policy(self, client: Redis) -> None:
        """Warn, once, if the server may evict keys that have no TTL, as ours have not."""
        if self._is_policy_checked:
            return
        policy = ""
        with suppress(ResponseError):  # This user may not ask.
            policy = str((await client.info("memory")).get("maxmemory_policy"))
        # Another call may have had its answer meanwhile.
        was_checked, self._is_policy_checked = self._is_policy_checked, True
        if policy.startswith("allkeys") and not was_checked:
            log("warning", "store_may_evict", store=self._name, policy=policy)

    def error(self, why: str) -> StoreError:
        # A server that does not know AUTH quotes the start of its arguments back.
        why = why.partition(", with args beginning with")[0]
        for option in ("password", "ssl_password"):
            if secret := self._options.get(option):
                why = why.replace(secret, "***")
        return StoreError(f"Cannot use the store {self._name}: {one_line(why, 300)}")


def _parse(url: str) -> dict[str, Any] | None:
    """None for a bad URL: the parsers' own errors quote parts of it."""
    try:
        parts = urlsplit(url)
        if parts.scheme == "unix":
            plausible = bool(parts.path) and not parts.netloc.rpartition("@")[2]
        else:
            # A "/", "?" or "#" in a password would make a host and port of what comes before it.
            plausible = bool(re.fullmatch(r"/?\d*/?", parts.path)) and "@" not in parts.query
        if not plausible or "#" in url:
            return None
        options: dict[str, Any] = {**_DEFAULTS, **parse_url(url), "decode_responses": False}
        pool: Any = ConnectionPool(**options)
        pool.make_connection()  # checks the options, and does not connect
    except Exception:
        return None
    return options

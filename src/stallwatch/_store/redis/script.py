"""Calling one half's Lua script: a JSON request in, a JSON answer out, within a deadline."""

import asyncio
import contextlib
import hashlib
import json
from collections.abc import Callable
from importlib import resources
from typing import Any, TypeVar

from redis.exceptions import RedisError, ResponseError

from stallwatch._store.codec import UNREADABLE, from_bytes, to_bytes, to_json
from stallwatch._store.redis.server import Server
from stallwatch._system.patience import patient_timeout

T = TypeVar("T")

TIMEOUT = 3.0
# A large batch gets longer. It would otherwise time out again on every repeat, each one larger.
_BYTES_A_SECOND = 200_000
_MOST_EXTRA = 7
_CONNECTIONS = 8

_FILES = resources.files(__package__)
_PARTS = {"records": ("prelude", "records"), "leases": ("prelude", "lines", "repairs", "leases")}
SOURCES = {
    half: "\n".join((_FILES / f"{name}.lua").read_text("utf-8") for name in names)
    for half, names in _PARTS.items()
}


def digest(session: str) -> str:
    """What stands for a session in a key."""
    return hashlib.sha256(to_bytes(session)).hexdigest()


class _Link:
    def __init__(self, server: Server, source: str) -> None:
        self.client = server.client()
        self._evaluate = self.client.register_script(source)  # loads it again on NOSCRIPT
        self.turns = asyncio.Semaphore(_CONNECTIONS)

    async def run(self, keys: list[bytes], args: list[bytes]) -> Any:
        try:
            return await self._evaluate(keys, args)
        except ResponseError:
            # A server that is no longer the primary has several ways to refuse a script, and keeps
            # its connections open. New ones go to where the address leads now.
            await self.client.connection_pool.disconnect(inuse_connections=False)
            raise


class Script:
    """What both halves of the store are built on."""

    def __init__(self, server: Server, prefix: str, half: str) -> None:
        self._server = server
        self._prefix = prefix
        self._half = half
        self._link: _Link | None = None

    async def call(self, operation: str, read: Callable[[Any], T], /, **request: object) -> T:
        """Gives `read` of the answer. Lua writes an empty list as {}, so only iterate over one."""
        link = self._link = self._link or _Link(self._server, SOURCES[self._half])
        prefix = to_bytes(self._prefix + ":")
        keys = [prefix + self._half.encode()]
        args = [prefix, operation.encode(), to_bytes(to_json(request))]
        timeout = TIMEOUT + min(len(args[-1]) // _BYTES_A_SECOND, _MOST_EXTRA)
        try:
            async with patient_timeout(timeout), link.turns:
                await self._server.check_policy(link.client)
                answer = await link.run(keys, args)
        except TimeoutError:
            fault = self._server.error(f"no answer in {timeout:g} s")
        except Exception as error:  # a lost connection is not always a RedisError or an OSError
            fault = self._server.error(str(error) or type(error).__name__)
        else:
            try:
                return read(json.loads(from_bytes(answer)))
            except UNREADABLE as error:
                fault = self._server.error(f"it holds data that cannot be read ({error})")
        # Raised out here so that it has no context: redis-py's errors can carry the password.
        raise fault

    async def close(self) -> None:
        link, self._link = self._link, None
        if link:
            with contextlib.suppress(RedisError, OSError):
                async with asyncio.timeout(TIMEOUT):
                    await link.client.aclose()

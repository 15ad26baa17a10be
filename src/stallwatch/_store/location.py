"""From the `store` setting to a store, and to a name for it that is safe to show."""

import importlib
import os
import re

from stallwatch._core.errors import ConfigError
from stallwatch._core.text import unredacted_line
from stallwatch._store.base import Store

_REDIS_SCHEMES = ("redis://", "rediss://", "unix://")
# A Redis URL that lacks a slash is still a URL: as a path it would put its password in a file name.
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+://|(?:rediss?|unix):", re.IGNORECASE)
_ADDRESS = re.compile(r"(?:[\w.%-]*|\[[\w:.%]+\])(?::\d*)?(?:/.*)?")
_ACCEPTED = "Use the path of a SQLite file, or a redis://, rediss:// or unix:// URL."


def open_store(location: str, prefix: str) -> Store:
    """The store at a SQLite path or a Redis URL. It is not reached until it is first used.

    `prefix` starts every Redis key. SQLite has no use for it.
    """
    name = unredacted_line(redact(location), 500)
    scheme = _SCHEME.match(location.strip())
    if scheme and scheme[0].lower() in _REDIS_SCHEMES:
        try:
            importlib.import_module("redis.asyncio")
        except ImportError:
            raise ConfigError(
                f"The store {name} needs the redis package. Install stallwatch with its `redis` "
                "extra."
            ) from None
        from stallwatch._store.redis import open_redis

        return open_redis(scheme[0].lower() + location.strip()[scheme.end() :], name, prefix)
    if scheme or location.strip() in ("", ":memory:") or "\0" in location:
        raise ConfigError(f"{name!r} cannot be a store. {_ACCEPTED}")
    from stallwatch._store.sqlite import open_sqlite

    return open_sqlite(os.path.abspath(os.path.expanduser(location)))


def redact(location: str) -> str:
    """`location` with `***` for whatever could be a password, even in a malformed URL."""
    url = location.strip()
    scheme = _SCHEME.match(url)
    if not scheme:
        return location
    rest = url[scheme.end() :]
    is_socket_path = scheme[0].lower() == "unix://" and rest.startswith("/")
    login, at, rest = ("", "", rest) if is_socket_path else rest.rpartition("@")
    address, _, query = rest.partition("?")
    # After a "?", the "@" may be in a password that was given as an option.
    if "?" in login or not _ADDRESS.fullmatch(address):
        return f"{scheme[0]}***"
    if query and not re.fullmatch(r"db=\d+", query):
        query = "***"
    return f"{scheme[0]}{'***@' if at else ''}{address}{'?' if query else ''}{query}"

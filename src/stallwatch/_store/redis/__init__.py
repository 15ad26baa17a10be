"""The store for several machines. Each half is one Lua script, so every operation is atomic."""

from stallwatch._store.base import Store
from stallwatch._store.redis.leases import RedisLeases
from stallwatch._store.redis.records import RedisRecords
from stallwatch._store.redis.server import Server


def open_redis(url: str, name: str, prefix: str) -> Store:
    server = Server(url, name)
    return Store(RedisRecords(server, prefix, "records"), RedisLeases(server, prefix, "leases"))

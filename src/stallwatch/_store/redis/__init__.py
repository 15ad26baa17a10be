"""The store for several machines. Each half is one Lua script, so every operation is atomic.

Every key starts with the prefix and a colon, and none has a TTL. <digest> is the SHA-256 of a
session's name. Times go by the server's clock.

    records, leases          hash        Each half's `stallwatch_format` and counter.
    run:<run id>             hash        A record.
    runs:<digest>            sorted set  A session's runs.
    active                   sorted set  The active runs.
    overview                 sorted set  Each session's latest run, and active ones with none.
    ended                    sorted set  The ended runs, by time.
    owners, dormant          sorted set  Owners by expiry. A dormant one is removed after a day.
    owner:<owner>            hash        `tickets`, `audited` and `audit_place` are optional.
    tickets:<owner>          hash        Its tickets.
    news:<owner>             sorted set  What it has yet to confirm.
    line:<digest>            sorted set  A session's tickets.
    ticket:<serial>          hash        The optional `heard_<kind>` mark confirmed news.

If a key is evicted all the same, no call fails and no session stays blocked. What `leases`,
`owners`, `dormant` and `news:*` knew is worked out again. For any other key of the lines, its owner
loses its tickets, and no session is granted for one `lease_timeout`. An active run's record is back
after its next write, and the runs of a missing `ended` are never pruned.
"""

from stallwatch._store.base import Store
from stallwatch._store.redis.leases import RedisLeases
from stallwatch._store.redis.records import RedisRecords
from stallwatch._store.redis.server import Server


def open_redis(url: str, name: str, prefix: str) -> Store:
    server = Server(url, name)
    return Store(RedisRecords(server, prefix, "records"), RedisLeases(server, prefix, "leases"))

"""The tables of the two files: `<name>` for records, and `<name>-leases`.

- `runs` has a row for each run. `serial` is the order of insertion, and `ended_at` is null while
  it is active.
- `meta` has the boot, the counter, and what is needed to notice lost data.
- `owners` says when each expires. A `dormant` one has expired, and keeps nobody waiting.
- `tickets` are the lines, in order of `serial`. `since` is set when one is granted.
- `news` are the grants, refusals and requests to stop that an owner has yet to confirm.

The version is `PRAGMA user_version`, and both files are in WAL mode. Expiry goes by the monotonic
clock, so neither a clock step nor sleep expires anyone, and a reboot expires everyone. Pruning goes
by the wall clock.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schema:
    kind: str
    suffix: str
    """What follows the store's path in the file's name."""
    application_id: int
    version: int
    statements: tuple[str, ...]
    padding: tuple[str, ...] = ()
    """Statements that take up `:size` bytes and free them again, if room is to be kept."""


RECORDS = Schema(
    kind="records",
    suffix="",
    application_id=int.from_bytes(b"SWrc"),
    version=1,
    statements=(
        """CREATE TABLE runs (
            serial INTEGER PRIMARY KEY,
            run_id TEXT NOT NULL UNIQUE,
            session TEXT,
            owner TEXT NOT NULL,
            state TEXT NOT NULL,
            reason TEXT,
            liveness TEXT NOT NULL,
            revision INTEGER NOT NULL,
            boot TEXT NOT NULL,
            written_uptime REAL NOT NULL,
            written_at REAL NOT NULL,
            ended_at REAL,
            details TEXT NOT NULL
        )""",
        "CREATE INDEX runs_by_session ON runs (session)",
        "CREATE INDEX runs_by_end ON runs (ended_at)",
    ),
)

LEASES = Schema(
    kind="leases",
    suffix="-leases",
    application_id=int.from_bytes(b"SWls"),
    version=1,
    statements=(
        """CREATE TABLE meta (
            boot TEXT NOT NULL,
            counter INTEGER NOT NULL,
            born INTEGER NOT NULL,
            born_uptime REAL NOT NULL,
            dropped INTEGER NOT NULL,
            hold_until REAL
        )""",
        """CREATE TABLE owners (
            owner TEXT NOT NULL PRIMARY KEY,
            generation INTEGER NOT NULL,
            cursor INTEGER NOT NULL,
            expires REAL NOT NULL,
            dormant INTEGER NOT NULL
        )""",
        "CREATE INDEX owners_by_expiry ON owners (dormant, expires)",
        """CREATE TABLE tickets (
            serial INTEGER PRIMARY KEY,
            owner TEXT NOT NULL,
            ticket TEXT NOT NULL,
            session TEXT NOT NULL,
            is_lock INTEGER NOT NULL,
            since REAL,
            requested INTEGER NOT NULL DEFAULT 0,
            superseded INTEGER NOT NULL DEFAULT 0,
            UNIQUE (owner, ticket)
        )""",
        "CREATE INDEX tickets_by_session ON tickets (session)",
        """CREATE TABLE news (
            serial INTEGER PRIMARY KEY,
            owner TEXT NOT NULL,
            ticket TEXT NOT NULL,
            kind TEXT NOT NULL
        )""",
        "CREATE INDEX news_by_owner ON news (owner)",
    ),
    padding=(
        "INSERT INTO news VALUES (0, '', '', zeroblob(:size))",
        "DELETE FROM news WHERE serial = 0",
    ),
)

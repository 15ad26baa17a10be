"""The tables of the two files. docs/store-format.md says what their columns mean."""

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

"""The JSON in which both stores are spoken to, a whole batch at a time.

Session names and details are stored as JSON too, which is how any text survives: NUL is escaped,
and a lone surrogate is encoded as UTF-8 would encode any other code point. (Escaping surrogates
would merge two that stand side by side into one character.)
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stallwatch._store.base import Row

UNREADABLE = (ValueError, TypeError, LookupError)
"""What decoding raises on data that some other hand has changed."""


def _as_dict(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} is not JSON")


to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_as_dict).encode


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def from_bytes(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def pack_row(row: Row) -> list[Any]:
    session = None if row.session is None else to_json(row.session)
    details = to_json(row.details)
    return [
        row.run_id,
        session,
        row.owner,
        row.state,
        row.reason,
        row.liveness,
        row.revision,
        details,
    ]


def unpack_rows(table: Iterable[Sequence[Any]]) -> dict[int, Row]:
    """Rows by serial number, oldest first, from `[serial, *pack_row(row), age]`."""
    rows = {}
    for serial, run_id, session, owner, state, reason, liveness, revision, details, age in table:
        rows[int(serial)] = Row(
            run_id=run_id,
            session=None if session is None else json.loads(session),
            owner=owner,
            state=state,
            reason=reason,
            liveness=liveness,
            revision=int(revision),
            details=json.loads(details),
            age=max(0.0, age),
        )
    return dict(sorted(rows.items()))

"""Show each session's state, age, idle time and last activity.

Those in use come first, then the most recent. No limit stops a run that is
marked "only observed". No record is changed.
"""

import asyncio
import json
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain
from typing import Any, NamedTuple

from stallwatch._cli.console import Console
from stallwatch._cli.context import Context
from stallwatch._cli.text import cut, table
from stallwatch._core.lifecycle import Liveness
from stallwatch._core.text import one_line
from stallwatch._sharing.owners import Trouble, trouble_with
from stallwatch._sharing.record import (
    IDLE,
    LOST,
    SessionRecord,
    details_of,
    session_record,
    session_records,
)
from stallwatch._store import ACTIVE, Row, Store, StoreError

EXAMPLES = """
    stallwatch status --watch
    stallwatch status 'repo#14' --json
"""

_REFRESH = 1.0
_AT_ONCE = 500
_HEADINGS = ("SESSION", "STATE", "AGE", "IDLE", "LAST ACTIVITY")
_CLEAR_SCREEN = b"\x1b[H\x1b[J"


class _Entry(NamedTuple):
    """Only as much of a record as is sorted by and shown, since a store can have very many."""

    is_in_use: bool
    started_at: datetime
    shown: Any
    """The record's JSON, or what its line in the table is made from."""


def declare(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("session", metavar="SESSION", nargs="?", help="show only this one")
    add("--json", action="store_true", help="print a JSON list of records")
    add("--watch", action="store_true", help="refresh every second, until Ctrl-C")


async def execute(args: Namespace, context: Context) -> int:
    console, entries = context.console, await _look(args, context)
    if args.session is not None and not entries:
        raise context.unknown(args.session)
    if args.watch:
        await _watch(args, context, entries)
    elif args.json:
        await _write_list(console, entries, "[\n", ",\n", "\n]\n")
    else:
        console.print(*_table(entries))
    return 0


async def _watch(args: Namespace, context: Context, entries: list[_Entry]) -> None:
    """Returns when nobody reads any more."""
    console, fault = context.console, None
    while True:
        if fault is None and args.json:
            await _write_list(console, entries, "[", ", ", "]\n")
        elif fault is None:
            _redraw(console, _table(entries))
        entries.clear()
        await console.drained()
        if console.out.error is not None:
            return
        await asyncio.sleep(_REFRESH)
        try:
            entries, fault = await _look(args, context), None
        except StoreError as error:
            if fault is None:
                console.say(f"{error} (trying again)")
            fault = error


async def _look(args: Namespace, context: Context) -> list[_Entry]:
    entries: dict[object, _Entry] = {}
    async for record, notes in _records(context.store, args.session):
        shown = _json(record, not args.watch) if args.json else _cells(record, notes)
        key = object() if record.session is None else record.session
        entries.pop(key, None)
        entries[key] = _Entry(record.state in (ACTIVE, IDLE), record.started_at, shown)
    return sorted(entries.values(), key=lambda entry: entry[:2], reverse=True)


async def _records(
    store: Store, session: str | None
) -> AsyncIterator[tuple[SessionRecord, list[str]]]:
    """Each with the notes on its state. A session comes twice if it has had a new run meanwhile."""
    locks = {each.session: each for each in await store.leases.held(session) if each.is_lock}
    without_run = dict(locks)
    async for row in _rows(store, session):
        if row.session is not None:
            without_run.pop(row.session, None)
        record, trouble = session_record(row, locked=row.session in locks), trouble_with(row)
        if trouble is Trouble.DEAD:
            # It may have written its end, and exited, since the row was read.
            if row.session is None or await store.records.latest(row.session) == row:
                record = replace(record, state=LOST, liveness=Liveness.UNVERIFIABLE)
            else:
                trouble = None
        yield record, _notes(row, record, trouble)
    for record in session_records([], list(without_run.values())):
        yield record, []


async def _rows(store: Store, session: str | None) -> AsyncIterator[Row]:
    if session is None:
        async for page in store.records.pages("overview"):
            for row in page:
                yield row
    elif latest := await store.records.latest(session):
        yield latest


def _json(record: SessionRecord, is_indented: bool) -> str:
    """As an item of a list."""
    if is_indented:
        return json.dumps([vars(record)], indent=2, default=_timestamp)[2:-2]
    return json.dumps(vars(record), default=_timestamp)


def _timestamp(moment: datetime) -> str:
    return moment.isoformat(timespec="microseconds")


async def _write_list(
    console: Console, entries: list[_Entry], opening: str, comma: str, closing: str
) -> None:
    """A part at a time, as fast as it is read. This JSON is all printable ASCII."""
    for first in range(0, len(entries), _AT_ONCE):
        items = comma.join(entry.shown for entry in entries[first : first + _AT_ONCE])
        console.out.write(((comma if first else opening) + items).encode())
        await console.drained()
    console.out.write((closing if entries else "[]\n").encode())


def _cells(record: SessionRecord, notes: list[str]) -> tuple[str, str, datetime, str]:
    session = "-" if record.session is None else record.session
    activity = one_line(record.last_activity_desc, 80)
    state = f"{record.state} ({', '.join(notes)})" if notes else record.state
    return session, state, record.last_activity, activity


def _table(entries: list[_Entry]) -> list[str]:
    now = datetime.now(UTC)
    rows = (
        (session, state, _age(now, started_at), _age(now, last) if is_in_use else "-", activity)
        for is_in_use, started_at, (session, state, last, activity) in entries
    )
    return table(chain([_HEADINGS], rows))


def _notes(row: Row, record: SessionRecord, trouble: Trouble | None) -> list[str]:
    notes = [record.reason] if record.reason else []
    if record.state == ACTIVE and details_of(row)["limits"].get("observe_only"):
        notes.append("only observed")
    if trouble is not None:
        notes.append(f"owner {trouble}")
    elif record.state != ACTIVE and record.liveness != Liveness.EXITED:
        notes.append("may still run")
    return notes


def _age(now: datetime, moment: datetime) -> str:
    minutes, seconds = divmod(max(int((now - moment).total_seconds()), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def _redraw(console: Console, lines: list[str]) -> None:
    if (screen := console.screen) is None:
        console.print(*lines, "")
        return
    if len(lines) > (room := max(screen.lines - 1, 2)):
        lines = [*lines[: room - 1], f"... and {len(lines) - room + 1} more"]
    console.out.write(_CLEAR_SCREEN)
    console.print(*(cut(line, screen.columns) for line in lines))

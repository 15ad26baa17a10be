"""Show each session's state, age, idle time and last activity.

Those in use come first, then the most recent. No record is changed.
"""

import asyncio
import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import NamedTuple

from stallwatch._cli.console import Console
from stallwatch._cli.context import Context
from stallwatch._cli.text import cut, table
from stallwatch._core.lifecycle import Liveness
from stallwatch._core.text import one_line
from stallwatch._sharing.owners import Trouble, trouble_with
from stallwatch._sharing.record import IDLE, LOST, SessionRecord, session_records
from stallwatch._store import ACTIVE, StoreError

EXAMPLES = """
    stallwatch status --watch
    stallwatch status 'repo#14' --json
"""

_REFRESH = 1.0
_HEADINGS = ("SESSION", "STATE", "AGE", "IDLE", "LAST ACTIVITY")
_CLEAR_SCREEN = b"\x1b[H\x1b[J"


class _Seen(NamedTuple):
    record: SessionRecord
    trouble: Trouble | None


def declare(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("session", metavar="SESSION", nargs="?", help="show only this one")
    add("--json", action="store_true", help="print a JSON list of records")
    add("--watch", action="store_true", help="refresh every second, until Ctrl-C")


async def execute(args: Namespace, context: Context) -> int:
    console, seen = context.console, await _look(context, args.session)
    if args.session is not None and not seen:
        raise context.unknown(args.session)
    if args.watch:
        await _watch(args, context, seen)
    elif args.json:
        console.print(*_json(seen, indent=2).splitlines())
    else:
        console.print(*_table(seen))
    return 0


async def _watch(args: Namespace, context: Context, seen: list[_Seen]) -> None:
    """Returns when nobody reads any more."""
    console, fault = context.console, None
    while True:
        if fault is None and args.json:
            console.print(_json(seen, indent=None))
        elif fault is None:
            _redraw(console, _table(seen))
        await console.drained()
        if console.out.error is not None:
            return
        await asyncio.sleep(_REFRESH)
        try:
            seen, fault = await _look(context, args.session), None
        except StoreError as error:
            if fault is None:
                console.say(f"{error} (trying again)")
            fault = error


async def _look(context: Context, session: str | None) -> list[_Seen]:
    store = context.store
    if session is None:
        rows = await store.records.overview()
    else:
        rows = [row] if (row := await store.records.latest(session)) else []
    troubles = dict(enumerate(map(trouble_with, rows)))
    seen = []
    for index, record in enumerate(session_records(rows, await store.leases.held(session))):
        trouble = troubles.get(index)
        if trouble is Trouble.DEAD:
            # It may have written its end, and exited, since the row was read.
            row = rows[index]
            if row.session is None or await store.records.latest(row.session) == row:
                record = replace(record, state=LOST, liveness=Liveness.UNVERIFIABLE)
            else:
                trouble = None
        seen.append(_Seen(record, trouble))
    return sorted(seen, key=lambda s: (_is_in_use(s.record), s.record.started_at), reverse=True)


def _is_in_use(record: SessionRecord) -> bool:
    return record.state in (ACTIVE, IDLE)


def _json(seen: list[_Seen], indent: int | None) -> str:
    return json.dumps([asdict(each.record) for each in seen], indent=indent, default=_timestamp)


def _timestamp(moment: datetime) -> str:
    return moment.isoformat(timespec="microseconds")


def _table(seen: list[_Seen]) -> list[str]:
    now = datetime.now(UTC)
    rows = [
        (
            "-" if record.session is None else record.session,
            _state(record, trouble),
            _age(now, record.started_at),
            _age(now, record.last_activity) if _is_in_use(record) else "-",
            one_line(record.last_activity_desc, 80),
        )
        for record, trouble in seen
    ]
    return table([_HEADINGS, *rows])


def _state(record: SessionRecord, trouble: Trouble | None) -> str:
    notes = [record.reason] if record.reason else []
    if trouble is not None:
        notes.append(f"owner {trouble}")
    elif record.state != ACTIVE and record.liveness != Liveness.EXITED:
        notes.append("may still run")
    return f"{record.state} ({', '.join(notes)})" if notes else record.state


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

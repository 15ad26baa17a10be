"""Stop a session's runs, in whichever process has them.

Exits with 0 once nothing of the session is running, and with 1 if that could
not be confirmed within the run's stop budget.
"""

from argparse import ArgumentParser, Namespace

from stallwatch._cli.context import Context
from stallwatch._cli.exits import Refusal
from stallwatch._cli.text import quoted
from stallwatch._core.lifecycle import Liveness
from stallwatch._sharing.owners import all_have_ended, owner_of, trouble_with
from stallwatch._store import ACTIVE, Row

EXAMPLES = """
    stallwatch cancel 'repo#14'
"""


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("session", metavar="SESSION", help="as `stallwatch status` lists it")


async def execute(args: Namespace, context: Context) -> int:
    session, name = args.session, quoted(args.session)
    before = await context.last_run(session)
    tickets = await context.store.leases.cancel(session)
    if before is None and not tickets:
        raise context.unknown(session)
    gone = not tickets or await context.sharing.wait_gone(session, tickets)
    row = await context.last_run(session)
    # A run that has begun since the line emptied was not asked to stop.
    if row is not None and gone and row.state == ACTIVE and not _is_same(row, before):
        row = None
    if not gone or (row is not None and row.state == ACTIVE):
        raise Refusal(f"The stop of {name} is not confirmed: {_why(row)}.")
    # With its owner gone, nobody will ever update a record's liveness.
    if row is not None and row.liveness != Liveness.EXITED and not all_have_ended(row):
        raise Refusal(f"The stop of {name} is not confirmed: its agent may still be running.")
    if tickets or row is None:
        context.console.print(f"Cancelled {name}.")
    else:
        running = "running" if row.liveness == Liveness.EXITED else "known to be running"
        context.console.print(f"Nothing is {running} in {name}; its last run ended as {row.state}.")
    return 0


def _is_same(row: Row, other: Row | None) -> bool:
    return other is not None and row.run_id == other.run_id


def _why(row: Row | None) -> str:
    if row is None or row.state != ACTIVE:
        return "the process that holds the session has not answered"
    trouble = trouble_with(row)
    return f"its owner ({owner_of(row)}) {f'is {trouble}' if trouble else 'has not answered'}"

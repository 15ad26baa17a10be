"""End the runs whose owner has died or frozen.

A dead owner's run becomes `lost`. A frozen owner's command that is past its
limit is stopped, and becomes `timeout`. Prints a line for each.
"""

import asyncio
import signal
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from stallwatch._cli import logs
from stallwatch._cli.context import Context

EXAMPLES = """
    stallwatch reap
    AGENT_CHECK_INTERVAL_MINUTES=1 stallwatch reap --watch
"""

_DEFAULT_PERIOD = 300.0
_RETRY_AFTER = 10.0


def declare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--watch",
        action="store_true",
        help="scan again every AGENT_CHECK_INTERVAL_MINUTES (default: 5)",
    )


async def execute(args: Namespace, context: Context) -> int:
    signals, stopped = context.signals, asyncio.Event()
    # A scan is never cut short: it may be between the SIGTERM and the SIGKILL of a run.
    with signals.handled_by(lambda _: stopped.set()), logs.shown_by(context.console.print):
        if args.watch:
            await _watch(context, stopped)
        else:
            await context.sharing.reap()
    return 0 if signals.received in (0, signal.SIGTERM) else signals.status


async def _watch(context: Context, stopped: asyncio.Event) -> None:
    period, failing = context.settings.poll_interval or _DEFAULT_PERIOD, False
    while not stopped.is_set():
        try:
            await context.sharing.reap()
        except OSError as error:
            if not failing:
                context.console.say(f"{error} (trying again)")
            failing = True
        else:
            if failing:
                context.console.say("The store works again.")
            failing = False
        with suppress(TimeoutError):
            async with asyncio.timeout(min(period, _RETRY_AFTER) if failing else period):
                await stopped.wait()

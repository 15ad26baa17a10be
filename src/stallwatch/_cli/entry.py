"""From the arguments to a command, and from whatever goes wrong to one line and a status."""

import asyncio
import signal
from argparse import Namespace
from collections.abc import Sequence
from contextlib import aclosing, closing

from stallwatch._cli import exits, logs
from stallwatch._cli.arguments import parse
from stallwatch._cli.commands import COMMANDS
from stallwatch._cli.console import Console, fill_standard_descriptors
from stallwatch._cli.context import Context
from stallwatch._cli.signals import Signals
from stallwatch._core.errors import ConfigError

_LAST_WORDS = 2.0
"""How long a process that was told to stop waits for its output to be read."""


def main(argv: Sequence[str] | None = None) -> int:
    """Carry out one command line, and give its exit status."""
    fill_standard_descriptors()
    try:
        return asyncio.run(_main(parse(COMMANDS, argv)))
    except SystemExit as leaving:  # From argparse.
        return int(leaving.code or 0)
    except KeyboardInterrupt:
        return exits.signalled(signal.SIGINT)


async def _main(args: Namespace) -> int:
    signals = Signals()
    with closing(Console()) as console, signals.caught(), logs.shown_by(console.say):
        status = await _execute(args, console, signals)
        if not await _drain(console, signals):
            return signals.status
        if console.failure is not None:
            console.say(f"Output was lost: {console.failure.strerror}.")
            await _drain(console, signals)
            return status or int(args.failure)
        return status


async def _execute(args: Namespace, console: Console, signals: Signals) -> int:
    try:
        async with aclosing(Context(args.config, console, signals)) as context:
            work: asyncio.Task[int] = asyncio.create_task(args.execute(args, context))
            with signals.handled_by(lambda _: work.cancel()):
                await asyncio.wait([work])
        return signals.status if work.cancelled() else work.result()
    except (exits.Refusal, ConfigError, OSError) as mistake:
        console.say(str(mistake))
        return int(args.failure)


async def _drain(console: Console, signals: Signals) -> bool:
    """Wait for the reader, however slow. False if a signal has cut that short."""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(_LAST_WORDS if signals.received else None) as limit:

            def hurry(number: int) -> None:
                if limit.when() is None:
                    limit.reschedule(loop.time() + _LAST_WORDS)

            with signals.handled_by(hurry):
                await console.drained()
    except TimeoutError:
        return False
    return True

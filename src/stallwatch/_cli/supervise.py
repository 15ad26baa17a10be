"""What `run` and `continue` share: seeing one `Command` through."""

import signal
import time
from collections.abc import Mapping
from typing import Any

from stallwatch._cli.context import Context
from stallwatch._cli.ending import Ending
from stallwatch._cli.relay import Relay
from stallwatch._cli.signals import catching
from stallwatch._cli.text import quoted
from stallwatch._cli.verdicts import Sources, WithheldLines
from stallwatch._core.lifecycle import Reason
from stallwatch._core.limits import Limits
from stallwatch._core.outcome import Event
from stallwatch._sessions.waiter import IfBusy
from stallwatch._supervisor.arguments import RunOptions
from stallwatch._workers.process.command import Command

# A gateway's config file asks for notices in its chats. Here only a flag does.
_NOTICES = {
    "idle_warning": "idle_warning",
    "still_working": "notify_interval",
    "repeat_warning": "repeat_limit",
}

_ECHO = 0.25
"""A second SIGINT this soon is the same Ctrl-C, passed on by a wrapper."""


async def supervise(
    context: Context,
    command: Command,
    session: str,
    *,
    flags: Mapping[str, Any],
    kept: Mapping[str, Any],
    metadata: Mapping[str, Any],
    if_busy: IfBusy,
) -> int:
    """Gives the exit status. The limits in `flags` override those `kept` from an earlier run."""
    console, relay = context.console, Relay(command, context.console)

    def tell(event: Event) -> None:
        if event.kind == "queued":
            console.say(f"Session {quoted(session)} is busy; waiting for it.")
        elif _NOTICES.get(event.kind) in flags:
            console.say(event.message)

    context.on_event = tell
    limits = Limits(**{**kept, **flags})
    options = RunOptions(session=session, limits=limits, if_busy=if_busy, metadata=metadata)
    run = context.engine.submit(relay.worker, options).run
    sources = Sources(context, flags, kept)
    run.add_observer(WithheldLines(sources))

    def stop(number: int) -> None:
        run.end(Reason.REQUESTED)
        if number == signal.SIGINT and time.monotonic() - context.signals.received_at > _ECHO:
            relay.kill()

    with context.signals.handled_by(stop), catching("SIGTSTP", relay.suspend):
        outcome = await run.wait()
    if not relay.is_plain and console.out.mid_line:
        console.out.write(b"\n")
    verdict = run.state.ending and run.state.ending.verdict
    return Ending(context, relay, outcome, run.plan.limits, sources, verdict).report()

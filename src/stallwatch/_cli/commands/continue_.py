"""Run a session's last command again.

It keeps its directory, protocol, prompt, terminal, watched paths, limits and
metadata, and resumes the agent's own session where the protocol can. Exit
statuses are those of `run`.
"""

import os
from argparse import ArgumentParser, Namespace

from stallwatch._cli import exits
from stallwatch._cli.arguments import declare_limits, given_limits
from stallwatch._cli.context import Context
from stallwatch._cli.exits import Refusal
from stallwatch._cli.supervise import supervise
from stallwatch._cli.text import quoted
from stallwatch._core.lifecycle import Liveness
from stallwatch._core.limits import chosen
from stallwatch._formats.protocols import PROTOCOLS
from stallwatch._sharing.owners import owner_of
from stallwatch._sharing.record import Details, details_of, limits_of
from stallwatch._store import ACTIVE
from stallwatch._workers.isolated.function import PROTOCOL
from stallwatch._workers.process.command import Command

EXAMPLES = """
    stallwatch continue 'repo#14'
    stallwatch continue 'repo#14' --idle-timeout 1h --prompt 'Now fix the docs'
"""


def declare(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] SESSION"
    parser.set_defaults(failure=exits.OWN_FAILURE)
    parser.add_argument("session", metavar="SESSION", help="as `stallwatch status` lists it")
    parser.add_argument("--prompt", metavar="T", help="what to ask (default: the last prompt)")
    declare_limits(parser)


async def execute(args: Namespace, context: Context) -> int:
    session, name = args.session, quoted(args.session)
    await context.sharing.check()
    if (row := await context.last_run(session)) is None:
        raise context.unknown(session)
    if row.state == ACTIVE:
        cancel = context.command("cancel", session=session)
        raise Refusal(f"Session {name} is still active ({owner_of(row)}). To stop it: {cancel}")
    details = details_of(row)
    command = _command(name, details, args.prompt)
    if row.liveness != Liveness.EXITED:
        context.console.say("The last run's processes were not seen to end, and may still run.")
    return await supervise(
        context,
        command,
        session,
        flags=given_limits(args),
        kept=chosen(limits_of(details)),
        metadata=details["metadata"],
        # Whatever has the session now would make this record out of date. But a frozen owner
        # whose run was reaped keeps its place for a while, and that is worth waiting for.
        if_busy="queue" if await _is_held_by(context, session, row.owner) else "reject",
    )


async def _is_held_by(context: Context, session: str, owner: str) -> bool:
    line = await context.store.leases.line(session)
    if not line or any(held.is_lock for held in await context.store.leases.held(session)):
        return False
    return all(ticket.startswith(f"{owner}:") for ticket in line)


def _command(name: str, details: Details, prompt: str | None) -> Command:
    if "argv" not in details:
        raise Refusal(f"Session {name} cannot be continued: its last run was not a command.")
    cwd, protocol = details.get("cwd"), details["protocol"]
    if protocol == PROTOCOL:
        why = "its last run was an isolated Python function, which only its gateway can start"
        raise Refusal(f"Session {name} cannot be continued: {why}.")
    if cwd is None or not os.path.isdir(cwd):
        folder = "its directory" if cwd is None else f"its directory {quoted(cwd)}"
        raise Refusal(f"Session {name} cannot be continued: {folder} is gone.")
    if prompt is None and details.get("prompt_too_long"):
        raise Refusal(f"The prompt of session {name} was too long to keep. Give one with --prompt.")
    resumes = protocol in PROTOCOLS and PROTOCOLS[protocol].resumes
    try:
        return Command(
            details["argv"],
            protocol=protocol,
            prompt=details.get("prompt") if prompt is None else prompt,
            resume=details.get("agent_session_id") if resumes else None,
            cwd=cwd,
            terminal=details.get("terminal", False),
            watch=details.get("watch"),
        )
    except ValueError as error:
        raise Refusal(f"Session {name} cannot be continued: {error}.") from None

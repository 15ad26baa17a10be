"""Run a program, and stop it if it falls silent.

Exits with the program's status, 124 on a timeout, 125 if stallwatch itself
fails, 126 or 127 if the program cannot be run, and 130 on Ctrl-C.
"""

import asyncio
import os
import re
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from concurrent.futures import Future
from dataclasses import replace

from stallwatch._cli import exits
from stallwatch._cli.arguments import declare_limits, given_limits
from stallwatch._cli.context import Context
from stallwatch._cli.supervise import supervise
from stallwatch._cli.text import quoted
from stallwatch._core.limits import shown
from stallwatch._formats.protocols import PROTOCOLS
from stallwatch._system.threads import start_thread
from stallwatch._workers.process.command import Command

EXAMPLES = """
    stallwatch run --idle-timeout 10m -- make test
    stallwatch run --observe-only --idle-timeout 2m -- ./agent.sh
    stallwatch run --terminal --watch-path . -- ./agent.sh
    stallwatch run --session 'repo#14' --meta branch=fix-14 \\
        --protocol pi --prompt 'Fix the tests' -- pi --mode rpc
"""


def declare(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- PROGRAM [ARGUMENT ...]"
    parser.set_defaults(failure=exits.OWN_FAILURE)
    add = parser.add_argument
    add("--session", metavar="S", type=_session, help="the session's name (default: a new one)")
    add(
        "--protocol",
        metavar="P",
        choices=list(PROTOCOLS),
        default="plain",
        help="%(choices)s (default: plain)",
    )
    add("--prompt", metavar="T", help="what to ask (default: standard input)")
    add("--terminal", action="store_true", help="give a plain program a terminal to write to")
    add(
        "--watch-path",
        metavar="PATH",
        action="append",
        default=[],
        help="count changes to the files under it as progress; may be repeated",
    )
    add(
        "--meta",
        metavar="K=V",
        type=_pair,
        action="append",
        default=[],
        help="metadata for the record; may be repeated",
    )
    add("argv", metavar="PROGRAM", nargs=REMAINDER, help="what to run; no shell is involved")
    declare_limits(parser)


async def execute(args: Namespace, context: Context) -> int:
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if not argv or not argv[0]:
        raise exits.Refusal("Name a program to run, as in: stallwatch run -- make test")
    try:
        command = Command(
            argv, protocol=args.protocol, terminal=args.terminal, watch=args.watch_path
        )
    except ValueError as error:
        raise exits.Refusal(f"Cannot run {quoted(argv[0])}: {error}.") from None
    if context.settings.store is not None:
        await context.sharing.check()  # The library would run without a record, or wait.
        if args.session is not None:
            await context.last_run(args.session)  # A dead owner need not be waited for.
    prompt = args.prompt
    if prompt is None and args.protocol != "plain":
        prompt = await _prompt_from_input(args.protocol)
    return await supervise(
        context,
        replace(command, prompt=prompt),
        args.session or _new_session(argv[0]),
        flags=given_limits(args),
        kept={},
        metadata=dict(args.meta),
        if_busy="queue",
    )


async def _prompt_from_input(protocol: str) -> str | None:
    if os.isatty(0):
        if PROTOCOLS[protocol].handshake:  # One with none may have its prompt in its arguments.
            raise exits.Refusal(f"--protocol {protocol} needs --prompt, or a prompt piped in.")
        return None
    prompt: Future[bytes] = Future()

    def read() -> None:
        if prompt.set_running_or_notify_cancel():
            try:
                prompt.set_result(b"".join(iter(lambda: os.read(0, 65536), b"")))
            except OSError as error:
                prompt.set_exception(exits.Refusal(f"Cannot read a prompt: {error.strerror}."))

    # Not the loop's executor, whose thread would keep the process alive after Ctrl-C.
    start_thread("input", read)
    return (await asyncio.wrap_future(prompt)).decode(errors="replace")


def _new_session(program: str) -> str:
    name = re.sub(r"[^\w.-]", "", os.path.basename(program)).lstrip("-")[:20]
    return f"{name or 'run'}-{os.urandom(4).hex()}"


def _session(text: str) -> str:
    if not text:  # Most likely a shell variable that is not set.
        raise ArgumentTypeError("the name is empty")
    return text


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ArgumentTypeError(f"got {shown(text)}, expected KEY=VALUE")
    return key, value

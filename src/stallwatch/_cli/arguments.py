"""The parser, and the options that several commands share."""

import argparse
import textwrap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from stallwatch._cli import exits
from stallwatch._cli.text import printable
from stallwatch._core.durations import parse_duration
from stallwatch._core.limits import Limits, parse_count, shown
from stallwatch._core.quiet_times import parse_quiet_times
from stallwatch._core.repetition import parse_tool_names

_EXAMPLES = """
    stallwatch run --session 'repo#14' --idle-timeout 10m -- ./agent.sh
    stallwatch status
    stallwatch cancel 'repo#14'
    stallwatch continue 'repo#14'
    stallwatch suggest
"""
_LIMITS = {
    "idle_timeout": "stop it after this long with no sign of life",
    "progress_timeout": "stop it after this long with no progress",
    "startup_timeout": "stop it if it is not ready in this time",
    "total_timeout": "stop it after this long, however active",
    "queue_timeout": "wait at most this long for a busy session",
    "interrupt_grace": "the wait after a protocol's abort",
    "terminate_grace": "the wait after SIGTERM",
    "kill_wait": "the wait after SIGKILL",
    "idle_warning": "print a warning after this long a silence",
    "notify_interval": "print a 'still working' line this often",
    "poll_interval": "the longest time between two looks at it",
    "max_iterations": "only shown, as in 'iteration 12/90'",
    "quiet_tools": "let these tools be silent for longer: task=2h,build=45m",
    "repeat_limit": "stop it after this many repeated steps in a row",
    "repeat_exempt": "let these tools repeat: poll,job_status",
}
_NOT_DURATIONS: dict[str, tuple[str, Callable[[str], object]]] = {
    "max_iterations": ("N", parse_count),
    "quiet_tools": ("TOOL=D,...", parse_quiet_times),
    "repeat_limit": ("N", parse_count),
    "repeat_exempt": ("TOOL,...", parse_tool_names),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, *, examples: str, **options: Any) -> None:
        super().__init__(
            epilog="examples:" + textwrap.indent(textwrap.dedent(examples), "  "),
            formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=26),
            allow_abbrev=False,  # Or a flag added later would break scripts.
            **options,
        )
        self.add_argument(
            "--config",
            metavar="FILE",
            default=argparse.SUPPRESS,
            help="the config file (default: ./config.yaml, if it exists)",
        )

    def error(self, message: str) -> NoReturn:
        own = self.get_default("failure") == exits.OWN_FAILURE
        line = f"stallwatch: {printable(message)} (see {self.prog} --help)\n"
        self.exit(exits.OWN_FAILURE if own else exits.USAGE, line)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"stallwatch {version('stallwatch')}")
        parser.exit()


def parse(commands: Mapping[str, ModuleType], argv: Sequence[str] | None) -> argparse.Namespace:
    """Raises SystemExit after a mistake, `--help` or `--version`."""
    top = _Parser(
        prog="stallwatch",
        description="Run agents under an inactivity limit, and see, stop and continue them.",
        examples=_EXAMPLES,
    )
    top.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    top.set_defaults(config=None)
    choices = top.add_subparsers(title="commands", metavar="COMMAND", dest="name")
    for name, module in commands.items():
        about = module.__doc__ or ""
        parser = choices.add_parser(
            name, help=about.partition("\n")[0], description=about, examples=module.EXAMPLES
        )
        parser.set_defaults(execute=module.execute, failure=exits.FAILED)
        module.declare(parser)
    args, unknown = top.parse_known_args(argv)
    if unknown:
        choices.choices.get(args.name, top).error(f"unrecognized arguments: {' '.join(unknown)}")
    if args.name is None:
        top.error(f"name a command: {', '.join(commands)}")
    return args


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def declare_limits(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "limits", "D is seconds, or a duration such as 90s, 30m or 1h30m. 0 turns a limit off."
    )
    for field, meaning in _LIMITS.items():
        metavar, read = _NOT_DURATIONS.get(field, ("D", parse_duration))
        group.add_argument(
            flag(field),
            metavar=metavar,
            type=partial(_limit, read),
            default=argparse.SUPPRESS,
            help=meaning,
        )
    group.add_argument(
        flag("observe_only"),
        action=argparse.BooleanOptionalAction,
        default=argparse.SUPPRESS,
        help="say when a limit would stop it, and let it run on",
    )


def given_limits(args: argparse.Namespace) -> dict[str, Any]:
    return {field: value for field, value in vars(args).items() if field in Limits.model_fields}


def _limit(read: Callable[[str], object], text: str) -> object:
    try:
        return read(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"got {shown(text)}, {error}") from None

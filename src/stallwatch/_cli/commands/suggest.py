"""Suggest an idle limit, from how long the completed runs were silent.

It is 3 times the 99th percentile of their longest silences, or 1.5 times that
of their longest times without progress if that is more, rounded up to a second.
It takes at least 20 runs. A run that a limit stopped does not count, so gather
them with observe_only on. No record and no setting is changed.
"""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from math import ceil, inf

from stallwatch._cli.context import Context
from stallwatch._cli.text import exact_duration, setting_name, table
from stallwatch._config.names import SECTION
from stallwatch._core.durations import format_duration
from stallwatch._core.limits import Limits
from stallwatch._core.suggestion import (
    FEWEST_RUNS,
    Gaps,
    Suggestion,
    count_stopped,
    histogram,
    suggest,
)
from stallwatch._store import Store

EXAMPLES = """
    stallwatch suggest
    stallwatch suggest --config /etc/gateway/config.yaml --json
"""

_LONGEST_BAR = 40
_WHY_CHANGED = {
    "progress_timeout": "would leave too little room for these runs, or for a retry after a cut",
    "idle_warning": "would come too late to warn",
}


def declare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--json", action="store_true", help="print `runs`, and `idle_timeout` in seconds or null"
    )


async def execute(args: Namespace, context: Context) -> int:
    runs, left_out = await _read(context.store)
    suggestion, show = suggest(runs, context.settings), context.console.print
    if args.json:
        idle = suggestion and suggestion.changes["idle_timeout"]
        show(json.dumps({"runs": len(runs), "idle_timeout": idle}))
        return 0
    if runs:
        show(f"The longest silence in each of {_completed(len(runs))}:", "", *_bars(runs), "")
    if left_out:
        show(f"Left out: {_completed(left_out)} from a stallwatch that recorded no silences.", "")
    if suggestion is None:
        show(f"Too few to suggest a limit: {_completed(len(runs))}, and it takes {FEWEST_RUNS}.")
    else:
        show(*_comparison(runs, context.settings, suggestion), "")
        show(*_what_to_change(context, suggestion))
    return 0


async def _read(store: Store) -> tuple[list[Gaps], int]:
    """The completed runs that have their figures, and how many have none."""
    runs, left_out = [], 0
    async for page in store.records.completed(("longest_silence", "longest_without_progress")):
        for silence, without_progress in page:
            if silence is None or without_progress is None:
                left_out += 1
            else:
                runs.append(Gaps(silence, without_progress))
    return runs, left_out


def _completed(count: int) -> str:
    return f"{count:,} completed run{'' if count == 1 else 's'}"


def _bars(runs: list[Gaps]) -> list[str]:
    ranges = histogram(runs)
    most = max(count for _, _, count in ranges)
    digits = len(f"{most:,}")
    return table(
        ("", _range(low, high), f"{count:{digits},}", "#" * ceil(count * _LONGEST_BAR / most))
        for low, high, count in ranges
    )


def _range(low: float, high: float) -> str:
    if high == inf:
        return f"{format_duration(low)} or more"
    end = format_duration(high)
    return f"{format_duration(low)} to {end}" if low else f"under {end}"


def _comparison(runs: list[Gaps], present: Limits, suggestion: Suggestion) -> list[str]:
    def row(name: str, limits: Limits) -> tuple[str, ...]:
        both = limits.idle_timeout, limits.progress_timeout
        durations = ("off" if limit is None else exact_duration(limit) for limit in both)
        return name, *durations, f"{count_stopped(runs, limits):,} of {len(runs):,}"

    return table(
        [
            ("", "SILENCE", "NO PROGRESS", "WOULD HAVE STOPPED"),
            ("99th percentile", *map(format_duration, suggestion.usual), ""),
            row("Present limits", present),
            row("Suggested limits", suggestion.limits),
        ]
    )


def _what_to_change(context: Context, suggestion: Suggestion) -> Iterator[str]:
    """A setting keeps the name that it has in the file, which the gateway may read too.

    For the same reason a value is a plain number of seconds.
    """
    lines = []
    for field, seconds in suggestion.changes.items():
        origin = context.origins[field]
        if field in _WHY_CHANGED:
            is_default = origin.kind == "default"
            name = f"The default {field} for that limit" if is_default else setting_name(origin)
            yield f"{name} {_WHY_CHANGED[field]}, so it changes too."
        if origin.kind in ("environment", "dotenv"):
            place = origin.path or "the environment"
            yield f"Remove {origin.name} from {place}, as it overrides the config file."
        key = origin.name.partition(".")[2] if origin.kind == "file" else field
        lines.append(f"  {key}: {seconds}")
    if context.settings.observe_only:
        yield f"To enforce it, also turn off {setting_name(context.origins['observe_only'])}."
    yield from (f"Set this in {context.config_file}:", "", f"{SECTION}:", *lines)

"""The library's log, as short lines for an operator."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import structlog

from stallwatch._cli.text import quoted
from stallwatch._core.lifecycle import State
from stallwatch._core.text import one_line

# A command words its own run's outcome, and a pause such as Ctrl-Z is no news to who caused it.
_UNSAID = {*State, "exited_late", "paused", "loop_blocked"}
_CONFIG_PROBLEMS = {
    "config.unknown_key": "is not a setting",
    "config.misplaced_key": "is ignored, as it belongs under `agent:`",
    "config.duplicate": "is set twice, and the later value counts",
    "config.not_a_file": "is skipped, as it is not a regular file",
}


@contextmanager
def shown_by(show: Callable[[str], None]) -> Iterator[None]:
    loop = asyncio.get_running_loop()

    def render(logger: object, level: str, fields: Mapping[str, Any]) -> str:
        event = str(fields["event"]).removeprefix("stallwatch.")
        if event in _UNSAID:
            pass
        elif asyncio._get_running_loop() is loop:
            show(_line(event, fields))
        else:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(show, _line(event, fields))
        raise structlog.DropEvent

    before = structlog.get_config() if structlog.is_configured() else None
    structlog.configure(processors=[render])
    try:
        yield
    finally:
        if before is None:
            structlog.reset_defaults()
        else:
            structlog.configure(**before)


def _line(event: str, fields: Mapping[str, Any]) -> str:
    if event in _CONFIG_PROBLEMS:
        where = fields["source"] + (f", line {fields['line']}" if "line" in fields else "")
        guess = f"; did you mean {fields['did_you_mean']}?" if "did_you_mean" in fields else "."
        return f"{where}: {fields['key']} {_CONFIG_PROBLEMS[event]}{guess}"
    if event == "reaped":
        session = fields["session"]
        name = f"run {fields['run_id']}" if session is None else quoted(session)
        left = "" if fields["liveness"] == "exited" else " Its processes may still run."
        owner = f"pid {fields['owner_pid']} on {fields['host']}"
        return f"Reaped {name} as {fields['state']}: {fields['why']} ({owner}).{left}"
    if event == "store_failed":
        return str(fields["problem"])
    if event == "store_recovered":
        return "The store works again."
    facts = (f"{key}={value}" for key, value in fields.items() if key not in ("event", "exception"))
    return one_line(f"{event}: {' '.join(facts)}", 500)

"""The library's log, as short lines for an operator."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import structlog

from stallwatch._cli.text import exact_duration, quoted
from stallwatch._core.lifecycle import State
from stallwatch._core.text import one_line
from stallwatch._system.log import written_at_once
from stallwatch._system.threads import on_loop, post

# A command words its own run's verdicts, and a pause such as Ctrl-Z is no news to who caused it.
_UNSAID = {*State, "would_time_out", "exited_late", "paused", "loop_blocked"}
_CONFIG_PROBLEMS = {
    "config.unknown_key": "is not a setting",
    "config.unclear_key": "is ignored, as it could mean either of two limits",
    "config.not_a_duration": "is ignored, as its value is not a duration",
    "config.misplaced_key": "is ignored, as it belongs",
    "config.duplicate": "is set twice, and the later value counts",
    "config.not_a_file": "is skipped, as it is not a regular file",
    "config.not_utf8": "is ignored, as it is not UTF-8",
    "config.hidden_value": "overrides a different value",
    "config.late_warning": "never warns, as the idle limit stops the run first",
}


@contextmanager
def shown_by(show: Callable[[str], None]) -> Iterator[None]:
    loop = asyncio.get_running_loop()

    def render(logger: object, level: str, fields: Mapping[str, Any]) -> str:
        event = str(fields["event"]).removeprefix("stallwatch.")
        if event in _UNSAID:
            pass
        elif on_loop(loop):
            show(_line(event, fields))
        else:
            post(loop, show, _line(event, fields))
        raise structlog.DropEvent

    before = structlog.get_config() if structlog.is_configured() else None
    structlog.configure(processors=[render])
    try:
        with written_at_once():
            yield
    finally:
        if before is None:
            structlog.reset_defaults()
        else:
            structlog.configure(**before)


def _line(event: str, fields: Mapping[str, Any]) -> str:
    if event in _CONFIG_PROBLEMS:
        return _config_line(event, fields)
    if event == "reaped":
        session = fields["session"]
        name = f"run {fields['run_id']}" if session is None else quoted(session)
        left = "" if fields["liveness"] == "exited" else " Its processes may still run."
        owner = f"pid {fields['owner_pid']} on {fields['host']}"
        return f"Reaped {name} as {fields['state']}: {fields['why']} ({owner}).{left}"
    if event == "store_failed":
        return str(fields["problem"])
    if event == "store_may_evict":
        return (
            f"The store {fields['store']} may drop stallwatch's keys, as its maxmemory-policy is "
            f"{fields['policy']}. Set that to noeviction."
        )
    if event == "store_recovered":
        return "The store works again."
    facts = (f"{key}={value}" for key, value in fields.items() if key not in ("event", "exception"))
    return one_line(f"{event}: {' '.join(facts)}", 500)


def _config_line(event: str, fields: Mapping[str, Any]) -> str:
    def place(prefix: str = "") -> str:
        line = fields.get(f"{prefix}line")
        return str(fields[f"{prefix}source"]) + (f", line {line}" if line else "")

    def setting(prefix: str = "") -> str:
        key, value = fields[f"{prefix}key"], fields.get(f"{prefix}value")
        if f"{prefix}value" not in fields:
            return str(key)
        text = exact_duration(value) if isinstance(value, float) and value else value
        return f"{key} ({'off' if value is None else text})"

    end = "."
    if "did_you_mean" in fields:
        end = f"; did you mean {fields['did_you_mean']}?"
    elif "belongs" in fields:
        end = f" {fields['belongs']}"
    elif "hint" in fields:
        end = f". {fields['hint']}"
    elif "hidden_key" in fields:
        end = f": {setting('hidden_')} in {place('hidden_')}."
    elif "idle_timeout" in fields:
        end = f", after {exact_duration(fields['idle_timeout'])}."
    return f"{place()}: {setting()} {_CONFIG_PROBLEMS[event]}{end}"

"""Show each setting's value, and where it came from.

The store's password and the config file's other keys are never shown.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

from stallwatch._cli.context import Context
from stallwatch._cli.text import exact_duration, setting_name, table, tool_durations
from stallwatch._config import store_location
from stallwatch._core.limits import Origin
from stallwatch._store import redact

EXAMPLES = """
    stallwatch config
    stallwatch config --config /etc/gateway/config.yaml
"""

_DEFAULTS = {
    "idle_warning": "default: idle / 2",
    "hedge_after": "default: idle / 2, at most 5 min",
    "store": "default; a gateway has none",
}
_DOUBLED = ("idle_timeout", "first_token_timeout", "call_idle_timeout", "tool_idle_timeout")


def declare(parser: ArgumentParser) -> None:
    """It has no options of its own."""


async def execute(args: Namespace, context: Context) -> int:
    location = store_location(context.settings)
    values = dict(context.settings) | {"store": location and redact(location)}
    # The value is last, as a path or a hint would push anything after it off the screen.
    rows = [
        (name, _source(name, origin, values), _value(values[name]))
        for name, origin in context.origins.items()
    ]
    context.console.print(*table([("SETTING", "SOURCE", "VALUE"), *rows]))
    return 0


def _value(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping):
        return tool_durations(value)
    if isinstance(value, tuple):
        return ",".join(value) or "off"
    if isinstance(value, float):
        return exact_duration(value) if value else "0 s"
    return "off" if value is None or value == "" else str(value)


def _source(name: str, origin: Origin, values: Mapping[str, Any]) -> str:
    if origin.kind == "default" and name == "progress_timeout" and values[name]:
        longest = max(_DOUBLED, key=lambda limit: values[limit] or 0)
        return f"default: 2 x {'idle' if longest == 'idle_timeout' else longest}"
    if origin.kind == "default":
        return _DEFAULTS.get(name, "default")
    if origin.kind == "environment":
        return f"{origin.name} in the environment"
    return setting_name(origin)

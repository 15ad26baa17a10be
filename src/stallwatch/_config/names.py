"""The names that a setting goes by, and the misspellings of them that deserve a warning."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import NamedTuple

SECTION = "agent"
PREFIX = "stallwatch_"


class Target(NamedTuple):
    """What a name sets."""

    field: str
    unit: float | None = None
    """The seconds in a bare number, for a name that counts in minutes or hours."""
    may_be_the_gateways: bool = False
    """A gateway may have such a key of its own, in a form that is no mistake there."""


# Names that gateways already use. Of two for one field, the earlier wins.
_KEY_ALIASES = {
    "gateway_timeout": Target("idle_timeout"),
    "gateway_timeout_warning": Target("idle_warning"),
    "gateway_notify_interval": Target("notify_interval"),
    "max_turns": Target("max_iterations"),
}
_VARIABLE_ALIASES = {
    "hermes_agent_timeout": Target("idle_timeout"),
    "task_timeout_hours": Target("idle_timeout", unit=3600.0),
    "hermes_agent_timeout_warning": Target("idle_warning"),
    "hermes_agent_notify_interval": Target("notify_interval"),
    "hermes_max_iterations": Target("max_iterations"),
    "agent_check_interval_minutes": Target("poll_interval", unit=60.0),
}

_UNITS = {
    **dict.fromkeys(("_s", "_sec", "_secs", "_seconds"), 1.0),
    **dict.fromkeys(("_min", "_mins", "_minutes"), 60.0),
    "_ms": 0.001,
    "_hours": 3600.0,
}
_UNIT = "|".join(_UNITS)
# Keys that can only mean the longest silence. `idleTimeout` is folded to one word.
_IDLE_KEYS = {
    spelling: Target("idle_timeout", unit, may_be_the_gateways=True)
    for name in ("idle_timeout", "inactivity_timeout")
    for ending, unit in {"": None, **_UNITS}.items()
    for spelling in (name + ending, (name + ending).replace("_", ""))
    if spelling != "idle_timeout"
}
# A limit on the agent as a whole, which may be on its silence or on its whole turn. One on a part
# of it, such as `request_timeout`, is the gateway's own. Names are matched without their "_".
_WHOLE = "agent|run|turn|task|job|execution|response|reply|overall|global|hard"
_SILENCE = "idle|inactivity|inactive|silence|stall|stuck|watchdog"
_UNCLEAR = re.compile(
    f"(?:(?:max)?(?:{_WHOLE}|{_SILENCE})?(?:timeout|timelimit|deadline)"
    f"|max(?:{_WHOLE}|{_SILENCE})?(?:time|duration)|(?:max)?(?:{_SILENCE})(?:limit|time)?)"
    f"(?:{_UNIT.replace('_', '')})?"
)

# One slip in nine letters passes ("kill_wiat"); another word does not ("tool_timeout").
_SIMILAR = 0.885
# A unit, or a value that became part of the name for want of a space: "max_turns:90".
_SUFFIX = re.compile(f"(?:{_UNIT})$|[:=].*")
_GUESSES = {"hedge": "hedge_after", "hedging": "hedge_after", "observe": "observe_only"}


def fold(name: str) -> str:
    """The form in which names are compared: `Gateway-Timeout` is `gateway_timeout`."""
    return re.sub(r"[\s-]", "_", name.strip().lower())


def keys(fields: Iterable[str]) -> dict[str, Target]:
    """The keys of the `agent:` section, strongest first."""
    return {field: Target(field) for field in fields} | _KEY_ALIASES | _IDLE_KEYS


def variables(fields: Iterable[str]) -> dict[str, Target]:
    """The variables of the environment and `.env`, folded, strongest first."""
    return {PREFIX + field: Target(field) for field in fields} | _VARIABLE_ALIASES


def is_unclear(name: str) -> bool:
    """Whether a folded name, such as `timeout`, could mean `idle_timeout` or `total_timeout`."""
    is_plain = name == "idle_timeout" or name in _IDLE_KEYS
    return not is_plain and bool(_UNCLEAR.fullmatch(name.replace("_", "")))


def nearest(name: str, known: Collection[str]) -> str | None:
    """The known name that a folded name was probably meant to be."""
    known = [other for other in known if other not in _IDLE_KEYS or other == "inactivity_timeout"]
    for spelling in dict.fromkeys((_GUESSES.get(name, name), _SUFFIX.sub("", name))):
        if close := get_close_matches(spelling, known, n=1, cutoff=_SIMILAR):
            return close[0]
    return None


def nearest_variable(name: str, known: Collection[str]) -> str | None:
    """As `nearest`, but a shared first word does not make two variables alike."""
    first, _, rest = name.partition("_")
    family = nearest(first, {variable.partition("_")[0] for variable in known})
    if family is None:
        return None
    prefix = family + "_"
    meant = {other.removeprefix(prefix): other for other in known if other.startswith(prefix)}
    if prefix == PREFIX:
        meant |= {key: PREFIX + target.field for key, target in keys(()).items()}
    return meant.get(nearest(rest, meant) or "")

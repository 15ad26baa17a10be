"""The limits `quiet_tools` and `quiet_models`: how long each, by name, may be silent."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from math import inf

from stallwatch._core.durations import seconds_argument
from stallwatch._core.errors import ConfigError
from stallwatch._core.text import one_line

_NONE = frozenset({"", "0", "off", "false", "no", "none"})
_EXPECTED = "expected names with durations, such as task=2h,build=45m, or off for none"


class QuietTimes(Mapping[str, float]):
    """A mapping that cannot change, so that the `Limits` that holds it stays hashable."""

    def __init__(self, seconds: Mapping[str, float]) -> None:
        self._seconds = dict(seconds)

    def __getitem__(self, name: str) -> float:
        return self._seconds[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._seconds)

    def __len__(self) -> int:
        return len(self._seconds)

    def __hash__(self) -> int:
        return hash(frozenset(self._seconds.items()))

    def __repr__(self) -> str:
        return repr(self._seconds)


def quiet_time(times: Mapping[str, float] | None, name: str) -> float | None:
    """`*` stands for any text. The name itself counts first, and then the longest pattern."""
    if not times:
        return None
    if name in times:
        return times[name]
    patterns = sorted((key for key in times if "*" in key), key=len, reverse=True)
    literal = {ord("["): "[[]", ord("?"): "[?]"}
    return next((times[p] for p in patterns if fnmatchcase(name, p.translate(literal))), None)


def parse_quiet_times(value: object) -> QuietTimes | None:
    """From a mapping, or text such as "task=2h,build=45m". None is off. Raises ValueError."""
    if value in (None, 0) or (isinstance(value, str) and value.strip().lower() in _NONE):
        return None
    if isinstance(value, str):
        items = (item.rpartition("=") for item in value.split(",") if item.strip())
        value = {name.strip(): duration for name, _, duration in items}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and key for key in value):
        raise ValueError(_EXPECTED)
    seconds = {}
    for name, duration in value.items():
        try:
            if quiet_for := seconds_argument(name, duration):
                seconds[name] = quiet_for
        except ConfigError:
            shown = one_line(name, 60)
            raise ValueError(f"{shown!r} needs a duration such as 45m, or unlimited") from None
    return QuietTimes(seconds) if seconds else None


def quiet_times_json(times: Mapping[str, float] | None) -> dict[str, float | str] | None:
    """JSON has no infinity."""
    if times is None:
        return None
    return {name: "unlimited" if seconds == inf else seconds for name, seconds in times.items()}


def hidden_quiet_for(idle_timeout: float | None) -> float | None:
    """The silence that is allowed to work that a program hides, such as a subagent's."""
    return 4 * idle_timeout if idle_timeout else None

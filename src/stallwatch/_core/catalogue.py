"""Templates by key, and the values that go into them.

A template is filled in once, and what comes out is only ever a value of another. So braces in an
agent's text stay text.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias

from stallwatch._core.activity import Activity
from stallwatch._core.descriptions import own_activity, own_subject
from stallwatch._core.durations import format_duration, format_seconds
from stallwatch._core.english import ENGLISH
from stallwatch._core.text import inert

Templates: TypeAlias = tuple[tuple[str, str], ...]
"""Keys with templates that have been checked. Of two for one key, the later counts."""

_MADE_UP = {name: key for key, name in ENGLISH.items() if key.startswith("name_")}
_UNITS = {"h": "hours", "min": "minutes", "s": "seconds"}


class Catalogue:
    """The words of one run. What `templates` leaves out is English."""

    def __init__(self, templates: Iterable[tuple[str, str]] = ()) -> None:
        self._templates = ENGLISH | dict(templates)

    def __call__(self, key: str, /, **values: object) -> str:
        return self._templates[key].format_map(values)

    def duration(self, seconds: float) -> str:
        return self._with_units(format_duration(seconds))

    def seconds(self, seconds: float) -> str:
        return self._with_units(format_seconds(seconds))

    def details(self, facts: Sequence[str]) -> str:
        listed = self.listed(facts)
        return listed and self("details", facts=listed)

    def listed(self, items: Iterable[str]) -> str:
        return self("separator").join(filter(None, items))

    def quoted(self, text: str) -> str:
        """Text from an agent."""
        return self("quoted", text=inert(text))

    def tool(self, name: str) -> str:
        return self.quoted(self._tool_name(name))

    def _tool_name(self, name: str) -> str:
        return self(_MADE_UP[name]) if name in _MADE_UP else name

    def activity(self, activity: Activity) -> str:
        """What the agent last reported."""
        description = activity.last_activity_desc
        key, name = own_activity(description, activity.trail) or (None, "")
        return self._own_or_quoted(key, description, name)

    def subject(self, subject: str) -> str:
        """What a wait is for."""
        if not inert(subject):
            return self("subject_answer")
        return self._own_or_quoted(own_subject(subject), subject)

    def _own_or_quoted(self, key: str | None, text: str, name: str = "") -> str:
        # Until its key is changed, a description keeps its own English, which is more exact.
        if key is None or self._templates[key] == ENGLISH[key]:
            return self.quoted(text)
        return self("quoted", text=self(key, name=inert(self._tool_name(name))))

    @lru_cache(maxsize=256)  # noqa: B019 - In an outage, thousands of messages have the same few.
    def _with_units(self, english: str) -> str:
        parts, mark = english.split(), self("decimal_mark")
        return " ".join(
            self(_UNITS[unit], count=count.replace(".", mark))
            for count, unit in zip(parts[::2], parts[1::2], strict=True)
        )

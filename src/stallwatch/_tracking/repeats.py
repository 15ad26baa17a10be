"""The steps of one run, each counted once, however many sources see it."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from stallwatch._core.activity import Repeats
from stallwatch._core.repetition import RecentSteps, warning_length
from stallwatch._core.text import as_text
from stallwatch._formats.fingerprints import fingerprint, result_fingerprint
from stallwatch._formats.model.history import History

_LONGEST_NAME = 1000
_MOST_TOOLS = 1000


class _Step(NamedTuple):
    tool: str
    fingerprint: bytes | None
    """None for a tool that is exempt."""


class StepCounter:
    """A run has one only if `repeat_limit` is on. Values are hashed with no lock held.

    Its methods that take steps say whether a warning or the verdict has fallen due.
    """

    def __init__(self, limit: int, exempt: Sequence[str]) -> None:
        self.history = History()
        self._limit, self._exempt = limit, frozenset(exempt)
        self._lock = threading.RLock()
        self._recent, self._replies = RecentSteps(), RecentSteps()
        self._is_from_span: dict[str, bool] = {}
        self._reported = 0  # The reported steps that no request has shown yet.
        self._spared = 0  # The streak that goes on past the limit.

    @property
    def repeats(self) -> Repeats:
        """Replies have a streak of their own, so a new one does not hide a loop of tools."""
        steps, replies = self._recent.repeats, self._replies.repeats
        longest = max(steps, replies, key=lambda each: each.length)
        return longest._replace(streak=steps.streak + replies.streak)

    def go_on(self) -> None:
        """The verdict was withheld, so count again."""
        if self.repeats.length >= self._limit:
            self._spared = self.repeats.streak

    def report(self, name: str, arguments: object, result: object, *, from_span: bool) -> bool:
        """A hook's span and the tool's own code may both report it. The first is the one heard."""
        step = self._step(name, arguments, result)
        with self._lock:
            if self._is_from_span.get(step.tool, from_span) is not from_span:
                return False
            if len(self._is_from_span) < _MOST_TOOLS:
                self._is_from_span[step.tool] = from_span
            self._reported += 1
            return self.count(*step)

    def read_request(self, body: object) -> bool:
        """Count the new results in a model request, apart from those that were reported."""
        steps = [self._step(*step) for step in self.history.new_steps(body)]
        with self._lock:
            others = [step for step in steps if step.tool not in self._is_from_span]
            # The model may know a reported tool by another name, so reports are counted off too.
            renamed = max(self._reported - (len(steps) - len(others)), 0)
            self._reported = max(renamed - len(others), 0)
            return sum(self.count(*step) for step in others[renamed:]) > 0

    def count_reply(self, question: bytes, answer: bytes) -> bool:
        """One with no tool call. A judge may well give many questions the same answer."""
        with self._lock:
            return self.count("", question + answer, is_reply=True)

    def _step(self, name: str, arguments: object, result: object) -> _Step:
        tool = as_text(name)[:_LONGEST_NAME]
        if tool in self._exempt:
            return _Step(tool, None)
        return _Step(tool, fingerprint(tool, arguments, result_fingerprint(result)))

    def count(self, tool: str, hashed: bytes | None, is_reply: bool = False) -> bool:
        # A streak that has reached the limit stands, so a new step cannot outrun the next look.
        length, _, streak = self.repeats
        if hashed is None or (length >= self._limit and streak != self._spared):
            return False
        (self._replies if is_reply else self._recent).add(tool, hashed)
        if not is_reply and not self._recent.repeats.length:
            self._replies.end_streak()
        return self.repeats.length in (warning_length(self._limit), self._limit)

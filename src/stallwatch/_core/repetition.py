"""The two rules for an agent that is busy but going nowhere: on its steps, and on its replies."""

from collections import deque

from stallwatch._core.activity import Repeats

_STEPS_KEPT = 64
_MOST_NAMES = 16
_TAIL = 4096
_LONGEST_BLOCK = 1024
_CHECK_EVERY = 256
_NO_TOOLS = frozenset({"", "0", "off", "false", "no", "none"})


class RecentSteps:
    """A step that equals one of the last 64 is a repeat, and any other ends the streak."""

    def __init__(self) -> None:
        self._steps: deque[bytes] = deque(maxlen=_STEPS_KEPT)
        self.repeats = Repeats()

    def add(self, tool: str, fingerprint: bytes) -> None:
        length, tools, streak = self.repeats
        if fingerprint in self._steps:
            tools = tuple(filter(None, dict.fromkeys((*tools, tool))))[:_MOST_NAMES]
            self.repeats = Repeats(length + 1, tools, streak if length else streak + 1)
        else:
            self.end_streak()
        self._steps.append(fingerprint)

    def end_streak(self) -> None:
        self.repeats = Repeats(streak=self.repeats.streak)


def warning_length(limit: int) -> int:
    """Half the limit, rounded up."""
    return (limit + 1) // 2


class ReplyTail:
    """The end of one text that a model is writing."""

    def __init__(self) -> None:
        self._tail = self._unchecked = ""

    def add(self, text: str) -> bool:
        """True if its last 4,096 characters are one block of at most 1,024, over and over.

        That is checked once in 256 characters, so the cost does not depend on the deltas' size.
        """
        self._unchecked += text
        if len(self._unchecked) < _CHECK_EVERY:
            return False
        tail = self._tail = (self._tail + self._unchecked)[-_TAIL:]
        self._unchecked = ""
        if len(tail) < _TAIL:
            return False
        # The probe is two blocks long, so its nearest earlier copy is exactly one block back.
        probe = tail[-2 * _LONGEST_BLOCK :]
        found = tail.rfind(probe, _LONGEST_BLOCK, -1)
        block = _TAIL - len(probe) - found
        return found >= 0 and tail[block:] == tail[:-block]


def parse_tool_names(value: object) -> tuple[str, ...]:
    """From a list, or text such as "poll,job_status". Raises ValueError."""
    if value in (None, 0) or (isinstance(value, str) and value.strip().lower() in _NO_TOOLS):
        return ()
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",") if name.strip()]
    if isinstance(value, list | tuple | set | frozenset) and all(
        isinstance(name, str) and name for name in value
    ):
        return tuple(sorted(value) if isinstance(value, set | frozenset) else value)
    raise ValueError("expected tool names, such as poll,job_status, or off for none")

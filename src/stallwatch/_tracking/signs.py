"""When an agent was last heard from, and the longest that it has gone unheard.

`progress` and `alive` are replaced whole, so they need no lock. Most signs follow the last one so
closely that they can set no record, and those are only written down. Any other first ends the
silence before it, under the lock.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import KW_ONLY, dataclass
from math import inf

from stallwatch._core.silences import Silences
from stallwatch._tracking.followed import FollowedAgent, Seen
from stallwatch._tracking.probe import Probe

NEVER = (-inf, "")
_NOT_WARNED = (inf, inf)


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Signs(ABC):
    """The half of an activity log that knows nothing of spans."""

    now: Callable[[], float]
    lock: AbstractContextManager[object]
    _: KW_ONLY
    started: float = inf
    progress: tuple[float, str] = NEVER
    alive: tuple[float, str, object] = (-inf, "", None)
    """The last sign of life. Its third item is the progress that it followed, which orders them."""
    followed: tuple[FollowedAgent, ...] = ()
    probes: tuple[Probe, ...] = ()
    longest: Silences = (0.0, 0.0)
    """Of the silences that are over."""
    harmless_gap: float = 0.0
    """A sign this soon after the last of its kind can set no record, so it is not measured.

    It is -inf after a warning, so that the next sign is seen to end that silence.
    """
    _warned_at: tuple[float, float] = _NOT_WARNED
    """When the present lack of life, and that of progress, had a warning."""

    @abstractmethod
    def longest_until(self, now: float) -> tuple[Silences, float]:
        """`longest` if the present silences ended now, and the silence that is allowed anyway."""

    @abstractmethod
    def tell_resumed(self) -> None:
        """Called under the lock, once the sign is written."""

    def note_progress(self, description: str, now: float) -> None:
        if now - self.progress[0] > self.harmless_gap:
            with self.new_sign(now, is_progress=True):
                self.progress = (now, description)
        else:
            self.progress = (now, description)

    def note_life(self, description: str, now: float) -> None:
        if now - self.alive[0] > self.harmless_gap:
            with self.new_sign(now, is_progress=False):
                self.alive = (now, description, self.progress)
        else:
            self.alive = (now, description, self.progress)

    def note_summary(self, followed: FollowedAgent, seen: Seen) -> None:
        """It tells only of the latest activity, so all since the one before counts as silence."""
        with self.new_sign(seen.active_at, is_progress=followed.is_progress):
            followed.seen = seen

    @contextmanager
    def new_sign(self, at: float, *, is_progress: bool) -> Iterator[None]:
        """Around writing down a sign that was given `at` that time."""
        with self.lock:
            has_resumed = self.end_silence(at, is_progress=is_progress)
            yield
            if has_resumed:
                self.tell_resumed()

    def end_silence(self, at: float, *, is_progress: bool) -> bool:
        """Call this under the lock, before the sign is written. True if a warned silence ends."""
        life, progress = before = self._warned_at
        self._warned_at = (
            inf if at >= life else life,
            inf if at >= progress and is_progress else progress,
        )
        self.measure(at)
        return self._warned_at != before

    def measure(self, now: float) -> None:
        """Call this under the lock, before anything that ends a silence or begins to excuse it."""
        self.longest, allowed = self.longest_until(now)
        is_warned = self._warned_at != _NOT_WARNED
        self.harmless_gap = -inf if is_warned else max(self.longest[0], allowed)

    def warned(self, now: float, *, of_progress: bool) -> None:
        """Have the end of this silence told. The caller holds the lock."""
        life, progress = self._warned_at
        self._warned_at = (life, now) if of_progress else (now, progress)
        self.harmless_gap = -inf

    def latest(self) -> tuple[float, float, object]:
        """When the agent was last alive, when it last made progress, and what it last said."""
        alive_at, description, follows = self.alive
        progress = self.progress
        progress_at = progress[0] if progress[0] > self.started else self.started
        if follows is not progress:
            description = progress[1]
        for followed in self.followed:
            seen = followed.seen
            if seen.active_at > max(alive_at, progress[0]):
                alive_at, description = seen.active_at, seen.description
            if followed.is_progress:
                progress_at = max(progress_at, seen.active_at)
        for probe in self.probes:
            if probe.progress_at > max(alive_at, progress_at):
                description = probe.description
            progress_at = max(progress_at, probe.progress_at)
        return alive_at if alive_at > progress_at else progress_at, progress_at, description

"""Making the child's reports again, on the run's own journal. Each kind has a method.

So the run has a copy of each span, and judges it as it would any other. Only what needs the span's
own code is left to the child: saying where it is, and cutting it.
"""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from stallwatch._core.errors import Interrupted
from stallwatch._core.hedges import Hedge
from stallwatch._tracking.awaited import work_of
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.place import Callback, Place
from stallwatch._tracking.scope import Cut, Kind, Scope
from stallwatch._tracking.sources import FollowedAgent, Seen
from stallwatch._tracking.strands import Shared
from stallwatch._workers.isolated.wire import SpanFacts

_IN_THE_CHILD = Callback(lambda: None, is_quick=True)


class Replay:
    def __init__(self, journal: Journal, order: Callable[..., None]) -> None:
        self._journal, self._order = journal, order
        self.ready, self.answered = journal.ready, journal.answered
        self.requested, self.counted = journal.requested, journal.count_hashed
        self._scopes: dict[int, Scope] = {}
        self._cuts: list[Cut] = []
        self._followed: dict[int, tuple[_StandIn, FollowedAgent]] = {}

    @property
    def reason(self) -> str:
        """What the run has told its followed agents, on interrupting them."""
        told = (stand_in.reason for stand_in, _ in list(self._followed.values()))
        return next(filter(None, told), "Stop requested")

    def sign(self, kind: str, key: int, age: float, text: str) -> None:
        scope, at = self._scopes.get(key), self._journal.now() - age
        if kind == "overheard":
            self._journal.overhear(scope, at, text or None)
        else:
            self._journal.report_late(text, scope, kind == "progress", at)

    def span(self, key: int, *values: Any) -> None:
        facts = SpanFacts(*values)
        if (scope := self._scopes.get(key)) is not None:
            scope.is_block = facts.is_block
            self._journal.start_clock(scope)
            return
        parent = self._scopes.get(facts.parent)
        shared = Shared(item=facts.shared) if facts.shared else None
        if parent and parent.shared and parent.shared.item == facts.shared:
            shared = parent.shared
        scope = self._scopes[key] = Scope(
            Kind(facts.kind),
            facts.name,
            model=facts.model,
            caller=facts.caller,
            shared=shared,
            quiet_for=facts.quiet_for,
            idle_timeout=facts.idle_timeout,
            is_hidden=facts.is_hidden,
            is_block=facts.is_block,
            on_cut=_IN_THE_CHILD if facts.has_on_cut else None,
            place=_RemotePlace(partial(self._pass_cut_on, key)),
        )
        self._set_cut(scope, facts.is_cut)
        self._journal.open(scope, parent)

    def close(self, key: int, failed: bool, is_cut: bool) -> None:
        self._set_cut(scope := self._scopes.pop(key), is_cut)
        self._journal.close(scope, failed=failed)

    def reading(self, key: int, is_reading: bool) -> None:
        if scope := self._scopes.get(key):
            self._journal.set_reading(scope, is_reading)

    def in_block(self, key: int) -> None:
        if scope := self._scopes.get(key):
            self._journal.restart_clock(scope)

    def place(self, key: int, is_cut: bool, is_at_yield: bool, stack: str) -> None:
        scope = self._scopes[key]
        if isinstance(scope.place, _RemotePlace):
            scope.place.last_seen = (is_at_yield, stack)
        if scope.cut is not None and not is_cut:  # It was spared, so its limit still runs.
            self._journal.look_now()
        self._set_cut(scope, is_cut)

    def ran_away(self, key: int) -> None:
        self._journal.ran_away(self._scopes[key])
        self._order("judged", key)

    def hedged(self, *hedge: Any) -> None:
        if (owner := self._journal.owner) is not None:
            owner.hedged(Hedge(*hedge))

    def came_of_cut(self, error: Any, number: int) -> None:
        """The function has ended of this error, which has lost its causes on the way."""
        self._journal.tree.failed_of(Scope(Kind.TOOL, cut=self._cuts[number]), error)

    def _pass_cut_on(self, key: int) -> list[Callback]:
        """The child cuts what is under the step, and the worker passes on the run's own stop."""
        scope = self._scopes[key]
        if scope.cut is None or scope.parent is None or scope.parent.cut is scope.cut:
            return []
        self._cuts.append(scope.cut)
        order = partial(self._order, "cut", key, len(self._cuts) - 1, str(scope.cut.error))
        return [Callback(order, is_quick=True)]

    def _set_cut(self, scope: Scope, is_cut: bool) -> None:
        """Only the child can tell which spans a cut was meant for."""
        journal = self._journal
        if not journal.is_interrupted:
            scope.cut = (scope.cut or Cut(Interrupted, work_of(journal, scope))) if is_cut else None

    def followed(self, key: int, is_progress: bool, active: float, *rest: Any) -> None:
        """`active` is the moment of its last activity, counted from now."""
        journal = self._journal
        if key not in self._followed:
            stand_in = _StandIn(journal)
            self._followed[key] = stand_in, FollowedAgent(stand_in, "progress")
            if journal.owner is not None:
                journal.owner.follow(self._followed[key][1])
        stand_in, followed = self._followed[key]
        followed.is_progress = is_progress
        active_at = max(stand_in.seen.active_at, journal.now() + active)
        stand_in.seen = Seen(active_at, *rest)
        journal.summarised(followed, stand_in.seen)


class _RemotePlace(Place):
    """Where a span was when the child last said."""

    def __init__(self, cancellation: Callable[[], list[Callback]]) -> None:
        self.thread, self.task, self._cancellation = 0, None, cancellation
        self.last_seen = (False, "")

    def is_at_yield(self) -> bool:
        return self.last_seen[0]

    def stack(self) -> str:
        return self.last_seen[1]

    def cancellation(self) -> list[Callback]:
        return self._cancellation()


class _StandIn:
    """For the run to follow, in place of an agent that is followed in the child."""

    def __init__(self, journal: Journal) -> None:
        self._now = journal.now
        self.seen = Seen()
        self.reason = ""

    def get_activity_summary(self) -> dict[str, object]:
        seen = self.seen
        return {
            "seconds_since_activity": None
            if seen.active_at == -inf
            else self._now() - seen.active_at,
            "last_activity_desc": seen.description,
            "current_tool": seen.tool,
            "api_call_count": seen.api_call_count,
            "max_iterations": seen.max_iterations,
        }

    def interrupt(self, reason: str) -> None:
        self.reason = reason

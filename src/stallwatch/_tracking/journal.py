"""All that one agent has reported. Any thread writes it, and the poll loop reads it.

Only its own methods change it, and readers get a snapshot. A run claims its final state under the
same lock, so a scope is either opened before the look that gives a verdict, or refused.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import inf

from stallwatch._core.activity import Activity, Reading, Repeats, ScopeLimits, Withheld, activity_of
from stallwatch._core.descriptions import WAITING
from stallwatch._core.errors import Interrupted, Stalled
from stallwatch._core.repetition import warning_length
from stallwatch._core.text import as_text
from stallwatch._formats.model.providers.base import Event
from stallwatch._tracking import steps, trail
from stallwatch._tracking.awaited import is_sure_of, sure_spans, work_of
from stallwatch._tracking.excuses import Excuses
from stallwatch._tracking.owner import Courier, Owner
from stallwatch._tracking.place import Callback
from stallwatch._tracking.repeats import StepCounter
from stallwatch._tracking.scope import INNERMOST, Kind, Scope
from stallwatch._tracking.signs import Signs, Warned
from stallwatch._tracking.sources import FollowedAgent, Probe, Seen
from stallwatch._tracking.strands import Said
from stallwatch._tracking.tree import SPANS, BelongsTo, Tree

_NOTHING_WITHHELD = Withheld()
_STEPS = (Kind.MODEL, Kind.TOOL, Kind.REQUEST, Kind.PROCESS)

Errand = Callable[[float], float | None]
"""Something to do at each look of the poll loop, under the lock, so it never blocks.

It is given the time, and gives when to look again at the latest, or None if it is over.
"""


class Journal:
    def __init__(
        self, now: Callable[[], float], limits: ScopeLimits, run_id: str, belongs_to: BelongsTo
    ) -> None:
        # Reentrant, because the collector can close a generator, and so a scope, at any moment.
        self.lock = threading.RLock()
        self.now, self.limits, self.run_id = now, limits, run_id
        self.owner: Owner | None = None
        """None before the agent starts, and once it has ended by itself."""
        self.tree = Tree(run_id, belongs_to)
        self._signs, self._excuses = Signs(), Excuses(limits)
        self._trail: trail.Trail = ()
        self._api_calls = 0
        self._said_ready = False
        self._outside_at = self._workers_at = -inf  # See `steps.read_steps`.
        self._courier: Courier | None = None
        self._withheld = _NOTHING_WITHHELD
        self._errands: dict[Scope, tuple[Errand, ...]] = {}
        self._extended_until = -inf
        self._noted_streak, self._noted_late = 0, False
        self._counter = None
        if limits.repeat_limit:
            self._counter = StepCounter(limits.repeat_limit, limits.repeat_exempt)

    # Its beginning and its end.

    def start(self, owner: Owner) -> float:
        self.owner, self._signs.started = owner, self.now()
        return self._signs.started

    def finish(self, heir: Owner | None = None) -> None:
        """Let go of all that belongs to the agent. Only an `heir` hears of what comes later."""
        with self.lock:
            self.owner, self._courier, self._counter = heir, None, None
            self._signs.followed, self._signs.probes, self._errands = (), (), {}
            self.tree.clear()

    def agent_returned(self) -> None:
        """Called in the agent's own task or thread, which from now on is waited for by nobody."""
        if self.tree.has_strands and (strand := self.tree.strands.here()) is not None:
            strand.was_awaited = True

    # Signs of life and of progress.

    def report(
        self,
        description: object,
        scope: Scope | None,
        is_progress: bool,
        now: float | None = None,
        is_measured: bool = False,
    ) -> None:
        """`scope` is where it was made. The usual report takes no lock.

        `is_measured` says that the caller is in `_ending_silence`.
        """
        if self.owner is None:
            return
        signs, clock = self._signs, self.now
        if now is None:
            now = clock()
        # Most signs follow the last one so closely that they can set no record.
        if (now - signs.progress_at > signs.longest_idle or signs.warnings) and not is_measured:
            with self._ending_silence(now, is_progress):
                self.report(description, scope, is_progress, now, is_measured=True)
            return
        signs.alive_at, signs.description = now, description
        if is_progress:
            signs.progress_at = now
            while scope not in self.tree.spans:
                if scope is None:
                    self._outside_at = now
                    return
                scope = scope.parent
            while scope is not None:
                scope.progress_at = now
                scope = scope.parent

    def report_late(
        self, description: object, scope: Scope | None, is_progress: bool, at: float
    ) -> None:
        """It was made at that time, but moves no deadline earlier."""
        last = self._signs.progress_at if is_progress else self._signs.alive_at
        self.report(description, scope, is_progress, max(at, last))

    @contextmanager
    def _ending_silence(self, at: float, is_progress: bool) -> Iterator[None]:
        """Around writing down a sign that was given at that time."""
        with self.lock:
            has_resumed = self._signs.end_warnings(at, is_progress=is_progress)
            self._measure(at)
            yield
            if has_resumed and self.owner is not None:
                self.owner.announce_soon("resumed")

    def _measure(self, now: float) -> None:
        """Call this before anything that ends a silence or begins to excuse it."""
        signs = self._signs
        longest = signs.longest_idle
        may_be_longest = now - signs.progress_at > longest and now - signs.started > longest
        if self.owner is not None and may_be_longest and self.tree.root.cut is None:
            silences = signs.silences(now, self._excuses, self.owner.pauses())
            signs.longest_idle, signs.longest_without_progress = silences

    def overhear(self, within: Scope | None, at: float, description: str | None = None) -> None:
        """Work that nobody reported went on at that time. See `unreported`."""
        signs = self._signs
        with self._ending_silence(at, is_progress=True):
            if description is not None and at >= signs.alive_at:
                signs.description = description
            signs.overheard_at = max(signs.overheard_at, at)
            for scope in within.lineage() if within else ():
                scope.overheard_at = max(scope.overheard_at, at)

    def ready(self) -> None:
        with self.lock:
            if self.owner is not None and not self._said_ready:
                self._said_ready = True
                self.report("ready", None, is_progress=False)

    def follow(self, followed: FollowedAgent) -> bool:
        """False if that agent is followed already."""
        with self.lock:
            for known in self._signs.followed:
                if known.agent is followed.agent:
                    known.is_progress = followed.is_progress
                    return False
            self._signs.followed += (followed,) if self.owner else ()
            return True

    def summarised(self, followed: FollowedAgent, seen: Seen) -> None:
        """It tells only of the latest activity, so all since the one before counts as silence."""
        with self._ending_silence(seen.active_at, followed.is_progress):
            followed.seen = seen

    def add_probes(self, probes: tuple[Probe, ...]) -> None:
        self._signs.probes += probes

    def probed(self, probe: Probe, progress_at: float) -> None:
        with self._ending_silence(progress_at, is_progress=True):
            probe.progress_at = progress_at

    def carry_by(self, courier: Courier) -> None:
        self._courier = courier

    def hold_back(self) -> None:
        """Until `let_go`, the agent's silence is not its own, and is not measured."""
        with self.lock:
            self._measure(self.now())
            self._excuses.free_since = inf

    def let_go(self) -> None:
        self._excuses.free_since = self.now()

    # The tree.

    def open(self, scope: Scope, within: Scope | None) -> None:
        """Put it in the tree, under the nearest scope of this run that can hold it."""
        with self.lock:
            owner, now = self.owner, self.now()
            # What begins after the stop is no activity of the run's, but a job may keep it live.
            if owner is None or (self.tree.root.cut is not None and scope.kind is not Kind.JOB):
                return
            self.tree.add(scope, within)
            scope.began = now if scope.began is None else scope.began
            if scope.kind not in SPANS:
                return
            is_first_wait = scope.kind is Kind.WAIT and not self._excuses.is_waiting
            with self._ending_silence(now, is_progress=scope.kind in (Kind.WAIT, Kind.CHILD)):
                is_nearer = self._open_span(scope, now)
            if is_first_wait:
                owner.announce_soon("waiting")
            if is_nearer:
                owner.look_by(scope.began + min(self.limits.first_look, scope.quiet_for or inf))
            self.start_clock(scope)

    def _open_span(self, scope: Scope, now: float) -> bool:
        """Gives whether that may have brought a deadline nearer."""
        excuses, ends_quiet, ends_wait = self._excuses, False, False
        excuses.allow(scope)
        if scope.is_model_request and scope.on_cut:
            calls = (s for s in list(self.tree.spans) if s.is_model_request and not s.on_cut)
            scope.carries = next((call for call in calls if not call.is_carried), None)
        if scope.carries is not None:
            scope.carries.is_carried = True
        elif scope.kind in (Kind.MODEL, Kind.TOOL):
            self._api_calls += scope.kind is Kind.MODEL
            ends_quiet = excuses.moved_on(scope)
        if scope.kind is Kind.MODEL:
            ends_wait = excuses.asked(scope.caller)
        # A quiet tool ends in progress, or the progress limit could be overdue at once.
        said = WAITING if scope.carries else Said(scope.label, scope.author)
        self.report(said, None, False, now, is_measured=True)
        self._signs.progress_at = now if ends_quiet else self._signs.progress_at
        self.tree.spans[scope] = None
        return excuses.opened(scope, now) or ends_quiet or ends_wait

    def start_clock(self, scope: Scope) -> None:
        """It has just become possible to cut this scope."""
        with self.lock:
            if scope.is_open and scope.clock is None and self.owner is not None:
                clock = scope.clock = steps.clock_for(scope, self.limits, self.now())
                if clock is not None and clock.shortest < inf:
                    self.owner.look_by(clock.counts_from + clock.shortest, clock.shortest)

    def close(self, scope: Scope, *, failed: bool = False) -> None:
        """Only the first call counts."""
        if not scope.is_open:
            return
        with self.lock:
            if not scope.is_open or (owner := self.owner) is None:
                return
            scope.is_open, was_in_thread = False, scope in self.tree.in_threads
            self.tree.in_threads.pop(scope, None)
            self._errands.pop(scope, None)
            if scope in self.tree.spans:
                self._close_span(scope, owner, failed)
            scope.detach()
        if (innermost := INNERMOST.get()) is not None and scope in innermost.lineage():
            INNERMOST.set(scope.parent)
        if was_in_thread and self.tree.root.cut is not None:
            owner.thread_left()

    def _close_span(self, scope: Scope, owner: Owner, failed: bool) -> None:
        now, excuses, carried = self.now(), self._excuses, scope.carries
        # A failed call is no progress, as retries can fail for ever. A tool's error is an answer.
        succeeded = not (failed and scope.kind is Kind.MODEL) and scope.cut is None
        is_progress = succeeded and carried is None
        description = scope.ending(failed=failed)
        with self._ending_silence(now, is_progress):
            del self.tree.spans[scope]
            is_nearer = excuses.closed(scope, now)
            if carried is None:
                self._trail = trail.with_ended(self._trail, scope, now, failed=failed)
            else:
                carried.is_carried, description = False, description if failed else WAITING
            self.report(Said(description, scope.author), None, False, now, is_measured=True)
            self._signs.progress_at = now if is_progress else self._signs.progress_at
            for above in scope.lineage() if succeeded else ():
                above.progress_at = now
        if scope.kind in (Kind.WAIT, Kind.CHILD) and scope.parent is self.tree.root:
            self._outside_at = now  # It had stopped the clocks of all the steps.
        elif steps.is_workers_call(scope):
            self._workers_at = max(self._workers_at, scope.progress_at)
        steps.restart_parent(scope, now, failed=not succeeded)
        if scope.kind is Kind.WAIT and not excuses.is_waiting:
            owner.announce_soon("resumed")
        if is_nearer:
            owner.look_by(now + self.limits.first_look)
        if scope.clock is not None and scope.clock.shortest < inf:
            # A verdict on the run may have been waiting for this step's limit.
            owner.look_by(self._signs.latest()[1] + self.limits.shortest_silence)

    def await_cut(self, scope: Scope, within: Scope | None) -> bool:
        """Open a scope that is there only to be cut. False if that cut has come already."""
        with self.lock:
            scope.cut = self.tree.cut_around(scope, within)
            if scope.cut is None:
                self.open(scope, within)
            return scope.cut is None

    def cut(
        self, scope: Scope, error: Stalled | type[Interrupted], *, has_stalled: bool = False
    ) -> list[Callback]:
        """Gives the callbacks that are now due, for the caller to call once it holds no lock."""
        with self.lock:
            if scope.kind is not Kind.RUN:
                self.report(Said(scope.ending(failed=True), scope.author), None, is_progress=False)
            return self.tree.cut(scope, error, work_of(self, scope), has_stalled)

    # What a model call says.

    def set_reading(self, scope: Scope, is_reading: bool) -> None:
        if scope.clock is not None and is_reading:
            steps.resume_clocks(scope, self._outside_at, self.now())
        elif scope.clock is not None:
            scope.clock.unread_since = self.now()

    def restart_clock(self, scope: Scope) -> None:
        if scope.clock is not None and scope.progress_at > -inf:
            scope.clock.counts_from = self.now()

    def answered(self, caller: int, rate_limit: int | None, retry_after: float | None) -> None:
        with self.lock:
            if self.owner is not None:
                self._excuses.answered(caller, self.now(), rate_limit, retry_after)

    def requested(self, tools: tuple[str, ...]) -> None:
        with self.lock:
            if self.owner is None:
                return
            self._measure(self.now())
            begun = {scope.name for scope in list(self.tree.spans) if scope.kind is Kind.TOOL}
            self._excuses.request(tuple(name for name in tools if name not in begun), self.now())

    def ran_away(self, scope: Scope) -> None:
        scope.ran_away = True
        if (owner := self.owner) is not None:
            owner.judge_step(scope)

    # Repetition. Values are hashed with no lock held.

    def count_step(self, name: str, arguments: object, result: object, *, from_span: bool) -> None:
        if (counter := self._counter) and counter.report(
            name, arguments, result, from_span=from_span
        ):
            self.look_now()

    def count_request(self, body: object) -> None:
        """Count the steps that a model request is the first to show."""
        if (counter := self._counter) and counter.read_request(body):
            self.look_now()

    def count_reply(self, question: bytes, answer: bytes) -> None:
        if (counter := self._counter) and counter.count_reply(question, answer):
            self.look_now()

    def count_hashed(self, tool: str, hashed: bytes | None, is_reply: bool) -> None:
        """Count a step or a reply that another process has made out."""
        with self.lock:
            if (counter := self._counter) and counter.count(tool, hashed, is_reply):
                self.look_now()

    def count_event(self, event: Event) -> None:
        if counter := self._counter:
            counter.history.hear(event)

    def look_now(self) -> None:
        if (owner := self.owner) is not None:
            owner.look_by(self.now())

    def take_notes(self) -> tuple[str, ...]:
        """Those for the model that are due, each once."""
        notes, limits, due = self.limits.notes, self.limits, []
        with self.lock:
            if self.owner is None or limits.only_observes:
                return ()
            length, _, streak = self._counter.repeats if self._counter else Repeats()
            if streak > self._noted_streak and length >= warning_length(limits.repeat_limit or 0):
                self._noted_streak = streak
                due.append(notes.repeating)
            age = self.now() - self._signs.started - self._excuses.waited
            if age >= notes.late_at and not self._noted_late:
                self._noted_late = True
                due.append(notes.late)
        return tuple(filter(None, due))

    def extend(self, seconds: float) -> None:
        with self.lock:
            self._extended_until = max(self._extended_until, self.now() + seconds)

    def add_errand(self, scope: Scope, errand: Errand, by: float = inf) -> None:
        """It lasts no longer than the scope. `by` is when the first look is needed."""
        with self.lock:
            if self.owner is not None and scope.is_open:
                # The run itself has one at a time, or they would pile up with its length.
                earlier = () if scope is self.tree.root else self._errands.get(scope, ())
                self._errands[scope] = (*earlier, errand)
                if by < inf:
                    self.owner.look_by(by)

    # What the poll loop has done. It holds the lock.

    def run_errands(self, now: float) -> float:
        """Gives when to look again for their sake."""
        again_at = inf
        for scope, errands in list(self._errands.items()):
            due = {each: when for each in errands if (when := each(now)) is not None}
            again_at = min([again_at, *due.values()])
            if scope in self._errands:
                self._errands[scope] = tuple(due)
        return again_at

    def warned(self, now: float, *, of_progress: bool) -> None:
        """Have the end of this silence told."""
        self._signs.warnings += (Warned(now, of_progress),)

    def withheld(self, withheld: Withheld, *, of_repeats: bool) -> None:
        self._withheld = withheld
        if of_repeats and self._counter is not None:
            self._counter.go_on()

    def spare(self, scope: Scope, *, until_heard: bool) -> None:
        """Its cut is not made. Its limit runs anew, from now or from its next progress."""
        scope.ran_away = False
        if scope.clock is not None and until_heard:
            scope.clock.spared_at = self.now()
        elif scope.clock is not None:
            scope.clock.counts_from = self.now()

    # Snapshots.

    @property
    def is_interrupted(self) -> bool:
        return self.tree.root.cut is not None

    @property
    def is_waiting(self) -> bool:
        return self._excuses.is_waiting

    @property
    def api_calls(self) -> int:
        return self._api_calls

    @property
    def extended_until(self) -> float:
        return self._extended_until

    @property
    def unseen_tools(self) -> tuple[str, ...]:
        """Those that the model has asked for, and that no span has stood for."""
        return self._excuses.requested

    def tools_under_way(self) -> tuple[str, ...]:
        names = [each.name for each in sure_spans(self) if each.kind is Kind.TOOL]
        followed = [each.seen.tool for each in self._signs.followed if each.seen.tool]
        return tuple(dict.fromkeys((*names, *followed, *self.unseen_tools)))

    @property
    def is_in_step(self) -> bool:
        """Whether a model call, a tool, a request or a process is under way."""
        return bool(self.unseen_tools) or any(s.kind in _STEPS for s in self.tree.open_scopes())

    @property
    def has_courier(self) -> bool:
        return self._courier is not None

    @property
    def followed(self) -> tuple[FollowedAgent, ...]:
        return self._signs.followed

    @property
    def probes(self) -> tuple[Probe, ...]:
        return self._signs.probes

    def is_ready(self, handshake: bool) -> bool:
        """With a handshake, only `ready` counts. Otherwise progress and spans do too."""
        signs = self._signs
        if self._said_ready or handshake:
            return self._said_ready
        return (
            bool(signs.progress_at > -inf or self.tree.spans or self._trail)
            or any(f.is_progress and f.seen.active_at >= signs.started for f in signs.followed)
            or any(probe.progress_at >= signs.started for probe in signs.probes)
        )

    def read(self, *, is_ready: bool, excused: bool = True) -> Reading:
        """What deadlines depend on. Unless `excused`, the courier is to blame for nothing."""
        signs, excuses, courier = self._signs, self._excuses, self._courier if excused else None
        alive_at, progress_at, _ = signs.latest()
        repeats = self._counter.repeats if self._counter else Repeats()
        is_unheard = signs.alive_at == -inf and not signs.followed and progress_at <= signs.started
        spans = list(self.tree.spans)
        clues = excuses.clues(
            progress_at, repeats.tools, has_spans=bool(spans), is_unheard=is_unheard
        )
        if courier is not None:
            alive_at, progress_at = map(max, (alive_at, progress_at), courier.excused_until())
        followed_at = (each.seen.active_at for each in signs.followed if each.is_progress)
        return Reading(
            started=signs.started,
            alive_at=alive_at,
            progress_at=progress_at,
            ready=is_ready,
            quiet=excuses.quiet(),
            waits=excuses.waits(),
            waited=excuses.waited,
            has_children=excuses.has_children,
            retry_at=excuses.retry_at,
            clues=clues,
            steps=steps.read_steps(
                spans,
                outside_at=max([self._outside_at, *followed_at]),
                workers_at=self._workers_at,
                retry_at=excuses.retry_at,
            ),
            repeats=repeats,
            withheld=self._withheld,
            unread_since=courier.unread_since() if courier else None,
            run_id=self.run_id,
            extended_until=self._extended_until,
        )

    def snapshot(self) -> Activity:
        with self.lock:
            now, longest = self.now(), self._signs.longest_idle
            if self.owner is not None and not self.is_interrupted:
                longest, _ = self._signs.silences(now, self._excuses, self.owner.pauses())
            return self._activity(now, longest)

    def last_snapshot(self, earlier: Activity | None) -> tuple[Activity, float]:
        """End the silences that are under way. Gives the longest time without progress too.

        A snapshot from an `earlier` moment is brought up to date in that one respect.
        """
        self._measure(now := self.now())
        longest = self._signs.longest_idle
        last = (
            replace(earlier, longest_silence=longest) if earlier else self._activity(now, longest)
        )
        return last, self._signs.longest_without_progress

    def _activity(self, now: float, longest: float) -> Activity:
        alive_at, progress_at, said = self._signs.latest()
        if isinstance(said, Said):
            said = said.text if is_sure_of(self, said.author) else ""
        description = said = as_text(said)
        tool, spans = None, sure_spans(self)
        for scope in spans:
            tool = scope.name if tool is None and scope.kind is Kind.TOOL else tool
            description = said or scope.label
        count, most = self._api_calls, self.limits.max_iterations
        for followed in self._signs.followed:
            seen = followed.seen
            count, most = max(count, seen.api_call_count), seen.max_iterations or most
            tool, description = tool or seen.tool, description or seen.description
        has_trail = self._trail or spans
        return activity_of(
            seconds_since_activity=now - alive_at if now > alive_at else 0.0,
            seconds_since_progress=now - progress_at if now > progress_at else 0.0,
            last_activity_desc=description,
            current_tool=tool,
            api_call_count=count,
            max_iterations=most,
            trail=trail.in_words(self, self._trail, spans, now) if has_trail else (),
            repeats=self._counter.repeats.length if self._counter else 0,
            longest_silence=longest,
        )

"""All the work of one run is a tree of scopes.

The root is the run. Under it are its model calls, tools, requests, waits, child runs and jobs,
and the callbacks and processes that wait for a cut. Three rules hold the tree together:

- Progress goes up. A scope's progress is also that of each scope above it.
- A cut goes down. Cutting a scope cuts what is open under it, and stopping a run is cutting its
  root. It spares the scopes of any work that the code which is cut was not waiting for.
- A scope that ends leaves what is still open under it to its parent.

A new scope goes under the one that was last entered in the caller's context. The run's lock guards
the tree, and only its journal changes the shape.
"""

import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import StrEnum
from math import inf
from types import FrameType

from stallwatch._core.activity import StepLimit
from stallwatch._core.errors import Interrupted, Stalled
from stallwatch._tracking.ownership import Hold, Work
from stallwatch._tracking.place import Callback, Place
from stallwatch._tracking.strands import NO_STRAND, Shared, Strand

INNERMOST: ContextVar["Scope | None"] = ContextVar("stallwatch.scope", default=None)
"""The scope that was last entered in this context. It may have ended, or be another run's."""


class Kind(StrEnum):
    """The values are the words of a trail."""

    RUN = "run"
    MODEL = "API call"
    TOOL = "tool"
    REQUEST = "request"
    WAIT = "wait for"
    CHILD = "child run"
    JOB = "job"
    PROCESS = "process"
    CALLBACK = "callback"


@dataclass(slots=True, eq=False, repr=False)
class Cut:
    """What the scopes that were cut together have in common."""

    error: Stalled | type[Interrupted]
    work: Work
    has_stalled: bool = False
    """Whether it comes of a silence, which all the requests under it have shared."""
    stopped_work: bool = False
    """Whether it reached a request, a process or a callback, so that a result may be partial."""
    requests: set[bytes] = field(default_factory=set)
    """The fingerprints of the requests that it failed with an error which invites a retry."""

    def is_for(self, scope: "Scope") -> bool:
        """Whether it is meant for the code that began this scope."""
        hold = Hold.OWN if scope.is_explicit else self.work.hold_on(scope.strand, scope.shared)
        if scope.kind in (Kind.REQUEST, Kind.PROCESS, Kind.JOB):  # They may be a kept session's.
            return hold > Hold.UNSURE
        return hold > Hold.NONE or (scope.shared is None and self.work.hosts(scope.strand))

    def reaches(self, scope: "Scope") -> bool:
        """A worker's request may be cut, although the worker itself goes on."""
        if scope.is_passive:
            return self.is_for(scope) and not self.work.is_only_fed_by(scope.strand)
        if self.is_for(scope):
            return True
        if scope.strand is None or scope.kind not in (Kind.MODEL, Kind.REQUEST) or scope.is_block:
            return scope.strand is None and scope.shared is None
        has_stalled = self.has_stalled and scope.kind is Kind.MODEL
        return self.work.is_waiting_on(scope.strand, has_stalled=has_stalled)


@dataclass(slots=True, eq=False, repr=False)
class StepClock:
    """The limits of a model call or a tool that can be cut, and how far they have run."""

    first: StepLimit | None
    later: StepLimit | None
    """These two are its limits before and after its first progress."""
    allows: StepLimit | None
    """A silence that it has announced, which the steps around it allow too."""
    counts_from: float
    unread_since: float | None = None
    """Set while nobody is reading its reply."""
    spared_at: float = -inf
    """When `observe_only` withheld its cut. Its limit rests until it is heard from again."""

    @property
    def shortest(self) -> float:
        return min((limit.seconds for limit in (self.first, self.later) if limit), default=inf)


@dataclass(slots=True, eq=False, repr=False)
class Scope:
    kind: Kind
    name: str = ""
    strand: Strand | None = None
    shared: Shared | None = None
    is_explicit: bool = True
    """Whether it was tied to this run on purpose, and not just by an inherited context."""
    is_block: bool = False
    """Whether it is a `with` block, whose own code a cut stops."""
    quiet_for: float | None = None
    """The silence that a tool has announced, or the limit of a wait."""
    quiet_field: str | None = None
    """The setting that `quiet_for` has come from, if one has."""
    model: str | None = None
    """The one that a request names."""
    is_hidden: bool = False
    """Whether it stands for work that a program shows nothing of."""
    is_passive: bool = False
    """Whether it is a wait on a connection, which may be a background reader's."""
    idle_timeout: float | None = None
    """A limit of its own, in place of the run's step limits."""
    on_cut: Callback | None = None
    sleeper: threading.Event | None = None

    parent: "Scope | None" = None
    children: "dict[Scope, None] | None" = None
    is_open: bool = False
    began: float | None = None
    progress_at: float = -inf
    overheard_at: float = -inf
    """The last progress in it that nobody reported."""
    clock: StepClock | None = None
    cut: Cut | None = None
    cuts_before: int = 0
    """How many steps of the run had been cut when it began."""
    ran_away: bool = False
    carries: "Scope | None" = None
    """For a model request: the call that a framework has reported, which this one sends."""
    is_carried: bool = False
    place: Place | None = None
    caller: int = 0
    """Stands for the task or thread that began it."""
    frames: list[FrameType] | None = None
    """The stack that began it, if that is in a thread which stopping the agent does not end."""

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name}" if self.name else self.kind.removesuffix(" for")

    @property
    def model_name(self) -> str:
        return self.model or self.name

    @property
    def author(self) -> Strand | None:
        if self.shared is not None and self.strand and self.strand is self.shared.taker():
            return self.shared.giver or NO_STRAND
        return None if self.is_explicit else self.strand or NO_STRAND

    def ending(self, *, failed: bool) -> str:
        return f"{self.label} {'failed' if failed else 'finished'}"

    @property
    def is_model_request(self) -> bool:
        """Whether it is a model call that is cut alone, with nothing under it."""
        return self.kind is Kind.MODEL and not self.is_block

    def anew(self) -> "Scope":
        """One like this, which has not begun."""
        scope = Scope(self.kind, self.name, self.strand, self.shared, self.is_explicit)
        scope.quiet_for, scope.idle_timeout = self.quiet_for, self.idle_timeout
        return scope

    def lineage(self) -> Iterator["Scope"]:
        """This scope and those above it, whether or not they have ended."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def attach(self, parent: "Scope") -> None:
        self.parent, self.is_open = parent, True
        parent.children = parent.children or {}
        parent.children[self] = None

    def detach(self) -> None:
        parent, children = self.parent, list(self.children or ())
        self.is_open = False
        self.children = self.on_cut = self.frames = self.place = None
        if parent is not None:
            (parent.children or {}).pop(self, None)
            for child in children:
                child.attach(parent)

    def cut_down(self, cut: Cut) -> list[Callback]:
        """Gives the callbacks that are now due, for the caller to call once it holds no lock.

        It may be called again, for the work that the cut has been seen to include since.
        """
        due: list[Callback] = []
        ahead = [(self, self.kind is Kind.RUN)]
        for scope, is_in_block in ahead:
            if scope.cut is None and (scope is self or cut.reaches(scope)):
                scope.cut = cut
                # The cancellation of a block, or of the agent, reaches the blocks under it.
                if scope.place is not None and not (scope.is_block and is_in_block):
                    due += scope.place.cancellation()
                due += [scope.on_cut] if scope.on_cut else []
                if scope.sleeper is not None:
                    scope.sleeper.set()
            cut.stopped_work |= scope.cut is not None and scope.on_cut is not None
            ahead += [
                (child, is_in_block or scope.is_block) for child in list(scope.children or ())
            ]
        return due

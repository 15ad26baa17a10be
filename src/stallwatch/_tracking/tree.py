"""The shape of one run's tree of scopes, and the cuts that are made in it.

It is the part of a journal that knows nothing of time. The journal's lock guards it.
"""

from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial

from stallwatch._core.errors import Interrupted, Stalled, chain_of
from stallwatch._tracking.ownership import Work
from stallwatch._tracking.place import Callback
from stallwatch._tracking.scope import Cut, Kind, Scope
from stallwatch._tracking.strands import Strands

SPANS = frozenset({Kind.MODEL, Kind.TOOL, Kind.WAIT, Kind.CHILD})
"""The scopes that an agent's activity shows."""

_MOST_ERRORS = 8

BelongsTo = Callable[[str, Context], bool]
"""Says whether a context works for the run with this id."""


class Tree:
    __slots__ = (
        "_belongs_to",
        "_cuts",
        "_errors",
        "_run_id",
        "_strands",
        "has_failed_since_cut",
        "in_threads",
        "root",
        "spans",
    )

    def __init__(self, run_id: str, belongs_to: BelongsTo) -> None:
        self._run_id, self._belongs_to = run_id, belongs_to
        self.root = Scope(Kind.RUN, is_open=True)
        self.spans: dict[Scope, None] = {}
        """Those that are open, oldest first."""
        self.in_threads: dict[Scope, None] = {}
        """The open jobs, and the open spans of the threads that the agent started."""
        self.has_failed_since_cut = False
        """Whether a model call that began after the last cut has failed, as a fallback can."""
        self._cuts = 0
        self._errors: deque[tuple[BaseException, Stalled]] | None = None
        self._strands: list[Strands] = []

    @property
    def strands(self) -> Strands:
        if not self._strands:  # Many runs have no use for them. Of two threads, the first wins.
            self._strands.append(Strands(partial(self._belongs_to, self._run_id)))
        return self._strands[0]

    @property
    def has_strands(self) -> bool:
        return bool(self._strands)

    def add(self, scope: Scope, within: Scope | None) -> None:
        """Put it under the nearest open span of this run that can hold it."""
        scope.attach(self._parent_for(scope, within))
        scope.cuts_before = self._cuts
        if scope.frames is not None:
            self.in_threads[scope] = None

    def _parent_for(self, new: Scope, within: Scope | None) -> Scope:
        """Callbacks begin many spans in one context, and those are not inside one another."""
        for scope in within.lineage() if within else ():
            is_beside = scope.is_model_request or (
                scope.kind is new.kind and not scope.is_block and not new.is_block
            )
            if scope in self.spans and not is_beside and scope.cut is None:
                return scope
        return self.root

    def open_scopes(self) -> list[Scope]:
        """All but the root, oldest first."""
        found = list(self.root.children or ())
        for scope in found:
            found += scope.children or ()
        return sorted(found, key=lambda scope: scope.began or 0.0)

    def clear(self) -> None:
        """Let go of all that belongs to the agent."""
        for scope in self.open_scopes() if self.root.children else ():
            scope.is_open = False
            scope.children = scope.on_cut = scope.place = scope.frames = None
        self.root.children = self._errors = None
        self.spans.clear()
        self.in_threads.clear()

    def cut(
        self, scope: Scope, error: Stalled | type[Interrupted], work: Work, has_stalled: bool
    ) -> list[Callback]:
        """Gives the callbacks that are now due, for the caller to call once it holds no lock."""
        if scope is not self.root:
            self._cuts, self.has_failed_since_cut = self._cuts + 1, False
        else:
            work.find_all()
        return scope.cut_down(Cut(error, work, has_stalled))

    def cut_again(self, scope: Scope) -> list[Callback]:
        """Its cancellation has spread since the cut, and has shown what else it was waiting for."""
        if scope.cut is None:
            return []
        scope.cut.work.follow_again()
        if scope is self.root:
            scope.cut.work.find_all()
        return scope.cut_down(scope.cut)

    def cut_around(self, new: Scope, within: Scope | None) -> Cut | None:
        """The cut of the run or of a block, if one is meant for the code that is beginning `new`.

        A block that was cut still counts after its end, for the jobs and tasks that it left behind.
        """
        root = self.root
        if root.cut is not None:
            return root.cut if root.cut.is_for(new) else None
        if not self._cuts or within is None:
            return None
        *scopes, top = within.lineage()
        cuts = (scope.cut for scope in scopes if scope.is_block and top is root)
        return next((cut for cut in cuts if cut is not None and cut.is_for(new)), None)

    @property
    def has_cuts(self) -> bool:
        return bool(self._cuts or self.root.cut)

    def failed_of(self, scope: Scope, error: Exception) -> None:
        """A span is about to end with this error, which the agent may yet end of."""
        if scope.cut is not None and isinstance(scope.cut.error, Stalled):
            self._errors = self._errors or deque(maxlen=_MOST_ERRORS)
            self._errors.append((error, scope.cut.error))
        elif scope.kind is Kind.MODEL and scope.cuts_before == self._cuts:
            self.has_failed_since_cut = True

    def cause_of(self, error: BaseException | None) -> BaseException | None:
        """The cut that a span's end has said this error came of, or else the error itself."""
        chain = set(map(id, chain_of(error, only_causes=self.has_failed_since_cut)))
        return next((cut for each, cut in list(self._errors or ()) if id(each) in chain), error)

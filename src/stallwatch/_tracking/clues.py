"""What a silent agent is waiting for, as far as its open scopes show it."""

from math import inf

from stallwatch._core.activity import Clues
from stallwatch._tracking.awaited import work_of
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.scope import Kind, Scope


def with_awaited(journal: Journal, clues: Clues) -> Clues:
    """The model, if a call is open. Else the newest process or request that the agent waits for."""
    scopes = journal.tree.open_scopes()
    if calls := [scope for scope in scopes if scope.kind is Kind.MODEL]:
        clues = clues._replace(awaited="model", is_before_first_token=_is_slow_to_begin(calls[-1]))
    named = [s for s in scopes if s.kind in (Kind.PROCESS, Kind.REQUEST) and s.name and not calls]
    if not (journal.tree.has_strands and (named or journal.tree.strands.jobs)):
        return clues
    work = work_of(journal, journal.tree.root)
    clues = clues._replace(waits_for_a_pool=work.waits_for_a_pool())
    for scope in reversed(named):
        if work.includes(scope.strand, scope.shared) or work.hosts(scope.strand):
            if scope.kind is Kind.REQUEST:
                return clues._replace(awaited="host", awaited_name=scope.name)
            return clues._replace(awaited="program", awaited_name=scope.name)
    return clues


def _is_slow_to_begin(call: Scope) -> bool:
    """A limit on the first token applies only to a call that can be cut."""
    return call.progress_at == -inf and bool(call.on_cut or call.is_block)

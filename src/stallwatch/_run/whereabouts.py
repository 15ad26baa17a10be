"""What a run was waiting for when a verdict fell due."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from pathlib import PurePath

from stallwatch._core.activity import Clues
from stallwatch._core.deadlines import Verdict
from stallwatch._core.lifecycle import Reason
from stallwatch._system.stacks import own_function
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.scope import Kind, Scope
from stallwatch._workers.base import Host, Worker


def with_whereabouts(run: Host, verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Each with where its step is, before any is cut. A step at a `yield` is its reader's turn."""
    found, activity, journal = [], None, run.journal
    for verdict in verdicts:
        if not isinstance(scope := verdict.scope, Scope) or scope.place is None:
            is_silence = verdict.reason in (Reason.IDLE, Reason.PROGRESS)
            clues = _clues(journal, verdict.clues) if is_silence else verdict.clues
            found.append(verdict._replace(run_id=run.id, clues=clues))
        elif scope.place.is_at_yield():
            journal.spare(scope, until_heard=False)
        else:
            activity = activity or journal.snapshot()
            is_named = scope.kind is Kind.TOOL and journal.is_sure_of(scope.author)
            in_step = replace(activity, current_tool=scope.name if is_named else None)
            clues = Clues(awaited="model" if scope.kind is Kind.MODEL else "")
            found.append(verdict._replace(activity=in_step, stack=scope.place.stack(), clues=clues))
    return found


def _clues(journal: Journal, clues: Clues) -> Clues:
    """The model, if a call is open. Else the newest process or request that the agent waits for."""
    scopes = journal.tree.open_scopes()
    if calls := [scope for scope in scopes if scope.kind is Kind.MODEL]:
        clues = clues._replace(awaited="model", is_before_first_token=_is_slow_to_begin(calls[-1]))
    if not journal.tree.has_strands:
        return clues
    work = journal.work_of(journal.tree.root)
    clues = clues._replace(waits_for_a_pool=work.waits_for_a_pool())
    for scope in reversed(scopes) if not calls else ():
        is_named = scope.kind in (Kind.PROCESS, Kind.REQUEST) and scope.name
        if is_named and (work.includes(scope.strand, scope.shared) or work.hosts(scope.strand)):
            if scope.kind is Kind.REQUEST:
                return clues._replace(awaited="host", awaited_name=scope.name)
            return clues._replace(awaited="program", awaited_name=scope.name)
    return clues


def _is_slow_to_begin(call: Scope) -> bool:
    """A limit on the first token applies only to a call that can be cut."""
    return call.progress_at == -inf and bool(call.on_cut or call.is_block)


def with_place(verdict: Verdict, stack: str, worker: Worker | None) -> Verdict:
    """With nothing else to go by, the agent's own function or program."""
    if verdict.clues.awaited:
        return verdict
    clues, program = verdict.clues, worker and worker.program()
    if function := own_function(stack):
        clues = clues._replace(awaited="function", awaited_name=function)
    elif program and program.argv:
        clues = clues._replace(awaited="program", awaited_name=PurePath(program.argv[0]).name)
    return verdict._replace(clues=clues)

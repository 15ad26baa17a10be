"""What a run was waiting for when a verdict fell due."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from stallwatch._core.activity import Clues
from stallwatch._core.deadlines import Verdict
from stallwatch._core.lifecycle import Reason
from stallwatch._system.stacks import own_function
from stallwatch._tracking.awaited import is_sure_of
from stallwatch._tracking.clues import with_awaited
from stallwatch._tracking.scope import Kind, Scope
from stallwatch._workers.base import Host, Worker


def with_whereabouts(
    run: Host, worker: Worker | None, verdicts: Sequence[Verdict]
) -> list[Verdict]:
    """Each with where its step is, before any is cut. A step at a `yield` is its reader's turn."""
    found, activity, journal = [], None, run.journal
    for verdict in verdicts:
        if not isinstance(scope := verdict.scope, Scope) or scope.place is None:
            clues = verdict.clues
            if worker and verdict.reason in (Reason.IDLE, Reason.PROGRESS):
                clues = worker.add_clues(with_awaited(journal, clues))
            found.append(verdict._replace(run_id=run.id, clues=clues))
        elif scope.place.is_at_yield():
            journal.spare(scope, until_heard=False)
        else:
            activity = activity or journal.snapshot()
            is_named = scope.kind is Kind.TOOL and is_sure_of(journal, scope.author)
            in_step = replace(activity, current_tool=scope.name if is_named else None)
            clues = Clues(awaited="model" if scope.kind is Kind.MODEL else "")
            found.append(verdict._replace(activity=in_step, stack=scope.place.stack(), clues=clues))
    return found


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

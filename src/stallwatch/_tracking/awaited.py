"""Whether a run's agent is waiting for a strand, and so whether what that reports is the run's."""

from collections.abc import Callable
from threading import RLock
from typing import Protocol

from stallwatch._core.activity import ScopeLimits
from stallwatch._tracking.owner import Owner
from stallwatch._tracking.ownership import Work
from stallwatch._tracking.scope import Kind, Scope
from stallwatch._tracking.strands import Strand
from stallwatch._tracking.tree import Tree


class Watched(Protocol):
    """What these questions read of a run's journal."""

    lock: RLock
    now: Callable[[], float]
    limits: ScopeLimits
    owner: Owner | None
    tree: Tree


def work_of(run: Watched, scope: Scope) -> Work:
    """What the agent, or the code of one of its blocks, is waiting for now."""
    strands = run.tree.strands
    if scope.kind is Kind.RUN:
        runners = run.owner.runners() if run.owner else ()
        return Work(strands, map(strands.of, runners), is_run=True)
    return Work(strands, [scope.strand] if scope.strand else [])


def is_waiting_for(run: Watched, strand: Strand) -> bool:
    """Whether the agent is, or has been."""
    runners = run.owner.runners() if run.owner else []
    if any(each.was_awaited or each.ref() in runners for each in strand.waiters()):
        return True
    with run.lock:
        work, alive = work_of(run, run.tree.root), (s for s in strand.waiters() if s.is_alive)
        return any(work.includes(each, each.shared) or work.hosts(each) for each in alive)


def is_sure_of(run: Watched, author: Strand | None) -> bool:
    """Whether it works for this run. Whatever the agent is not waiting for may be a worker."""
    if author is None or run.owner is None or run.owner.is_alone():
        return True
    return is_waiting_for(run, author)


def sure_spans(run: Watched) -> list[Scope]:
    """The open spans that are surely this run's, without the requests that carry another."""
    if not run.tree.spans:
        return []
    authors = {each: each.author for each in list(run.tree.spans) if each.carries is None}
    sure = {author for author in set(authors.values()) if is_sure_of(run, author)}
    return [scope for scope, author in authors.items() if author in sure]


def is_awaited(run: Watched, scope: Scope) -> bool:
    """Whether the agent waits for the code that began it, or has since been fed by that."""
    strand, owner, now = scope.strand, run.owner, run.now()
    if strand is None or owner is None or scope.began is None:
        return False
    feeders = (strand, strand.starter or strand)  # `wait_for` may read in a task of its own.
    if strand.ref() in owner.runners() or any(each.fed_at >= scope.began for each in feeders):
        return True
    if now - strand.last_look[0] > min(run.limits.shortest_silence, 10) / 100:
        with run.lock:
            work = work_of(run, run.tree.root)
            is_found = work.includes(strand, scope.shared) or work.hosts(strand)
        strand.last_look = (now, is_found and not work.is_only_fed_by(strand))
    return strand.last_look[1]

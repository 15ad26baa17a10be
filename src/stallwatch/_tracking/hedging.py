"""The clock of a model call that may be sent once more."""

from collections.abc import Callable

from stallwatch._core.hedges import wait_before_hedge
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.scope import Scope


def offer(journal: Journal, scope: Scope, send: Callable[[], object]) -> bool:
    """Have `send` called once, if the call has no content in time. False if it never will be."""
    limits, owner, began = journal.limits, journal.owner, scope.began
    if owner is None or began is None or limits.hedge_after is None:
        return False
    quiet = scope.quiet_for or 0.0
    limit = max(limits.first_token.seconds if limits.first_token else limits.idle_timeout, quiet)
    took = owner.time_to_answer(scope.model_name)
    wait = wait_before_hedge(max(limits.hedge_after, quiet), took, limit)
    if wait >= limit:
        return False

    def look(now: float) -> float | None:
        if scope.cut is not None or scope.progress_at >= began:
            return None
        since = max(began, scope.overheard_at)
        if now < (due := since + wait + owner.pauses().credit(since, wait)):
            return due
        send()
        return None

    journal.add_errand(scope, look, by=began + wait)
    return True

"""A run's last few spans, in words for people. It leaves out any that may be another chat's."""

from typing import NamedTuple

from stallwatch._core.durations import format_duration
from stallwatch._tracking.awaited import Watched, is_sure_of
from stallwatch._tracking.scope import Scope
from stallwatch._tracking.strands import Strand

_LONGEST = 8


class Entry(NamedTuple):
    label: str
    status: str
    seconds: float
    author: Strand | None


Trail = tuple[Entry, ...]
"""The spans that have ended, oldest first."""


def with_ended(trail: Trail, scope: Scope, now: float, *, failed: bool) -> Trail:
    return (*trail[1 - _LONGEST :], _entry(scope, "failed after" if failed else "done in", now))


def in_words(run: Watched, trail: Trail, open_spans: list[Scope], now: float) -> tuple[str, ...]:
    entries = [entry for entry in trail if _is_ours(run, entry.author)]
    entries += [_entry(scope, "open for", now) for scope in open_spans[:_LONGEST]]
    return tuple(
        f"{label}: {status} {format_duration(seconds)}"
        for label, status, seconds, _ in entries[-_LONGEST:]
    )


def _entry(scope: Scope, status: str, now: float) -> Entry:
    return Entry(scope.label, status, now - (scope.began or 0.0), scope.author)


def _is_ours(run: Watched, author: Strand | None) -> bool:
    """Without `instrument()`, nothing shows who awaited a task. One that ends is no worker."""
    is_past = author is not None and author.is_task and not (author.name or author.is_alive)
    return is_past or is_sure_of(run, author)
